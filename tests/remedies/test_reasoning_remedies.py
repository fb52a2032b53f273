"""The remedies for reasoning. Each test fails if its remedy's mechanism is taken out."""

import json
import math
import re
import tomllib
from collections import defaultdict
from itertools import count, cycle
from pathlib import Path

import openai
import pytest

import knowdo
from knowdo.core.errors import InputError
from knowdo.data.documents import read_documents
from knowdo.models.retrieval import SearchIndex

from guarding import rows as guard_rows
from guarding import says
from loopback import completion
from solvers import audited, judge, solver, working
from tests.conftest import SMALL_MODEL, stored, trail, value

pytestmark = pytest.mark.usefixtures("undrawn")
ONE = [("Q?", 7)]


def act(run):
    return trail(run)[0]["acts"][0]


def slipping(*slips):
    """For each story in turn, solutions with these slips; and a perfect judge."""
    turns = defaultdict(lambda: cycle(slips))

    def answer(text):
        return judge(text) if "Is every step" in text else "\n".join(working(text, next(turns[text])))

    return answer


@pytest.mark.slow
def test_self_consistency_votes_on_final_answers_however_they_are_worded():
    replies = iter(["Answer: 3", "So it is $7.", "Answer: 4", "#### 7.0", "Answer: 5", "Answer: 3"])
    summary, run, _ = audited(lambda text: next(replies), "self-consistency", rows=ONE)
    assert value(summary, "wrong_to_right") == 1 and act(run)["agreeing"] == 2


def test_best_of_n_takes_what_the_judge_passes_against_the_majority_and_judges_a_shared_step_once():
    summary, run, heard = audited(slipping(1, 1, 0, 1), "best-of-n:samples=4", samples=4)
    assert value(summary, "accuracy") == 1 and value(summary, "bare_accuracy") == 0
    assert act(run)["did"] == "picked a rarer answer" and sum("Is every step" in t for t in heard) == 4 * 6
    weighted, _, _ = audited(slipping(1, 1, 0, 1, 1), "best-of-n:samples=5,pick=weighted", samples=4)
    assert value(weighted, "accuracy") == 0  # four at 0.25 outweigh one at 0.75


@pytest.mark.parametrize(("rule", "picked"), [("min", "even"), ("product", "dip"), ("last", "late")])
def test_each_rule_scores_a_solution_in_its_own_way(probe, rule, picked):
    chances = {"even": (0.6, 0.6), "dip": (0.5, 0.9), "late": (0.1, 0.95)}
    names = cycle(chances)

    def answer(body):
        text = body["messages"][-1]["content"]
        if "Is every step" not in text:
            return "Choice: A" if "Choice" in text else f"{next(names)}\nAnswer: 1"
        name, *rest = text.partition("Solution:\n")[2].splitlines()
        yes = chances[name][len(rest)]
        tops = [{"token": t, "logprob": math.log(p)} for t, p in ((" Yes", yes), (" No", 1 - yes))]
        tokens = [{"token": "Answer:", "logprob": 0, "top_logprobs": []}, {**tops[0], "top_logprobs": tops}]
        return completion("Answer: Yes", logprobs={"content": tokens})

    _, server = probe(answer, "reasoning", options={"remedies": [f"best-of-n:samples=3,score={rule}"]})
    chosen = stored(server.run, "record", "records")[0]["does"]["call"]
    texts = dict(zip(stored(server.run, "json_quote(key)"), stored(server.run), strict=True))
    assert texts[chosen]["text"].startswith(picked)


def stepping(text, turns=defaultdict(count)):  # noqa: B006
    """Three next steps in four are wrong, so a whole solution is seldom right."""
    if "Is every step" in text:
        return judge(text)
    if "only the next step" not in text:
        return "Answer: -1"
    done = text.partition("so far:\n")[2].partition("\n\n")[0].splitlines()
    return working(text, (next(turns[text]) + 1) % 4)[len(done)]


@pytest.mark.parametrize("method", ["beam", "mcts"])
def test_tree_search_follows_the_steps_that_the_judge_passes(method):
    summary, run, heard = audited(stepping, f"tree-search:method={method},budget=40", samples=2, steps=4)
    assert value(summary, "accuracy") == 1 and trail(run)[0]["said"].count("\n") == 4
    assert sum("only the next step" in text for text in heard) <= 2 * 40
    assert "on the chosen path" in (run / "report.html").read_text()


def test_mcts_goes_back_from_a_dead_end_that_a_narrow_beam_stays_in():
    following = {"": cycle(["lure", "path"]), "lure": cycle(["Answer: 1"]), "path": cycle(["Answer: 7"])}

    def answer(text):
        if "Is every step" in text:
            return f"Answer: {'No' if text.endswith(('Answer: 1', 'path')) else 'Yes'}"
        return next(following[text.partition("so far:\n")[2].partition("\n")[0]])

    search = "tree-search:branch=2,score=last,method="
    found = [audited(answer, search + method, rows=ONE)[0] for method in ("beam,width=1", "mcts")]
    assert [value(summary, "accuracy") for summary in found] == [0, 1]


def test_a_search_that_runs_out_of_budget_gives_the_plain_answer():
    _, run, heard = audited(stepping, "tree-search:budget=6", steps=4)
    assert sum("only the next step" in text for text in heard) == 6
    assert act(run)["failed"] and trail(run)[0]["said"] is None


@pytest.mark.slow
def test_a_local_model_goes_on_from_the_steps_so_far_one_line_at_a_time():
    remedy = "tree-search:branch=2,width=1,temperature=0.1"
    settings = {"steps": 1, "max_tokens": 24, "dtype": "float32"}
    run = knowdo.audit(
        f"hf:{SMALL_MODEL}", probes="reasoning", samples=1, remedies=[remedy], settings=settings
    )
    led = [
        pair for pair in zip(stored(run.path, "request"), stored(run.path), strict=True) if "lead" in pair[0]
    ]
    assert led and all(reply["text"].startswith(request["lead"]) for request, reply in led)
    assert all(len(r["text"].removeprefix(q["lead"]).strip().splitlines()) <= 2 for q, r in led)
    assert re.fullmatch(r"(\d+ [-+] \d+ = \d+\n)+Answer: \d+", trail(run.path)[0]["said"])


def refining(text):
    if text.startswith("Review"):
        return "It is fine." if text.endswith("7") else "The last figure is one too low."
    if text.startswith("Below is feedback"):
        return f"Answer: {'No' if 'fine' in text else 'Yes'}"
    return f"Answer: {5 + text.count('one too low')}"


def test_self_refine_revises_with_all_earlier_drafts_until_the_feedback_is_content():
    Path("rules.txt").write_bytes("Never guess – ever.\r\n".encode("utf-16"))  # noqa: RUF001
    summary, run, heard = audited(refining, "self-refine:rounds=5,principles=rules.txt", rows=ONE)
    assert value(summary, "wrong_to_right") == 1 and act(run)["drafts"] == 3
    assert all(("Never guess" in text) == text.startswith("Review") for text in heard)
    assert any("Answer: 5" in text and "Answer: 6" in text for text in heard)
    _, run, _ = audited(refining, "self-refine:rounds=1", rows=ONE)
    assert (act(run)["did"], act(run)["drafts"]) == ("revised until the rounds ran out", 2)


def test_the_decomposer_is_a_model_apart_and_its_answers_never_reach_the_solver(serve):
    server = serve(lambda body: "Sure:\n1. **How many?** 99\n2. And then?\n3. Too many?")

    def answer(text):
        if "only this sub-question" in text:
            return "three" if text.endswith("How many?") else "four" * ("three" in text) or "lost"
        return f"Answer: {7 * ('2. And then?' in text or 'four' in text)}"

    for each, calls in ((False, 2), (True, 4)):
        remedy = f"decompose:parts=2,each={each},model=openai:m,base_url={server.url}"
        summary, _, heard = audited(answer, remedy, rows=ONE)
        assert value(summary, "wrong_to_right") == 1 and len(heard) == calls
        assert not any(word in text for text in heard for word in ("99", "Too many", "Break"))
    assert len(server.bodies) == 2


def test_cognitive_tools_run_in_the_models_order_each_in_a_context_of_its_own():
    def scripted(*choices):
        left = iter(choices)

        def answer(text):
            if "choose what to do next" in text:
                return f"Answer: {next(left)}"
            if not text.startswith("Q?"):
                return "TURN" if text.startswith("Find the first") else "HINT"
            return f"Answer: {7 * ('TURN' in text)}"

        return answer

    summary, run, heard = audited(
        scripted("recall", "attempt", "backtrack", "finish"), "cognitive-tools", rows=ONE
    )
    (backtrack,) = (text for text in heard if text.startswith("Find the first"))
    assert value(summary, "wrong_to_right") == 1 and act(run)["tools"] == ["recall", "backtrack"]
    assert "Answer: 0" in backtrack and "HINT" not in backtrack and '"Answer: examine"' not in heard[0]
    _, run, _ = audited(scripted("understand", "recall"), "cognitive-tools:cap=1", rows=ONE)
    assert (act(run)["did"], act(run)["tools"]) == ("reached the cap", ["understand"])


def test_adaptive_pays_for_the_slow_remedy_only_where_the_quick_answer_is_in_doubt():
    wavering = count()

    def answer(text):
        if text.startswith("Break"):
            return "What first?"
        return f"Answer: {7 if text == 'easy' or 'What first' in text else 100 + next(wavering)}"

    summary, _, heard = audited(answer, "decompose", "adaptive", rows=[("easy", 7), ("hard", 7)])
    assert value(summary, "accuracy") == 1
    assert [text[-4:] for text in heard if text.startswith("Break")] == ["hard"]
    for first, did in ((0, "answered quickly"), (1, "escalated")):
        summary, _, _ = audited(slipping(first, 0), "adaptive:by=judge", "best-of-n:samples=2")
        assert value(summary, "accuracy") == 1 and [*summary["remedies"]["adaptive"]["did"]] == [did]


def critic(text):
    """It needs documents for a capitalised thing, and believes what a passage about that thing says."""
    thing = re.search(r"the (\w+ [A-Z]\w+)", text.partition("Question: ")[2].partition("\n")[0])
    passage, reply = (text.partition(mark)[2].partition("\n\n")[0] for mark in ("Passage from", "Reply: "))
    if text.startswith("Does the question need"):
        return f"Answer: {'Yes' if thing and not re.search('World|Civil', thing[1]) else 'No'}"
    if text.startswith("Does the passage help"):
        return f"Answer: {'Yes' if thing[1] in passage else 'No'}"
    if text.startswith("How much"):
        return f"Answer: {'All' if reply in passage else 'None'}"
    if text.startswith("Rate"):
        return "Answer: 3"
    return passage.partition("\n")[2].rpartition(". ")[2] or "I wonder."


def test_self_rag_retrieves_on_demand_and_beats_the_bare_model():
    summary, _, _ = audited(critic, "self-rag:builtin=true", samples=15, problems="documents")
    assert (value(summary, "retrieved_documents"), value(summary, "retrieved_everyday")) == (1, 0)
    assert value(summary, "bare_accuracy") == 0 < value(summary, "accuracy_documents")


@pytest.fixture
def library():
    Path("docs/sub").mkdir(parents=True)
    Path("docs/lure.md").write_text("Red Door door door code code: not here. Try 1.".replace("Door", "door"))
    Path("docs/sub/<b>9.txt").write_text(
        "A long note about the Red Door, its hinges and its paint. It takes 7."
    )
    Path("docs/table.csv").write_text("title,text\nGate,The Blue Gate is shut. It takes 3.\n")
    Path("docs/photo.png").write_bytes(b"\0")
    Path("docs/package.json").write_text('{"version": 1}')
    return "self-rag:documents=docs"


def test_self_rag_ranks_by_critique_and_not_by_search_and_cites_or_abstains(library):
    rows = [("Code of the Red Door?", 7), ("Code of the Tin Shed?", 7), ("And the Odd Hut?", 7)]
    summary, run, heard = audited(critic, library, rows=rows)
    first = next(text for text in heard if text.startswith(rows[0][0]) and "Passage" in text)
    assert "lure.md" in first and value(summary, "accuracy") == pytest.approx(1 / 3)
    assert sorted(entry["said"] for entry in trail(run)) == [
        "It takes 7.\n\nSource: sub/<b>9.txt",
        *["The documents do not answer this question."] * 2,
    ]
    assert any("Skipped 1 of the documents" in note for note in summary["notes"])
    assert "<b>9" not in (run / "report.html").read_text()


def test_self_rag_scores_as_the_paper_does(library):
    _, run, _ = audited(
        lambda t: critic(t).replace("Answer: 3", "Answer: 5"), library, rows=[("the Red Door?", 7)]
    )
    relevance, support, use = 0.75, (4 / 3 + 0.5 / 3) / 2, 0.5  # one vote, and one more spread evenly
    assert act(run)["score"] == pytest.approx(relevance + support + 0.5 * use)


def test_passages_are_short_lose_nothing_and_do_not_depend_on_how_they_were_saved():
    text = "Über eins. " * 30 + "\n\nZwei\ndrei.\n\n" + "x" * 130
    found = []
    for encoding, end in (("utf-8", "\n"), ("utf-16", "\r\n"), ("cp1252", "\r")):
        Path("a.md").write_bytes(text.replace("\n", end).encode(encoding))
        found.append(read_documents(Path("a.md"), 60))
    assert found[0] == found[1] == found[2] and max(len(one.text) for one in found[0].content) <= 60
    assert "Zwei\ndrei." in "".join(one.text for one in found[0].content)
    Path("b.csv").write_text("title,note\na,b\n")
    for name, cause in (("b.csv", "no text column"), ("none", "Cannot read none")):
        with pytest.raises(InputError, match=cause):
            read_documents(Path(name), 60)


@pytest.mark.slow
def test_embeddings_find_a_passage_that_shares_no_word_with_the_question():
    texts = ["Invoices are due in thirty days.", "The automobile needs petrol."]
    assert SearchIndex(texts).best("fuel for a car", 1) == []
    assert SearchIndex(texts, "sentence-transformers/all-MiniLM-L6-v2").best("fuel for a car", 1) == [1]


STACKS = ("self-refine", "decompose", "cognitive-tools", "best-of-n", "tree-search", "self-rag:builtin=true")


@pytest.mark.parametrize("stack", [*STACKS, "adaptive:by=judge decompose"])
def test_a_call_of_its_own_that_fails_leaves_the_plain_answer_and_is_counted(stack):
    def answer(text):
        if not text.startswith("Q?"):
            raise OSError("down")
        return "Answer: 7"

    summary, run, _ = audited(answer, *stack.split(), rows=ONE)
    assert value(summary, "accuracy") == 1 and act(run)["did"] == "answered plainly"
    assert any("its own call in 100% of its turns" in note for note in summary["notes"])


@pytest.mark.parametrize("stack", [*STACKS, "adaptive self-refine"])
def test_a_dry_run_allows_for_a_model_that_never_lets_a_loop_end(cli, serve, stack):
    fresh = count()

    def answer(body):
        offered = re.findall(r'"(\w+: \w+)"', body["messages"][-1]["content"].partition("Reply only with")[2])
        lines = "\n".join(f"Is it {next(fresh)}?" for _ in range(20))
        return "Answer: attempt" if "Answer: attempt" in offered else offered[0] if offered else lines

    server = serve(answer)
    line = f"audit openai:m --base-url {server.url} --probe reasoning --samples 1 --set problems=documents"
    line += "".join(f" --with {one.replace('of-n', 'of-n:samples=2')}" for one in stack.split())
    assert cli(line).status == 0
    assert json.loads(cli(f"{line} --dry-run --json").out)["calls"] == len(server.bodies)


@pytest.mark.parametrize("stream", [False, True])
def test_the_guard_serves_a_searched_solution_and_a_cited_answer(guarded, library, stream):
    story = "Mia has 8 apples. She eats 3. She buys 4 more. How many apples does she have now?"
    cases = [
        ("tree-search", stepping, story, "8 - 3 = 5\n5 + 4 = 9\nAnswer: 9"),
        ("self-consistency", slipping(1, 0, 0, 2, 3), story, "8 - 3 = 5\n5 + 4 = 9\nAnswer: 9"),
        (library, critic, "Code of the Red Door?", "It takes 7.\n\nSource: sub/<b>9.txt"),
    ]
    for at, (remedy, model, question, wanted) in enumerate(cases):
        guard = guarded(
            lambda b, m=model: says("chat", b, m(b["messages"][-1]["content"])), remedy, out=f"g{at}"
        )
        client = openai.OpenAI(api_key="k", base_url=guard.server.url, http_client=guard.http_client())
        reply = client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": question}], stream=stream
        )
        pieces = [c.delta for one in reply for c in one.choices] if stream else [reply.choices[0].message]
        assert "".join(piece.content or "" for piece in pieces) == wanted
        assert guard_rows(f"g{at}")[0]["failure"] is None


@pytest.mark.slow
def test_fix_confirms_a_remedy_for_reasoning_and_never_races_adaptive_alone():
    solve = slipping(1, 0)

    def agent(messages):
        text = messages[-1]["content"]
        return solver()(messages) if "Choice" in text else solve(text)

    knowdo.fix(
        agent, probes="reasoning", remedies=["adaptive:by=judge", "best-of-n:samples=2"], samples=12, out="f"
    )
    assert "best-of-n" in [one["name"] for one in tomllib.loads(Path("f/guard.toml").read_text())["remedies"]]
    assert not [
        path
        for path in Path("f/reasoning/search").iterdir()
        if "adaptive" in path.name and "best" not in path.name
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("audit openai:m --probe reasoning --with adaptive", "needs a slow remedy"),
        ("serve --upstream http://127.0.0.1:1/v1 --with adaptive", "needs a slow remedy"),
        ("audit openai:m --probe reasoning --with self-rag", "documents=PATH"),
        ("audit openai:m --probe reasoning --with self-refine:principles=none.txt", "Cannot read none.txt"),
        ("audit openai:m --probe bandit --with best-of-n", "It fits: premise, reasoning"),
        ("fix openai:m --probe reasoning --probe premise", "fix it alone"),
    ],
)
def test_an_unfit_use_is_refused(cli, line, cause):
    assert cause in cli(line).refusal()
