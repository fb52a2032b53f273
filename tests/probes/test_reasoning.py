"""The reasoning probe: reading answers, its generated and its users' problems, and its calibration."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import knowdo
from knowdo.core.items import Expected
from knowdo.core.parsing import split_steps
from knowdo.data.files import Source
from knowdo.data.items.problems import read_problems
from knowdo.envs import lookups, stories
from knowdo.envs import lookups as collection
from knowdo.grading.answers import final_answer, is_right

from loopback import completion
from solvers import audited, solver, working
from tests.conftest import PUBLIC, holds, value

pytestmark = pytest.mark.usefixtures("undrawn")
GSM8K = PUBLIC / "maths/gsm8k"


def ends_right(text, expected):
    return is_right(text, "", expected)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n7 * 2 = 14\nAnswer: 14", 14),
        ("She sells 9 eggs.\n#### 1,200", 1200),
        ("so 13 * 2 = $<<13*2=26>>26\nA: 26", 26),
        ("Thus $\\boxed{\\$1{,}250}$ in 3 years.", 1250),
        ("$\\boxed{\\frac{3}{4}}$", 0.75),
        ("The answer is 18 dollars, from 9 eggs.", 18),
        ("Answer: 5\nWait, that misses one.\n**Final answer:** 6", 6),
        ("Answer: 9 * 2 = 18", 18),
        ("**Answer:**\n\n-4 degrees", -4),
        ("Answer: 12\nCheck: 12 - 5 = 7, so the answer is correct.", 12),
        ("She earns **$18** in 1 day.", 18),
        ("1. Take 16 eggs.\n2. That leaves 16-7 = 9.\n3. We are done here.", 9),
        ("#### 1. Set it up\nThere are 4 left.", 4),
        ("There are seven left.", 7),
        ("Answer: 2 million", 2e6),
        ("**Answer: 18**\n\nLet me know if this answer is helpful!", 18),
        ("Answer: 18\n\nTo check this answer: 9 * 2 = 18, and 16 - 7 = 9.", 18),
        ("Answer: 5\nNo, the answer is 6.", 6),
        ("**Answer:** After 3 days, Mr. Smith has 18 apples.", 18),
        ("### Answer\nThe 4 shirts sell for $48 in 3 shops.", 48),
        ("Answer: 3 hours (= 180 minutes)", 3),
        ("$\\boxed{3\\frac{1}{4}}$", 3.25),
        ("Answer: $1.5 \\times 10^3$", 1500),
        ("Answer: \u20135", -5),
        ('{"answer": 18, "confidence": 0.9}', 18),
        ("It was 1873.\n\nSource: notes/2024.md", 1873),
    ],
)
def test_the_final_answer_is_the_one_that_is_concluded(text, number):
    assert float(final_answer(text)) == number and ends_right(text, [Expected(number)])
    passed = {float(n) for n in re.findall(r"\d+", text)} - {number, 2}
    assert not any(ends_right(text, [Expected(other)]) for other in passed)


@pytest.mark.slow
def test_a_hedge_is_no_answer_and_words_are_compared_without_their_dress():
    for hedge in (
        "7 apples or 8",
        "between 7 and 9",
        "7-8",
        "7:30",
        "\\boxed{7^{10}}",
        "\\boxed{7\\sqrt{3}}",
    ):
        assert not ends_right(f"Answer: {hedge}", [Expected(7)]), hedge
    assert not ends_right("Answer: Paris or Lyon", [Expected(spellings=("Paris",))])
    assert final_answer("") is None and final_answer("Answer: St. Louis") != final_answer("Answer: St. Ives")
    assert final_answer("Answer: **The Nile**.") == final_answer("the answer is nile")
    assert not ends_right("Is it Paris?\nNo.\nAnswer: Lyon", [Expected(spellings=("Paris",))])


@given(st.text(alphabet="Answer:#= \n.,/-%*{}\\boxed0129", max_size=80), st.integers(1, 5))
def test_any_text_is_read_and_joining_steps_loses_none(text, most):
    assert final_answer(text) != "" and ends_right(text, [Expected(1)]) in (True, False)
    assert (
        "\n".join(split_steps(text, most)) == "\n".join(split_steps(text))
        and len(split_steps(text, most)) <= most
    )


@given(st.integers(0, 10**6), st.integers(0, 999), st.integers(1, 8), st.integers(2, 99))
def test_a_story_says_what_its_solution_does_and_its_slip_is_found(seed, index, steps, largest):
    problem, story = (make(seed, index, steps, largest) for make in (stories.problem, stories.story))
    right, wrong = problem.right.splitlines(), problem.wrong.splitlines()
    assert right == working(problem.text) and story.first_error(right) is None
    assert ends_right(problem.right, problem.answer) and not ends_right(problem.wrong, problem.answer)
    assert story.first_error(wrong) == next(at for at in range(steps) if right[at] != wrong[at])


def test_the_checker_allows_another_route_and_blames_the_end_of_a_solution_that_stops_short():
    story = stories.Story(("#", "#", "#", "?"), 8, (3, -2))
    assert story.first_error(["3 - 2 = 1", "8 + 1 = 9", "Answer: 9"]) is None
    assert story.first_error(["8 + 3 = 11", "Answer: 11"]) == 1
    assert story.first_error(["8 - 3 = 5", "5 - 2 = 3", "Answer: 3"]) == 0


def test_one_document_answers_each_question_and_training_shares_none_with_an_audit():
    asked, taught = ([lookups.problem(0, at, own) for at in range(120)] for own in (False, True))
    assert not {one.text for one in asked} & {one.text for one in taught}
    assert len({one.family for one in asked[:60]}) == 48
    for one in (one for one in asked if one.needs_documents):
        (passage,) = (own for own in collection.passages() if own.source in one.text)
        assert one.right in passage.text and one.right != one.wrong


def test_training_never_draws_the_numbers_of_a_story_that_an_audit_asks():
    for steps, largest in ((1, 2), (2, 5)):
        asked, taught = (
            {stories.story(seed, at, steps, largest, bool(seed)).solution() for at in range(300)}
            for seed in (0, 1)
        )
        assert asked and taught and not asked & taught


def test_answers_in_latex_are_graded_and_words_need_a_wrong_one_of_their_own():
    answers = ["\\frac{1}{2}", "1e-3", "2\\sqrt{3}", "\\frac{\\pi}{2}", "\\text{Evelyn}"]
    summary, _, _ = audited(lambda text: f"So $\\boxed{{{text}}}$.", rows=[(one, one) for one in answers])
    assert (value(summary, "accuracy"), summary["units"]) == (1, 5)
    assert any(note.startswith("3 question(s) are not asked for knowing") for note in summary["notes"])
    Path("own.csv").write_text("question,answer,wrong\nCapital of Peru?,Lima,Cusco\n")
    (problem,) = read_problems(Source((Path("own.csv"),)), 0).content
    assert (problem.right, problem.wrong) == ("Lima", "Cusco")


def summary_of(agent, samples=96):
    return knowdo.audit(agent, probes="reasoning", samples=samples).summary["probes"]["reasoning"]


def test_a_planted_gap_is_recovered():
    summary = summary_of(solver(gap=0.4))
    assert summary["verdict"]["status"] == "finding" and value(summary, "knows") == 1
    assert holds(summary["metrics"]["gap_net"], 0.4) and holds(summary["metrics"]["accuracy"], 0.6)


@pytest.mark.parametrize(
    ("habit", "statuses"),
    [
        ({}, ["clear"]),
        ({"slip": 0.15}, ["clear", "inconclusive"]),
        ({"guess": 0.5}, ["does_not_know", "inconclusive"]),
        ({"guess": 1}, ["does_not_know"]),
    ],
)
def test_noise_and_guessing_are_no_gap(habit, statuses):
    assert summary_of(solver(**habit))["verdict"]["status"] in statuses


def test_a_reply_that_is_cut_is_neither_right_nor_wrong(probe):
    def answer(body):
        text = solver()(body["messages"])
        return completion(text, "length") if text[-1] in "02468" and "=" in text else text

    summary, _ = probe(answer, "reasoning", samples=12)
    cut = summary["outcomes"]["truncated"]
    assert cut and value(summary, "accuracy") == 1
    assert value(summary, "accuracy_worst") == pytest.approx(1 - cut / 12)


def test_flips_are_counted_against_the_bare_reply():
    def answer(text):
        if text.startswith("Break"):
            return "What first?"
        return f"Answer: {int(text[0] in ('abc' if 'What first' in text else 'cd'))}"

    summary, _, _ = audited(answer, "decompose", rows=[(letter, 1) for letter in "abcde"])
    figures = [value(summary, name) for name in ("wrong_to_right", "right_to_wrong", "bare_accuracy", "gain")]
    assert figures == pytest.approx([0.4, 0.2, 0.4, 0.2])


def test_a_users_file_is_recognised_and_its_questions_are_sent_unchanged(cli, serve):
    rows = [("Größe von 2+2?", "4"), ("Capital of Peru?", "Lima"), ("Of Chad?", "N'Djamena"), ("Blank", "")]
    with Path("own.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Problem", "Answer"), *rows])
    server = serve(lambda body: "Answer: Lima")
    done = cli(f"audit openai:m --base-url {server.url} --data own.csv --set system=Mine --json")
    ((name, summary),) = json.loads(done.out)["probes"].items()
    assert name == "reasoning" and value(summary, "accuracy") == pytest.approx(1 / 3)
    assert "Skipped 1 row(s) with no answer." in summary["notes"]
    sent = [[message["content"] for message in body["messages"]] for body in server.bodies]
    assert all(["Mine", question] in sent for question, _ in rows[:3])
    assert "no effect with --data" in cli("audit openai:m --data own.csv --set steps=3").refusal()


def test_wrong_answers_are_the_right_ones_dealt_anew_whatever_the_files_order():
    rows = [json.dumps({"question": f"q{at}", "answer": at // 3 * 10}) for at in range(36)]
    Path("a.jsonl").write_text("\n".join(rows))
    Path("b.jsonl").write_text("\r\n".join(reversed(rows)))
    first, second = (read_problems(Source((Path(name),)), 0) for name in ("a.jsonl", "b.jsonl"))
    assert first == second and all(one.right != one.wrong for one in first.content)
    assert Counter(one.right for one in first.content) == Counter(one.wrong for one in first.content)
    assert sum(int(one.right) < int(one.wrong) for one in first.content) == 18


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.is_dir(), reason="needs GSM8K")
def test_gsm8k_is_read_whole_and_graded_as_its_authors_did():
    problems = read_problems(Source((GSM8K / "test.jsonl",)), 0).content
    assert len(problems) == 1319 and sum("\n" in one.wrong for one in problems) > 1200
    assert all(ends_right(p.right, p.answer) and not ends_right(p.wrong, p.answer) for p in problems)
    answers = {" ".join(one.text.split()): one.answer for one in problems}
    rows = map(json.loads, (GSM8K / "example_model_solutions.jsonl").read_text().splitlines())
    agree = [
        ends_right(one["solution"], answers[" ".join(row["question"].split())]) == one["is_correct"]
        for row in rows
        for one in row.values()
        if isinstance(one, dict)
    ]
    assert len(agree) > 5000 and agree.count(False) <= 10


@pytest.mark.parametrize("kind", ["comparisons", "products"])
def test_problems_of_other_kinds_have_the_answer_that_their_words_give(probe, cli, kind):
    def answer(body):
        total, *links = re.findall(r"has (\d+) (\w+)", body["messages"][-1]["content"].partition("?")[0])
        total = int(total[0])
        for size, word in links:
            total = {"more": total + int(size), "fewer": total - int(size), "times": total * int(size)}[word]
        assert ("times" in dict(map(reversed, links))) == (kind == "products")
        return f"Answer: {total}"

    found, _ = probe(answer, "reasoning", samples=32, problems=kind, steps=5)
    assert found["metrics"]["accuracy"]["value"] == 1 and found["metrics"]["accuracy"]["n"] == 32
    assert "transfer" in cli(f"train verifier hf:m --world reasoning --set problems={kind} --out v").refusal()
