"""A setting that could do nothing is refused."""

import pytest

from knowdo.train.job import TrainOptions
from knowdo.train.resolve import make_job

from toys import message, toy, write_rows


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        ("ppo --world bandit", "shard=true"),
        ("ppo --world bandit", "invalid=-1"),
        ("ppo --world bandit --set cot=true", "invalid=-1"),
        ("ppo --world bandit", "max_tokens=9"),
        ("ppo --world bandit", "fallback=random"),
        ("ppo --world tictactoe", "unread=random"),
        ("ppo --world bandit --set test_samples=0", "repeats=5"),
        ("ppo --world bandit --set test_samples=0", "ucb.arms=3"),
        ("ppo --world bandit --set test_samples=0", "test_seed=5"),
        ("grpo --world tictactoe", "truncated=skip"),
        ("grpo --data log.jsonl", "max_tokens=9"),
        ("sft --world bandit", "temperature=2"),
        ("sft --world bandit --set own=1", "wander=0.2"),
        ("sft --world bandit --set cot=true", "softness=0.2"),
        ("sft --world bandit --set cot=true --set test_samples=0", "max_tokens=9"),
        ("sft --world premise --set lesson=judge --set test_samples=0", "max_tokens=9"),
        ("sft --world bandit --export set.jsonl", "shard=true"),
        ("sft --world bandit --export set.jsonl", "tensorboard=true"),
    ],
)
def test_training_refuses_it(cli, line, setting):
    write_rows("log.jsonl", [{"prompt": f"Case {n}", "action": "ab"[n % 2]} for n in range(4)])
    out = "" if "--export" in line else "--out out"
    done = cli(f"train {line} {toy()} --set {setting} --steps 1 {out}")
    assert done.status == 2 and setting.partition("=")[0] in message(done)


@pytest.mark.parametrize(
    ("algorithm", "world", "settings"),
    [
        ("ppo", "bandit", {"mode": "generate", "invalid": -1, "max_tokens": 9, "fallback": "random"}),
        ("ppo", "bandit", {"cot": True, "max_tokens": 9, "repeats": 5}),
        ("ppo", "tictactoe", {"legal": False, "invalid": -1}),
        ("ppo", "reasoning", {"invalid": -1, "max_tokens": 9, "test_samples": 0}),
        ("sft", "bandit", {"cot": True, "max_tokens": 9}),
        ("sft", "bandit", {"own": 0.5, "temperature": 2}),
    ],
)
def test_training_takes_it_where_it_acts(algorithm, world, settings):
    assert make_job(TrainOptions(algorithm, toy(), world, settings=settings))


@pytest.mark.parametrize(
    ("line", "lacking"),
    [
        ("--probe ucb --set histories=shared", "rationales=true"),
        ("--probe ucb,bandit --set ucb.fallback=random", "rationales=true"),
        ("--probe tools --set tries=2", "necessity=measured"),
        ("--probe tools --set opening=9", "--data"),
        ("--probe premise --set judge_tokens=9", "--judge"),
        ("--probe reasoning --set problems=documents --set steps=3", "problems with sums"),
        ("--probe reasoning --with tree-search:method=mcts,width=3", "method=beam"),
        ("--probe reasoning --with tree-search:exploration=1", "method=mcts"),
        ("--probe reasoning --with best-of-n --with adaptive:score=last", "by=judge"),
        ("--probe reasoning --with best-of-n --with adaptive:by=judge,samples=3", "by=agreement"),
    ],
)
def test_an_audit_refuses_it(cli, line, lacking):
    assert f"has no effect without {lacking}." in cli(f"audit openai:m {line} --dry-run").refusal()


def test_it_is_enough_that_one_probe_has_a_use_for_it(cli):
    assert cli("audit openai:m --probe ucb,bandit --set fallback=random --samples 1 --dry-run").status == 0
