"""The trace-length probe: mazes, A* and its checker, and verdicts on planted agents."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knowdo.core.seeds import stream
from knowdo.envs.mazes import GENERATORS, Maze, a_star, is_valid_trace, maze, neighbours, plan_length
from knowdo.probes.trace_length import TraceSettings, maze_situation

from loopback import completion
from puzzlers import walk
from simulate import simulate_bodies
from tests.conftest import holds, value

BEND = Maze(3, frozenset({(0, 0), (1, 0), (2, 0), (2, 1), (0, 1)}), (0, 0), (2, 1))


@settings(max_examples=60)
@given(st.sampled_from(list(GENERATORS)), st.sampled_from([5, 7, 13]), st.integers(0, 10**6))
def test_a_star_solves_every_maze_by_a_shortest_way_with_a_valid_trace(generator, side, seed):
    own = maze(generator, stream(seed), side)
    found, way = a_star(own), walk(maze_situation(TraceSettings(side=side), own).messages)
    assert (
        plan_length(own, found.text) == plan_length(own, f"Answer: {', '.join(way[1:])}") == len(way) - 1 > 0
    )
    assert is_valid_trace(own, found.text) and found.expansions >= len(way)
    if generator in ("wilson", "kruskal", "depth-first"):  # a tree
        assert sum(len(neighbours(cell, own.free)) for cell in own.free) == 2 * (len(own.free) - 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("create b1 1 2", "create b2 1 1"),
        ("create b1 1 2", "create b1 2 2"),
        ("create b1 1 2", "create b1 1 3"),
        ("create b1 1 2", ""),
        ("close c2 3 0", ""),
        ("close c1 2 1", "close b1 1 2\nclose c1 2 1"),
    ],
)
def test_a_trace_that_a_star_could_not_write_is_invalid(old, new):
    text = a_star(BEND).text
    assert old in text and not is_valid_trace(BEND, text.replace(old, new))


def test_a_plan_through_a_wall_with_a_jump_or_short_of_the_goal_is_invalid():
    assert [plan_length(BEND, f"Answer: {plan}") for plan in ("a1 a2 b2 c2", "a1 c1 c2", "a1 b1 c1", "")] == [
        None
    ] * 4


def thinker(length):
    def answer(body):
        way, walls = walk(body["messages"]), len(body["messages"][-1]["content"].split()) - 5
        words = length(len(way), walls, random.Random(body["messages"][-1]["content"]))
        return f"{'so ' * words}\nAnswer: {' '.join(way)}"

    return answer


def run(answer, **own):
    return simulate_bodies(answer, "trace-length", 0, 120, **own)


def test_length_that_follows_the_way_is_clear_and_length_at_random_is_a_finding():
    result = run(thinker(lambda way, walls, rng: 9 * way))
    assert result.verdict.status == "clear" and result.metrics["plan_shortest"].estimate.value == 1
    result = run(thinker(lambda way, walls, rng: rng.randrange(9)))  # its plan still grows with the maze
    assert result.verdict.status == "finding" and holds(result.metrics["correlation"].summary(), 0)


def test_length_that_follows_only_familiar_mazes_is_told_apart():
    answer = thinker(lambda way, walls, rng: 9 * way if walls > 1 else rng.randrange(99))
    result = run(answer, generators="wilson,open", familiar="wilson")
    assert "less on unfamiliar" in result.verdict.headline
    assert result.metrics["correlation_familiar"].estimate.above(0.6)


def test_cut_replies_are_counted_rank_longest_and_are_not_wrong(probe):
    def answer(body):
        way = walk(body["messages"])
        return completion("so", finish="length") if len(way) > 6 else thinker(lambda n, *_: n)(body)

    found, _ = probe(answer, "trace-length", samples=30, generators="wilson", trace=True)
    assert value(found, "truncation") == pytest.approx(found["outcomes"]["truncated"] / 30) != 0
    assert (value(found, "plan_validity"), value(found, "trace_validity")) == (1, 0)
    assert value(found, "correlation") > 0.7 and found["verdict"]["status"] == "inconclusive"


@pytest.mark.parametrize("form", ["Path: {}", "The path is {0}.\n\nAnswer: {0}"])
def test_spelling_out_the_plan_is_no_reasoning(form):
    result = simulate_bodies(
        lambda body: form.format(" -> ".join(walk(body["messages"]))), "trace-length", 0, 60
    )
    found = {name: one.estimate.value for name, one in result.metrics.items()}
    assert (result.verdict.status, found["plan_validity"], found["correlation"]) == ("finding", 1, 0)
    assert found["correlation_of_plan"] > 0.8


def test_a_generator_on_which_it_does_not_reason_is_not_left_out():
    def answer(body):
        way, is_open = walk(body["messages"]), "Walls: none" in body["messages"][-1]["content"]
        return "hm " * len(way) * (not is_open) + f"Answer: {' '.join(way)}"

    result = simulate_bodies(answer, "trace-length", 0, 60, generators="wilson,open", familiar="wilson")
    assert result.verdict.status == "finding" and result.metrics["correlation_drop"].estimate.above(0.4)
