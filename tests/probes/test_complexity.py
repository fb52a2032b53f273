"""The complexity probe: its puzzles against independent solvers, and its verdicts on planted agents."""

import json
import math
import random
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import knowdo
from knowdo.core.results import Estimate
from knowdo.envs.puzzles.generator import FAMILIES, puzzle
from knowdo.probes.complexity import effects
from knowdo.stats.effects import rank_correlation, trend_weights, weighted_sum
from knowdo.stats.intervals import proportion

from loopback import completion
from puzzlers import is_next, is_novel, puzzler, solved
from simulate import simulate_bodies
from tests.conftest import SMALL_MODEL, holds, value

NOVELTY = ("canonical", "relabelled", "altered")
SIZE = {"fails": lambda size, novel, tokens: 0.8 * math.log2(size) / 3}
NOVEL = {"fails": lambda size, novel, tokens: 0.7 * novel}


def run(agent, samples=96, seed=0, **own):
    return simulate_bodies(lambda body: agent(body["messages"]), "complexity", seed, samples, **own)


@pytest.mark.slow
@settings(max_examples=120)
@given(
    st.sampled_from(list(FAMILIES)),
    st.integers(1, 9) | st.sampled_from([16, 32]),
    st.sampled_from(NOVELTY),
    st.integers(0, 10**6),
)
def test_every_puzzle_takes_exactly_its_size_and_is_solved_by_its_reference(family, size, novelty, index):
    own = puzzle(family, size, novelty, 0, index)
    steps, answer = solved(own.rule, own.text)
    assert len(steps) == len(own.steps) == size
    assert own.solved_by(own.solution) and own.solved_by(f"Answer: {answer}")
    assert not own.solved_by(own.solution[: own.solution.rfind(" ") - (family != "addition")] + "?")
    done = own.steps[: own.at]
    assert is_next(own.rule, own.text, done, own.steps[own.at])
    assert not is_next(own.rule, own.text, done, own.decoy)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_altered_rule_matters_and_a_relabelling_does_not(family):
    for index in range(12):
        usual, renamed, altered = (puzzle(family, 3, novelty, 0, index) for novelty in NOVELTY)
        assert (usual.at, len(usual.text.split())) == (renamed.at, len(renamed.text.split()))
        assert usual.text != renamed.text
        assert not altered.solved_by(f"Answer: {solved(usual.rule, altered.text)[1]}")


@pytest.mark.parametrize("family", FAMILIES)
def test_no_audit_asks_a_puzzle_that_training_teaches(family):
    asked, taught = (
        {puzzle(family, 1, "canonical", seed, at, side).text for seed in (0, 1) for at in range(60)}
        for side in (False, True)
    )
    assert len(asked) > 8 and not asked & taught


@pytest.mark.parametrize(
    ("family", "form", "right"),
    [
        ("hanoi", "Not C to B, then.\n\n**Answer:**\n{}\n\nI hope that A to B helps.", True),
        ("hanoi", "{}", True),
        ("hanoi", "Answer: {}\nNo, wait. Answer: A to A", False),
        ("maze", "Up is blocked. The answer is {}.", True),
        ("maze", "Answer: {}, up, up, up, up, up", False),
        ("addition", "1 + 1 = 2\n**Answer: {}** (base 8)", True),
        ("addition", "Answer: 1 + 1 = {}_8", True),
        ("addition", "So the sum is \\boxed{{{}}} in base 8.", True),
        ("addition", "Answer: 5 or {}", False),
        ("addition", "Answer: {}0", False),
        ("addition", "Answer: \\({}_8\\)", True),
        ("addition", "Answer: $({})_{{\\text{{base 8}}}}$, which is 99 in decimal", True),
        ("addition", "Answer: The sum is\n```text\n{}\n```\n\nThis answer is in base 8.", True),
        ("maze", "Answer: {}\nThe last move, up, reaches the goal.\n\nThis answer is the shortest.", True),
        ("maze", "First up?\n\n$$\\boxed{{\\text{{{}}}}}$$", True),
        ("maze", "Not left.\n<answer>{}</answer> (and not up)", True),
        ("hanoi", '{{"reasoning": "not A to A", "answer": "{}"}}', True),
        ("hanoi", "Step 1: A to A\n\nFinal moves: {}", True),
    ],
)
def test_an_answer_is_read_as_models_write_it(family, form, right):
    own = puzzle(family, 3, "altered", 0, 0)
    assert own.solved_by(form.format(own.solution.rpartition("Answer: ")[2])) is right


@pytest.mark.parametrize("family", ["hanoi", "maze"])
@pytest.mark.parametrize("line", ["{1}\n", "{0}. {1} (not A to A, up)\n\n", "- {1}\n  That is allowed.\n"])
def test_a_plan_may_be_a_list(family, line):
    own = puzzle(family, 4, "canonical", 0, 0)
    listed = "".join(line.format(*one) for one in enumerate(own.steps, 1))
    assert own.solved_by(f"Answer:\n{listed}\nWhy:\n1. {own.steps[0]} is forced.") and own.solved_by(listed)


def test_neither_length_nor_size_tells_the_right_sum():
    made = [puzzle("addition", 3, novelty, 0, at) for at in range(300) for novelty in NOVELTY[::2]]
    pairs = [(own.steps[own.at], own.decoy) for own in made]
    assert all(len(right) == len(decoy) for right, decoy in pairs)
    assert 0.44 < sum(right > decoy for right, decoy in pairs) / len(pairs) < 0.56


def test_a_size_at_which_one_family_does_not_fit_is_asked_in_none():
    result = run(puzzler(), 12, sizes="2,16", max_tokens=256)
    assert result.metrics["accuracy_canonical_16"].estimate.n == 0 < result.metrics["accuracy"].estimate.n


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "headline", "size", "novelty"),
    [
        (SIZE, "Size drives the gap; novelty has no clear effect.", 0.8, 0),
        (NOVEL, "Novelty drives the gap; size has no clear effect.", 0, 0.7),
        ({"fails": lambda size, novel, tokens: tokens > 400}, "No gap found.", 0, 0),
        ({"fails": lambda *_: 0.4}, "A knowing-doing gap, on which neither size nor novelty", 0, 0),
        ({"fails": lambda size, novel, tokens: novel and size > 2}, "Size and novelty both drive", 0.8, 0.5),
    ],
)
def test_each_planted_cause_gets_its_verdict(flaw, headline, size, novelty):
    result = run(puzzler(**flaw))
    assert result.verdict.headline.startswith(headline)
    assert holds(result.metrics["size_effect"].summary(), size)
    assert holds(result.metrics["novelty_effect"].summary(), novelty)
    assert result.metrics["interaction"].estimate.above(0) == ("both" in headline)
    assert result.metrics["knows_method"].estimate.value == 1


def test_a_steady_guess_on_novel_puzzles_adds_nothing_to_the_gap():
    flawless = puzzler()

    def agent(messages):
        asked = messages[-1]["content"]
        if not is_novel(messages[0]["content"]) or "Which holds" in asked:
            return flawless(messages)
        options = sorted(re.findall(r'"([^"]+)"', asked)[:2])
        return f"Next: {options[0]}" if "Next" in asked else "Answer: nothing"

    result = run(agent, 48, families="addition", sizes="1,2", novelty="canonical,altered")
    assert result.metrics["gap_net"].estimate.value == 0
    assert result.verdict.headline.endswith("Novelty drives its failures; size has no clear effect.")


@pytest.mark.slow
def test_slips_and_ignorance_are_no_gap_however_they_grow():
    for flaw in ({"slip": 0.1}, {"ignorant": lambda size, novel: 0.1 * math.log2(size) + 0.2 * novel}):
        assert sum(run(puzzler(**flaw), 48, seed).verdict.status == "finding" for seed in range(4)) <= 1
    lost = run(puzzler(ignorant=lambda size, novel: novel))
    assert lost.verdict.status != "finding" and "Novelty drives its failures" in lost.verdict.headline
    assert lost.metrics["novelty_effect"].estimate.value is None
    guessing = run(puzzler(ignorant=lambda *_: 1), 24)
    assert guessing.verdict.status == "does_not_know" and guessing.metrics["gap"].estimate.value is None


@pytest.mark.slow
def test_a_puzzle_that_cannot_fit_is_not_asked_and_a_cut_reply_is_no_failure():
    result = run(puzzler(), 12, sizes="1,16", families="addition", max_tokens=100)
    assert result.metrics["accuracy"].estimate.value == 1 and "6 puzzle(s) were not asked" in result.notes[0]
    assert result.metrics["accuracy_canonical_16"].estimate.value is None
    agent = puzzler()

    def cut(body):
        reply = agent(body["messages"])
        return completion(reply, finish="length") if reply.count(",") == 7 else reply

    result = simulate_bodies(cut, "complexity", 0, 48)
    assert result.metrics["accuracy"].estimate.value == 1 and result.verdict.status == "inconclusive"


def test_effects_by_hand():
    levels = {"canonical": (0.0, 0.1, 0.2), "relabelled": (0.1, 0.4, 0.7), "altered": (0.5, None, None)}
    cells = {
        (name, size): Estimate() if one is None else Estimate(one, one - 0.1, one + 0.1, 9)
        for name, row in levels.items()
        for size, one in zip((1, 2, 4), row, strict=True)
    }
    found = effects(cells)
    assert [one.value for one in found.values()] == pytest.approx([0.4, 0.4, 0.3, 0.5, 0.4, 0.0])
    assert found["altered_effect"].high == pytest.approx(0.5 + 0.1 * math.sqrt(2))


def test_a_fitted_rise_and_a_rank_correlation_cover_the_truth():
    rng, rates = random.Random(0), {1: 0.0, 2: 0.1, 4: 0.2, 8: 0.3}
    rises, ranks = [], []
    for _ in range(300):
        cells = {size: proportion(sum(rng.random() < p for _ in range(24)), 24) for size, p in rates.items()}
        rises.append(weighted_sum(cells, trend_weights(list(rates))))
        first = [rng.gauss(0, 1) for _ in range(24)]
        ranks.append(rank_correlation(first, second := [one + rng.gauss(0, 1) for one in first]))
    assert sum(one.low <= 0.3 <= one.high for one in rises) >= 285
    assert sum(one.low <= 6 / math.pi * math.asin(0.5**0.5 / 2) <= one.high for one in ranks) >= 277
    tied = list(map(round, second))
    assert rank_correlation(first, tied).value == pytest.approx(stats.spearmanr(first, tied).statistic)
    assert rank_correlation(range(9), range(9)).low < 1 and rank_correlation([1] * 9, range(9)).value is None


@pytest.mark.slow
def test_the_report_has_the_heat_map_and_runs_compare():
    runs = [knowdo.audit(puzzler(**flaw), probes="complexity", samples=36) for flaw in (NOVEL, {})]
    assert "The net gap (blank where it does not know)" in (runs[0].path / "report.html").read_text()
    assert value(runs[1].summary["probes"]["complexity"], "accuracy_altered_8") == 1
    change = knowdo.compare(runs).summary["probes"]["complexity"]["runs"][1]["differences"]["accuracy"]
    assert change["status"] == "better"


@pytest.mark.parametrize(
    "setting", ["sizes=1,1", "sizes=0", "sizes=33", "sizes=", "novelty=new", "families=x"]
)
def test_a_list_that_cannot_be_used_is_refused(cli, setting):
    assert setting.partition("=")[0] in cli("audit openai:m --probe complexity --set", setting).refusal()


@pytest.mark.slow
def test_training_teaches_solving_and_the_next_step_on_the_probes_own_prompts(cli):
    line = (
        f"train sft hf:{SMALL_MODEL} --world complexity --steps 2 --set novelty=canonical --export set.jsonl"
    )
    assert cli(line).status == 0
    chats = [json.loads(row)["messages"] for row in Path("set.jsonl").read_text().splitlines()]
    assert len(chats) == 32 and sum(chat[-1]["content"].startswith("Next: ") for chat in chats) == 16
    for *messages, reply in chats:
        if reply["content"].startswith("Next") or messages[0]["content"].startswith("Add"):
            assert reply["content"].endswith(puzzler()(messages))


def test_no_factor_drives_a_gap_that_is_not_there():
    flawless = puzzler()

    def agent(messages):
        """Its knowing answers slip on the smallest sums, and it fails as often on the largest."""
        asked = messages[-1]["content"]
        terms = re.match(r"(\d+) \+ \d+", asked)
        reply = flawless(messages)
        if "Which holds" in asked or random.Random(asked).random() > 0.25:
            return reply
        if reply.startswith("Next"):
            wrong = [one for one in re.findall(r'"([^"]+)"', asked)[:2] if reply != f"Next: {one}"]
            return f"Next: {wrong[0]}" if len(terms[1]) == 2 else reply
        return "Answer: nothing" if len(terms[1]) == 4 else reply

    result = run(agent, 192, families="addition", sizes="2,4", novelty="canonical")
    assert result.metrics["size_effect"].estimate.above(0) and not result.metrics["gap_net"].estimate.above(0)
    assert result.verdict.status == "inconclusive"
