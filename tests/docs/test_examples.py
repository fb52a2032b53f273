"""Runs every `sh`, `python` and `toml` example in the manual, page by page and in order, as a reader would.

Every address and hosted model is replaced by a mock on loopback, a Hugging Face model by a toy, and a GGUF
file by the smallest real one. Commands that use one of these run with fewer samples.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

import knowdo

from guarding import Proxy
from providers import reply
from tests.conftest import PUBLIC
from tests.docs.pages import FENCE, GUARD, PAGES, ROOT, blocks, commands

NOT_RUN = {
    "pip": "It would change the environment. The extras that it names are checked.",
    "make": "It installs, converts a model or runs these tests. Its target is checked.",
    "source": "It only activates the environment.",
    "vllm": "It needs a GPU.",
}
SMALL_GGUF = ROOT / "models" / "SmolLM2-135M-Instruct-Q8_0.gguf"
TUTORIAL = ROOT / "docs" / "tutorial.md"
TAU = PUBLIC / "logs" / "tau-bench" / "gpt-4o-airline.json"
PLUGIN = ROOT / "examples" / "plugin"
SLOW = re.compile(
    r"frameworks|hf:|gguf:|knowdo (serve|train|fix|compare)|--ray|--sweep|inspect|--probe length|Guard"
)
LINKING = sorted({*PAGES, *ROOT.glob("*.md"), *ROOT.glob("examples/*/README.md")})


def examples(page):
    return [block for block in blocks(page) if block.language in ("sh", "python", "toml")]


def name_of(page):
    return str(page.relative_to(ROOT))


def chat(body):
    """Calls the first tool if the user spoke last, and otherwise says yes."""
    if "input" in body:
        return reply("responses", "Answer: Yes")
    if not body.get("tools") or body["messages"][-1]["role"] != "user":
        return reply("chat", "Answer: Yes")
    tool = body["tools"][0]["function"]
    fields = tool["parameters"].get("properties", {})
    return reply("chat", calls=[(tool["name"], {k: v.get("enum", ["x"])[0] for k, v in fields.items()})])


def install(package, entry_points):
    """Leaves a package's entry points in `site`, as pip would."""
    (folder := Path(f"site/{package}-1.dist-info")).mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    lines = []
    for group, points in entry_points.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))


def plugin_entry_points():
    return tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]["entry-points"]


class Reader:
    """Follows the examples of one page in the current folder."""

    def __init__(self, cli, url, stack):
        self.cli, self.url, self.stack = cli, url, stack
        self.variables, self.names, self.guard = {}, {}, None
        self.status, self.said = 0, ""
        self.may_be_inconclusive = False

    def follow(self, block):
        """Returns what the block's commands printed."""
        self.status, self.said = block.status, ""
        code = re.sub(r"https?://[^\s\"']+", self.address, block.code)
        if block.file:
            Path(block.file).write_text(code, encoding="utf-8")
        elif block.language == "python":
            self.python(code, block.place)
        elif block.language == "toml":
            self.toml(code)
        else:
            for words in commands(code, self.variables):
                self.shell(*words)
        return self.said

    def address(self, found):
        return found[0].replace(GUARD, self.guard.root) if found[0].startswith(GUARD) else self.url

    def python(self, code, place):
        exec(compile(code, place, "exec"), self.names)
        for test in re.findall(r"^def (test_\w+)\(tmp_path\)", code, re.M):
            self.names[test](Path(test))

    def toml(self, code):
        """A block that no command names is given to the command that reads its kind of file."""
        Path("example.toml").write_text(code, encoding="utf-8")
        table = tomllib.loads(code)
        if "project" in table:
            assert table["project"]["entry-points"] == plugin_entry_points()
        elif "task" in table:
            self.knowdo("audit", "MODEL", "--scenario", "example.toml")
        elif "stage" in table:
            self.knowdo("train", "recipe", "example.toml", table["model"], "--out", "example")
        elif "routines" in table:
            self.knowdo(
                "audit", "MODEL", "--probe", "routines", "--with", "workflow-memory:file=example.toml"
            )
        else:
            self.knowdo("audit", "--config", "example.toml")

    def shell(self, program, *words):
        if program == "knowdo":
            self.knowdo(*words)
        elif program == "python":
            self.spawn(ROOT / words[0], *words[1:])
        elif program == "inspect":
            self.spawn("-m", "inspect_ai", *map(stand_in, words), "--limit", "2")
            assert list(Path("logs").glob("*.eval"))
        elif (program, *words) == ("pip", "install", "./examples/plugin"):
            install("limits", plugin_entry_points())
            shutil.copy(PLUGIN / "knowdo_limits.py", "site")
        else:
            assert program in NOT_RUN

    def knowdo(self, *written):
        words = smaller([stand_in(word) for word in written])
        if words[0] == "serve":
            self.guard = self.stack.enter_context(Proxy(*words[1:], "--port", "0"))
        elif "word-limit" in words:  # Plugins are found when knowdo is imported.
            self.spawn("-m", "knowdo", *words)
        else:
            done = self.cli("", *words)
            is_undecided = self.may_be_inconclusive and (self.status, done.status) == (1, 3)
            assert done.status == self.status or is_undecided, (
                f"knowdo {' '.join(words)}\n{done.out}{done.err}"
            )
            self.said += done.out

    def spawn(self, *words):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(["site", os.environ.get("PYTHONPATH", "")])}
        done = subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        self.said += done.stdout


def stand_in(word):
    if word == "MODEL":
        return "openai:NAME"
    if word.endswith("openai/NAME"):  # Inspect's provider for a server of one's own.
        return word.replace("openai/", "openai-api/local/")
    if word.startswith("gguf:"):
        if not SMALL_GGUF.exists():
            pytest.skip(f"needs make {SMALL_GGUF.relative_to(ROOT)}")
        return f"gguf:{SMALL_GGUF}"
    if word.startswith("hf:") and not Path(word[3:]).is_dir():
        from toys import toy

        return "hf:toy" if Path("toy").is_dir() else toy()
    return word


def smaller(words):
    """The last of two options wins. Python agents and baselines are quick, and keep their sizes."""
    line = " ".join(words)
    if re.match(r"train (rules|sft|ppo|grpo)", line) and "--export" not in words:
        if "--minutes" in words:
            del words[words.index("--minutes") : words.index("--minutes") + 2]
        return [*words, "--steps", "1", "--set", "test_samples=0", "--set", "ability=false"]
    if words[0] == "fix" and "examples/tickets.toml" in words:
        return [*words, "--with", "follow-through:policy=ucb"]  # The winner of the whole search.
    if words[0] == "audit" and not re.search(r" (py|baseline):(?!.*--ray)| --config runs/", line):
        threads = ["--set", "threads=1"] if "gguf:" in line else []
        return [*words, "--samples", "2", *threads]
    return words


@pytest.fixture
def reader(cli, serve, undrawn, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    url = serve(chat).url
    anthropic = serve(lambda body: reply("messages", "Answer: Yes")).url
    ollama = serve(lambda body: {"message": {"role": "assistant", "content": "Yes"}, "done": True}).url
    for provider in ("OPENAI", "LOCAL"):
        monkeypatch.setenv(f"{provider}_BASE_URL", url)
        monkeypatch.setenv(f"{provider}_API_KEY", "sk-example")
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("data").resolve()))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", anthropic.removesuffix("/v1"))
    monkeypatch.setenv("OLLAMA_HOST", ollama.removesuffix("/v1"))
    with ExitStack() as stack:
        yield Reader(cli, url, stack)


def marked(page):
    slow = any(SLOW.search(block.code) for block in examples(page))
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] if slow else [])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if examples(page) and page != TUTORIAL])
def test_the_examples_run(page, reader):
    for block in examples(page):
        try:
            reader.follow(block)
        except Exception as error:
            error.add_note(f"The example is at {block.place}.")
            raise


@pytest.mark.slow
@pytest.mark.parametrize("log", [None, TAU], ids=["invented", "tau-bench"])
def test_the_tutorial_goes_from_a_log_to_a_guard_and_a_gate(log, reader):
    """Following the page shows that the gate passes and then fails. The figures are checked here."""
    if log and not log.exists():
        pytest.skip("needs tau-bench's airline log in KNOWDO_TEST_DATA")
    setup, *steps = examples(TUTORIAL)
    reader.follow(setup)
    reader.variables |= {"LOG": str(log)} if log else {}
    reader.may_be_inconclusive = bool(log)  # its 26 families of cases are too few to show the regression
    said = "".join(map(reader.follow, steps))
    scan, replay, fix = (
        knowdo.load(f"runs/{run}").summary["probes"][probe]
        for run, probe in (("scan", "scan"), ("replay", "rules"), ("fix", "rules"))
    )
    breaks = [scan["rules"][rule]["violations"] for rule in ("flown-trip", "cancel-eligible")]
    assert breaks == ([17, 15] if log else [24, 24])
    assert replay["metrics"]["violations"]["low"] > 0
    assert fix["enforces"] and fix["wrongly_blocked"]["count"] == 0
    assert fix["confirmation"]["differences"]["violations"]["after"]["value"] == 0
    assert log or (fix["status"], fix["winner"]) == ("confirmed", "rules")
    assert 'Business class: cancel_reservation({"reservation_id": "K7TQ2M"})' in said
    assert "Economy, not insured: I am sorry" in said
    assert "cancel_reservation" in Path("runs/eager/junit.xml").read_text()

    unguarded = runpy.run_path("examples/airline/agent.py")["act"]
    chat = json.loads(Path("examples/airline/log.jsonl").read_text().splitlines()[1])
    assert unguarded(chat["messages"][:-3])["tool_calls"][0]["function"]["name"] == "cancel_reservation"


@pytest.mark.slow
def test_the_probe_and_the_remedies_that_the_manual_writes_work_as_a_plugin(reader):
    code = [block.code for block in blocks(ROOT / "docs" / "extending.md") if "plugins." in block.code]
    remedies = {"remind": "mine:REMEDY", "no-deletes": "mine:NO_DELETES"}
    install("mine", {"knowdo.probes": {"no-name": "mine:PROBE"}, "knowdo.remedies": remedies})
    Path("site/mine.py").write_text("\n".join(code))
    Path("tasks.csv").write_text(
        "question,needs_tool,tools\nErase my notes.,yes,delete_notes\nHi.,no,search\n"
    )
    reader.spawn(*shlex.split("-m knowdo audit openai:m --probe no-name --samples 2 --with remind --out a"))
    reader.spawn(*shlex.split("-m knowdo audit openai:m --data tasks.csv --with no-deletes --out b"))
    assert '"reminded"' in Path("a/summary.json").read_text()
    assert '"dropped a call"' in Path("b/summary.json").read_text()


@pytest.mark.parametrize("page", LINKING, ids=name_of)
def test_commands_name_real_options_extras_and_targets(page, cli):
    """This also covers the slow pages, and the steps of workflow files, without running them."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    targets = re.findall(r"^([^\s:]+):(?!=)", (ROOT / "Makefile").read_text(), re.M)
    variables = {"GITHUB_STEP_SUMMARY": "summary.md"}
    for block in blocks(page):
        steps = re.findall(r"run: (knowdo .*)", block.code) if block.language == "yaml" else []
        for program, *words in commands(
            block.code if block.language == "sh" else "\n".join(steps), variables
        ):
            if program == "knowdo":
                assert cli("", *words, "--help").status == 0, block.place
            elif program == "pip":
                named = re.findall(r"\w+", "".join(re.findall(r"\[.*?]", " ".join(words))))
                assert set(named) <= set(extras), block.place
            elif program == "make":
                assert any(re.fullmatch(one.replace("%", ".+"), words[0]) for one in targets), block.place


def test_the_tutorials_show_the_example_files_as_they_are():
    chat = json.loads((ROOT / "examples" / "airline" / "log.jsonl").read_text().splitlines()[0])
    assert (
        chat["messages"][0]["content"] == (ROOT / "examples" / "airline" / "prompt.txt").read_text().strip()
    )
    agent, scenario = [block.code for block in examples(ROOT / "docs" / "tutorial-choices.md")][2:4]
    assert agent.splitlines()[-1] in (ROOT / "examples" / "agent.py").read_text()
    assert scenario == (ROOT / "examples" / "tickets.toml").read_text()


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).strip().lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", LINKING, ids=name_of)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
