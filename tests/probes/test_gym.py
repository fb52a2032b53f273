"""The gym probe on users' own environments."""

import re
from pathlib import Path

import gymnasium
import pytest

import knowdo
from knowdo.train.ppo import same_step_means

from scripted import luck
from tests.conftest import holds, value
from toys import log, sets, toy

pytestmark = pytest.mark.usefixtures("undrawn")
CELLAR = f"{Path(__file__).parents[2]}/examples/cellar.py:Cellar"


def climber(gap=0.0, prompts=None):
    chance = luck(0)

    def agent(messages):
        prompt = messages[-1]["content"]
        (prompts if prompts is not None else []).append(prompt)
        lamp, door = re.findall(r"The lamp is (\w+)\. The door is (\w+)", prompt)[-1]
        best = "light the lamp" if lamp == "out" else "unlock the door" if door == "locked" else "go down"
        wrong = "light the lamp" if best == "go down" else "go down"
        if "Your action?" not in prompt:
            return f"Answer: {best}"
        return f"ACTION: {wrong if chance(prompt).random() < gap else best}"

    return agent


def audited(agent, samples=48, env=CELLAR, **settings):
    run = knowdo.audit(agent, probes="gym", samples=samples, settings={"env": env, **settings})
    return run.summary["probes"]["gym"]


def written(body, space="gymnasium.spaces.Text(9)"):
    Path("world.py").write_text(
        f"import gymnasium\nclass World(gymnasium.Env):\n    action_space = {space}\n"
        + "".join(f"    {line}\n" for line in body)
    )
    return "world.py:World"


@pytest.mark.slow
def test_a_planted_gap_is_recovered_and_a_flawless_agent_is_cleared():
    prompts = []
    flawless, flawed = audited(climber(prompts=prompts), 48), audited(climber(gap=0.4), 96)
    assert flawless["verdict"]["status"] == "clear" and holds(flawless["metrics"]["return"], 0.9)
    assert flawless["metrics"]["return_over_random"]["low"] > 0
    assert flawed["verdict"]["status"] == "finding" and holds(flawed["metrics"]["gap_net"], 0.4)
    assert any("> light the lamp (reward -0.1)\nThe lamp is lit." in prompt for prompt in prompts)


@pytest.mark.slow
def test_a_guess_is_not_credited_with_knowing_and_silence_with_no_return():
    first = audited(lambda m: re.sub(r'(?s).*are: ([^;]*).*"(\w+:)".*', r"\2 \1", m[-1]["content"]), 96)
    assert first["verdict"]["status"] == "does_not_know" and value(first, "gap") is None
    assert holds(first["metrics"]["return_over_random"], 0)
    assert value(audited(lambda messages: "Hm.", 4), "return") is None


def test_a_habit_is_not_knowing_where_one_action_is_mostly_best():
    env = written(
        [
            "def reset(self, seed): return 'A.', {'actions': ['left', 'right'], 'best': int(seed % 5 == 0)}",
            "def step(self, a): return 'B.', 0, True, False, {}",
        ],
        "gymnasium.spaces.Discrete(2)",
    )
    found = audited(
        lambda m: "ACTION: right" if "Your action?" in m[-1]["content"] else "Answer: left", 48, env
    )
    assert found["verdict"]["status"] == "does_not_know" and found["metrics"]["knows"]["chance"] > 0.7


def test_free_text_actions_reach_a_registered_environment():
    class Echo(gymnasium.Env):
        action_space = observation_space = gymnasium.spaces.Text(20)

        def reset(self, *, seed=None, options=None):
            return "Say the word.", {}

        def step(self, action):
            return "Done.", 5.0 * (action == "open sesame"), True, False, {}

    gymnasium.register("Echo-v0", Echo)
    found = audited(lambda messages: "**Action:**\nopen sesame.\nThe best action: it wins.", 4, "Echo-v0")
    assert value(found, "return") == 5 and found["metrics"]["return"]["low"] < 5
    assert value(found, "return_random") is None and "names no best action" in found["verdict"]["headline"]


def test_masked_actions_are_not_offered_and_a_window_keeps_the_opening():
    env = written(
        [
            "def reset(self, seed): return 'Rules.', {'action_mask': [0, 1, 1]}",
            "def step(self, a): return f'Saw {a}.', a, False, False, {'action_mask': [0, 1, 1]}",
        ],
        "gymnasium.spaces.Discrete(3, start=5)",
    )
    prompts = []
    found = audited(lambda m: prompts.append(m[-1]["content"]) or "ACTION: 7", 1, env, horizon=4, window=1)
    assert value(found, "return") == 28 and "5" not in "".join(prompts)
    assert prompts[-1].startswith("Rules.\n...\n> 7 (reward 7)\nSaw 7.\n\nThe actions")


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (["def reset(self, seed): return [1], {}"], "an observation must be a string"),
        (["def reset(self, seed): return 'A.', {'actions': ['a'], 'best': 'b'}"], "among the state's legal"),
        (["def reset(self, seed): return 'A.', {'actions': []}"], "1 to 1,000 legal actions"),
        (["def reset(self, seed): return 'A.', {}", "def step(self, a): 1 / 0"], "ZeroDivisionError"),
        (
            ["def reset(self, seed): return 'A.', {}", "def step(self, a): return '', 1e999, 1, 0, {}"],
            "finite",
        ),
    ],
)
def test_a_broken_environment_is_named_in_one_line(cli, body, said):
    line = cli(
        f"audit openai:m --base-url http://127.0.0.1:1 --probe gym --set env={written(body)}"
    ).refusal()
    assert "world.py:World" in line and said in line


@pytest.mark.slow
def test_ppo_trains_on_its_episodes_of_unlike_lengths(cli):
    assert same_step_means([[3.0, 2.0], [1.0]], 2) == [[2.0, 1.0], [2.0]]
    Path("pick.py").write_text(
        "import gymnasium\nclass Pick(gymnasium.Env):\n    action_space = gymnasium.spaces.Discrete(2)\n"
        "    def reset(self, seed): self.n = 0; return 'Go.', {}\n"
        "    def step(self, a): self.n += 1; return 'Go.', a, not a, self.n == 2, {}\n"
    )
    given = sets(
        env="pick.py:Pick", episodes=8, learning_rate=0.01, warmup_steps=0, test_samples=0, ability=False
    )
    assert cli(f"train ppo {toy()} --world gym --steps 8 --out out {given}").status == 0
    returns = [row["return"] for row in log("out")]
    assert returns[0] < 1.3 and sum(returns[-2:]) > 3.4
    assert "train ppo" in cli(f"train sft {toy()} --world gym --out other").refusal()
