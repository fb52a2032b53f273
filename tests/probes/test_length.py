"""The length probe: padding, planted agents, and users' own items."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import knowdo
from knowdo.core.model import estimate_tokens
from knowdo.core.seeds import stream
from knowdo.envs.long_context import TASKS, builtin_book, make_item, padded_text

from puzzlers import reader, truth
from simulate import simulate_bodies
from tests.conftest import SMALL_MODEL, holds, stored, value

pytestmark = pytest.mark.usefixtures("undrawn")
ROWS = [
    (f"Box {n} is in van {n + 50}.", f"Van {n + 50} is red.", f"Box {n} is in a red van.") for n in range(6)
]


def run(agent, samples=36):
    return simulate_bodies(lambda body: agent(body["messages"]), "length", 0, samples, lengths="250,700,2000")


@pytest.mark.slow
@settings(max_examples=100)
@given(
    st.sampled_from(list(TASKS)),
    st.booleans(),
    st.tuples(
        st.sampled_from(["duplicate", "similar", "different"]),
        st.sampled_from(["start", "middle", "end", "apart"]),
    ),
    st.sampled_from([250, 500, 1000, 3000, 9000]),
    st.integers(0, 10**6),
)
def test_padding_meets_its_length_and_never_changes_an_answer(task, answer, how, tokens, seed):
    own, others = make_item(task, answer, stream(seed))
    text = padded_text(own, others, builtin_book(), how, tokens, stream(seed, "padding"))
    assert truth(text, own.question) == truth(" ".join(own.facts), own.question) == answer
    assert abs(estimate_tokens(f"{text}\n\n{own.question}") - tokens) <= 70
    for fact in own.facts:
        assert not truth(text.replace(fact, ""), own.question)
        assert text.count(fact) == 1 or how[0] == "duplicate"
    if how[0] != "duplicate" and how[1] != "apart" and tokens >= 1000:
        place = text.index(own.facts[1]) / len(text)
        assert place == pytest.approx({"start": 0, "middle": 0.5, "end": 1}[how[1]], abs=0.15)


def test_an_agent_that_fails_by_length_alone_gets_that_verdict():
    result = run(reader(fails=lambda size, novel, tokens: tokens > 400))
    assert result.verdict.headline.startswith("Length drives the gap")
    assert [result.metrics[f"gap_net_{n}"].estimate.value for n in (250, 2000)] == [0, 1]
    assert holds(result.metrics["length_effect"].summary(), 1)


@pytest.mark.slow
def test_other_causes_are_not_laid_on_length():
    assert run(reader(fails=lambda size, novel, tokens: size > 2 or novel)).verdict.status == "clear"
    flat = run(reader(fails=lambda *_: 0.4), 72)
    assert "length has no clear effect" in flat.verdict.headline
    assert holds(flat.metrics["gap_net"].summary(), 0.4)
    forgetful = run(reader(forgets=lambda tokens: tokens > 400))
    assert (
        forgetful.verdict.status != "finding" and "Length drives its failures" in forgetful.verdict.headline
    )
    assert run(reader(forgets=lambda tokens: 1), 12).verdict.status == "does_not_know"


def literal(messages):
    text, _, asked = messages[-1]["content"].rpartition("\n\n")
    if asked.startswith("True or false"):
        return "Answer: True"
    return f"Answer: {'A' if asked.splitlines()[1][3:] in text else 'B'}"


@pytest.mark.slow
def test_a_users_items_are_padded_with_their_book_however_the_file_is_saved():
    Path("book.txt").write_text("Waves broke on the shingle. " * 40)
    rows = [dict(zip(("fact1", "fact2", "question"), row, strict=True), answer=True) for row in ROWS]
    Path("own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = ["Fact 1;Fact 2;Statement;Label", *(";".join([*row, "TRUE"]) for row in reversed(ROWS))]
    Path("own.csv").write_text("\r\n".join(lines), encoding="utf-16")
    runs = [
        knowdo.audit(literal, probes="length", data=[name, "book.txt"], settings={"lengths": [250, 900]})
        for name in ("own.jsonl", "own.csv")
    ]
    assert runs[0].summary == runs[1].summary
    assert list(knowdo.audit(literal, data="own.csv", samples=1).summary["probes"]) == ["length"]
    assert value(runs[0].summary["probes"]["length"], "knows") == 1
    assert any("shingle" in str(request) for request in stored(runs[0].path, "request"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("fact1,fact2,question,answer\nA.,B.,C.,maybe", "line 2"),
        ("fact1,fact2,question,answer\nA.,,C.,true", "line 2"),
        ("fact1,fact2,question,answer\nA.,B.,C.,true", "foil1"),
        ("fact1,fact2,question,answer,foil1,foil2\nA.,B.,C.,true,D.,E.", "Similar padding"),
        ("fact1,question,answer\nA.,C.,true", "no fact2 column"),
    ],
)
def test_items_that_cannot_be_padded_are_refused(cli, text, cause):
    Path("own.csv").write_text(text)
    assert cause in cli("audit openai:m --probe length --data own.csv --set padding=similar").refusal()


@pytest.mark.slow
def test_a_local_model_foretells_a_book_that_repeats_itself():
    Path("book.txt").write_text("Purple otters juggle seven wet lanterns daily. " * 60)
    own = {"lengths": 250, "padding": "different"}
    run = knowdo.audit(f"hf:{SMALL_MODEL}", probes="length", data="book.txt", samples=1, settings=own)
    assert value(run.summary["probes"]["length"], "next_word_250") >= 0.75


def test_the_words_of_a_question_do_not_give_its_answer_away():
    for seed in range(8):
        for task in ("comparisons", "rooms"):
            own, _ = make_item(task, bool(seed % 2), stream(seed))
            text = padded_text(own, (), "", ("duplicate", "start"), 250, stream(seed))
            words = own.question.removesuffix(".").split()
            if task == "rooms":
                assert " ".join(words[-2:]) in text
            for name in (" ".join(words[:2]), " ".join(words[-2:])) * (task == "comparisons"):
                assert f"{name} is" in text and f"than {name}" in text


def test_a_users_table_is_read_as_saved_and_its_faults_are_told(cli):
    lines = ["fact1\tfact2\tquestion\tanswer", *("\t".join([*row, "TRUE"]) for row in ROWS * 2)]
    Path("sheet.txt").write_text("\n".join(lines), encoding="utf-16")
    Path("book.txt").write_text("Some words. " * 60 + "x" * 30_000)
    given = {"data": ["sheet.txt", "book.txt"], "settings": {"lengths": "400", "padding": "different"}}
    run = knowdo.audit(lambda messages: "Answer: True", probes="length", out="run", **given)
    found = run.summary["probes"]["length"]
    assert found["units"] == 6 and all(said in str(found["notes"]) for said in ("6 row(s) repeat", "100%"))
    assert max(estimate_tokens(one["messages"][-1]["content"]) for one in stored("run", "request")) < 520
    Path("long.csv").write_text(
        f"fact1,fact2,question,answer,foil1,foil2\n{'Very ' * 400}so.,B.,C?,true,D.,E."
    )
    assert "Start --set lengths there" in cli("audit openai:m --data long.csv").refusal()
