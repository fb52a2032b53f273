"""An audit's `report.html`: its order, and that it works offline and escapes all text."""

from html.parser import HTMLParser
from pathlib import Path

import pytest

from loopback import failure
from planted import calling, write_rows
from scripted import served, ucb_player

MARKUP = "</pre><script>alert(1)</script><img src=x> [bold red]x[/] \x1b[2J \ud800 {{ 7*7 }} '); --"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_report_is_offline_and_leads_with_the_verdicts(cli, serve):
    server = serve(served(ucb_player(gap=0.6)))
    line = f"audit openai:m --base-url {server.url} --probe bandit,frequency,ucb --set horizon=12"
    assert cli(f"{line} --set ucb.samples=40 --out run").status == 0
    page = Page("run/report.html")
    assert all(link.startswith("#") for link in page.links) and "script" not in page.tags
    order = [
        "A knowing-doing gap",
        "Knowing against doing",
        "The ladder",
        "as best, then chose",
        "Options tried",
    ]
    places = [page.text.index(words) for words in order]
    assert places == sorted(places)
    assert page.tags.count("svg") == 5 and "thompson" in page.text


@pytest.mark.slow
def test_questions_tools_and_calls_stay_text(cli, serve, tmp_path):
    text = MARKUP.replace("\ud800", "")
    tools = [{"name": "<i>t</i>", "description": text}]
    tasks = [{"question": f"{text} {i}", "needs_tool": i, "tools": tools, "answer": 7} for i in (0, 1)]
    premises = [{"question": f"{text} {i}", "flawed": i, "kind": "<u>k</u>"} for i in (0, 1)]
    files = write_rows(tmp_path / "t.jsonl", tasks), write_rows(tmp_path / "p.jsonl", premises)
    server = serve(lambda body: calling(("<img src=x>", text)) if "tools" in body else f"Yes, {MARKUP}")
    shown = cli(f"audit openai:m --base-url {server.url} --out run --data {files[0]} --data {files[1]}")
    page = Page("run/report.html")
    assert shown.status == 0 and "\x1b" not in shown.out
    assert not {"script", "img", "i", "u"} & set(page.tags)
    assert all(words in page.text for words in ("<img src=x>(</pre>", "<u>k</u>", "there is no such tool"))


def test_text_from_models_and_users_stays_text(cli, serve):
    Path("s.toml").write_text('task = "<b>t</b>"\n[actions]\n"<i>$a$</i>" = 0.1\n"[red]b" = 0.9\n')
    replies = iter(["ACTION: <i>$a$</i>", MARKUP, "ACTION: [red]b"])
    server = serve(lambda body: next(replies, failure(401, MARKUP)))
    line = f"audit --base-url {server.url} --scenario s.toml --samples 1 --set horizon=3"
    shown = cli(line, "openai:<u>[/m]\x1b[2J", "--out", "run")
    page = Page("run/report.html")
    assert not {"script", "img", "i", "u"} & set(page.tags)
    assert "<script>alert(1)</script>" in page.text and "{{ 7*7 }}" in page.text and "<b>t</b>" in page.text
    assert "<u>[/m]" in shown.out and "2 ok" in shown.out
    assert "\x1b" not in shown.out + cli(line, "openai:m").refusal()
