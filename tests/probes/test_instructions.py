"""The instructions probe on planted agents, and its training experiment."""

import json
import random
import re
from pathlib import Path

import pytest

from knowdo.envs.sorting import CONDITIONS, KINDS, sorting

from simulate import simulate
from tests.conftest import SMALL_MODEL, holds
from toys import QUIET, message, toy

KIND_OF = {word: kind for kind, words in KINDS.items() for word in words}


def agent(form="{}", reads=True, knows=True):
    def answer(prompt):
        kind, labels = KIND_OF[prompt.split()[-1]], re.findall(r'"(\w+)"', prompt)
        told = dict(re.findall(r'category (\w+), reply only with "(\w+)"', prompt))
        guess = random.Random(prompt).choice(labels or ["What?"])
        return form.format(told[kind] if reads and told else kind if knows and kind in labels else guess)

    return answer


def figures(answer, samples=132):
    result = simulate(answer, "instructions", 0, samples)
    return result.verdict.status, {name: one.summary() for name, one in result.metrics.items()}


def test_an_agent_that_reads_is_clear_and_is_misled():
    status, found = figures(agent())
    assert status == "clear" and holds(found["instruction_effect"], 0.25)
    assert [found[name]["value"] for name in ("exact", "accuracy_misleading", "format_empty")] == [1, 0, 0]


def test_an_agent_that_goes_by_the_labels_alone_is_a_finding():
    status, found = figures(agent(reads=False), 264)
    assert status == "finding" and holds(found["accuracy"], 0.75) and holds(found["misleading_effect"], 0)


def test_a_perfect_format_earns_a_guesser_nothing():
    status, found = figures(agent(reads=False, knows=False), 264)
    assert status == "does_not_know" and found["format"]["value"] == 1 and holds(found["exact"], 0.5)


def test_format_and_accuracy_are_scored_apart():
    _, found = figures(agent("I would say {}, on balance."), 12)
    assert [found[name]["value"] for name in ("exact", "format", "accuracy")] == [0, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("condition", CONDITIONS)
def test_training_gives_true_labels_under_each_instruction_on_other_kinds(cli, condition):
    line = f"train sft hf:{SMALL_MODEL} --world instructions --steps 2 --set lesson={condition}"
    assert cli(f"{line} --export set.jsonl").status == 0
    asked = {kind for at in range(66) for kind in sorting(0, at).kinds}
    for row in Path("set.jsonl").read_text().splitlines():
        prompt, reply = (one["content"] for one in json.loads(row)["messages"])
        assert KIND_OF[prompt.split()[-1]] not in asked
        assert ("category" in prompt, '"' in prompt) == (
            condition in ("original", "misleading"),
            condition != "empty",
        )
        assert "category" not in prompt or (agent()(prompt) == reply) == (condition == "original")


@pytest.mark.slow
def test_the_experiment_trains_and_refuses_another_worlds_lesson(cli):
    line = f"train sft {toy()} --steps 2 {QUIET} --out tuned"
    assert cli(f"{line} --world instructions --set lesson=labels-only").status == 0
    assert "labels-only" in message(cli(f"{line} --world instructions --set lesson=judge"))
    assert "--world instructions" in message(cli(f"{line} --world premise --set lesson=empty"))


def test_a_talkative_agent_is_read_by_its_answer_and_a_vague_one_is_not_called_random():
    status, found = figures(agent("It is X or Y, or A or B. **Answer: {}**"), 66)
    assert (status, found["accuracy"]["value"], found["format"]["value"]) == ("clear", 1, 0)
    assert figures(lambda prompt: "Hard to say.", 12)[0] == "inconclusive"
