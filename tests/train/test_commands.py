"""`knowdo train sft|ppo|grpo` on a toy model: that each learns, resumes, stops and reports."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

import knowdo
from knowdo.report.train import progress
from knowdo.train.engine.learner import Learner
from knowdo.train.engine.loop import TrainingLength
from knowdo.train.job import TrainOptions
from knowdo.train.resolve import make_job

from tests.conftest import stored, value
from toys import QUIET, TEAMS, TICKETS, log, message, network, sets, timeless, toy, weights, write_rows

pytestmark = pytest.mark.usefixtures("undrawn")

TINY = f"--world bandit {sets(arms=3, horizon=3, episodes=2)}"
GAME = f"--world tictactoe {sets(episodes=3, batch_size=6)}"


@pytest.fixture
def train(cli):
    """Trains the toy model, and returns the log."""
    toy()

    def run(line, out="out", quiet=QUIET):
        algorithm, _, rest = line.partition(" ")
        done = cli(f"train {algorithm} hf:toy {quiet} {rest} --out {out}")
        assert done.status == 0, done.err
        return log(out)

    return run


def mean(rows, name):
    return np.mean([row[name] for row in rows])


def tickets(shape):
    return write_rows(
        "tickets.jsonl", [shape(f"{n} {kind}", team) for n in range(20) for kind, team in TICKETS.items()]
    )


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.mark.slow
def test_sft_learns_its_labels_and_not_shuffled_ones(train):
    rows = tickets(lambda text, team: {"prompt": text, "completion": f"A {team}"})
    given = sets(learning_rate=0.01, batch_size=12, test_samples=12, embeddings=True)
    line = f"sft --data {rows} --steps 40 {given}"
    train(line)
    train(f"{line} --set shuffle=true", "control")
    true, control = (summary(name)["checks"]["held_out_loss"] for name in ("out", "control"))
    assert true["after"]["high"] < 0.1 and true["change"]["n"] == 12
    assert control["after"]["value"] > 0.3  # guessing one of three costs ln 3 over three tokens
    assert "shuffled" in summary("control")["notes"][-1]


@pytest.mark.slow
def test_grpo_learns_a_log_s_moves_and_not_from_shuffled_advantages(train):
    rows = tickets(lambda text, team: {"prompt": text + text.split()[1].join("  ") * 8, "action": team})
    given = sets(
        lora_rank=0, warmup_steps=10, learning_rate=0.002, states=6, test_samples=12, kl_coef=0, temperature=2
    )
    line = f"grpo --data {rows} --steps 30 {given}"
    train(line)
    train(f"{line} --set shuffle=true", "control")
    true, control = (summary(name)["checks"]["held_out_agreement"] for name in ("out", "control"))
    assert true["after"]["value"] == 1 and control["after"]["value"] < 0.7


@pytest.mark.slow
def test_ppo_learns_the_best_option_and_not_from_shuffled_advantages(train):
    Path("teams.toml").write_text(TEAMS)
    given = sets(horizon=2, episodes=16, learning_rate=0.006, warmup_steps=0)
    line = f"ppo --scenario teams.toml --steps 10 {given}"
    true, control = train(line), train(f"{line} --set shuffle=true", "control")
    assert mean(true[-3:], "reward") > 0.75 > 0.6 > mean(control[-3:], "reward")
    assert true[0]["kl"] == pytest.approx(0, abs=1e-6) and true[-1]["kl"] > 0.1
    assert true[-1]["entropy"] < true[0]["entropy"]
    audit = knowdo.audit("hf:out", scenario="teams.toml", samples=2, settings={"horizon": 2})
    assert value(audit.summary["probes"]["bandit"], "regret") == 0


@pytest.mark.slow
def test_a_game_trains_its_value_head_and_lora_changes_only_linear_layers(train):
    rows = train(
        f"ppo {GAME} --steps 6 {sets(lora_rank=2, learning_rate=0.01, warmup_steps=0, epochs=2, episodes=6)}"
    )
    assert rows[-1]["kl"] > 0 and all(row["value_loss"] > 0 for row in rows)
    assert torch.load("out/checkpoint.pt")["learner"]["weights"]["critic"].abs().sum() > 0
    assert summary()["trained_weights"] == 2 * 2 * (64 + 48 + 48 + 64 + 3 * 96)
    before = network("toy").state_dict()
    for name, after in network("out").state_dict().items():
        changed = (after != before[name]).float().mean()
        assert changed > 0.99 if "_proj." in name else changed == 0, name  # a tiny update can round away


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora"), [("llama", 0), ("llama", 2), ("gpt2", 0)])
def test_only_the_last_layers_are_trained_if_asked(cli, kind, lora):
    line = f"train sft {toy(kind=kind)} {QUIET} {TINY} --steps 2 --set lora_rank={lora}"
    assert cli(f"{line} --set layers=1 --out out").status == 0
    before, after = (dict(network(name).named_parameters()) for name in ("toy", "out"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name for name in before if ".1." in name and before[name].ndim == 2} <= changed
    assert all(".1." in name or name.split(".")[1] in ("norm", "ln_f") for name in changed)
    assert "the model has 2" in cli(f"{line} --set layers=3 --out deep").refusal()


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        f"sft {TINY} --set own=0.5",
        f"ppo {GAME} {sets(lora_rank=2, optimizer='adafactor', dtype='bfloat16')}",
        f"ppo {TINY} --with epsilon-greedy {sets(cot=True, max_tokens=3, batch_size=4)}",
        f"grpo {GAME} {sets(states=2, group_size=4, replay=2)}",
    ],
)
def test_an_interrupted_run_resumes_exactly(cli, train, monkeypatch, line):
    line += " --steps 4 --set learning_rate=0.01"
    whole = train(line, "whole")
    algorithm, _, rest = line.partition(" ")
    command, update, stops = (
        f"train {algorithm} hf:toy {QUIET} {rest} --out out",
        Learner.update,
        [0.75, 0.25],
    )

    def interrupted(self, *arguments):
        found = update(self, *arguments)
        if stops and self.progress == stops[-1]:
            os.kill(os.getpid(), signal.SIGTERM)
            if stops.pop() == 0.75:  # a second request does not wait for the step to be saved
                os.kill(os.getpid(), signal.SIGINT)
        return found

    monkeypatch.setattr(Learner, "update", interrupted)
    first = cli(command)
    assert first.status == 4 and "after step 2" in message(first)
    assert not Path("out/config.json").exists()
    assert cli(command).status == 4 and len(log("out")) == 3
    assert timeless(train(line)) == timeless(whole)
    assert torch.equal(weights("out"), weights("whole")) and not torch.equal(weights("out"), weights("toy"))


@pytest.mark.slow
def test_a_finished_run_is_left_alone_or_taken_further_and_never_changed(cli, train):
    first = train(f"sft {TINY} --steps 2")
    assert train(f"sft {TINY} --steps 2 --set pack_tokens=99") == first
    assert train(f"sft {TINY} --steps 3")[:2] == first
    again = f"train sft hf:toy {QUIET} {TINY} --out out --steps 4"
    assert "rate was 0.001 and is now 0.1" in message(cli(f"{again} --set learning_rate=0.1"))
    assert "bandit.arms was 3" in message(cli(f"{again} --set arms=4"))
    toy(seed=1)
    assert "weights was" in message(cli(again))
    assert "weights was" in message(cli(again.replace("--steps 4", "--steps 3")))
    Path("out/checkpoint.pt").write_bytes(b"junk")
    toy()
    assert "Cannot read out/checkpoint.pt" in message(cli(again))
    Path("out/checkpoint.pt").unlink()
    assert "no checkpoint to go on from" in message(cli(again))
    assert len(train(f"sft {TINY} --steps 3")) == 3


@pytest.mark.slow
def test_sft_trains_an_adapter_unless_the_weights_are_asked_for_or_its_folder_has_them(train):
    def stored_settings(line, out):
        train(f"sft {TINY} {line}", out)
        return [summary(out)["training"]["settings"][name] for name in ("lora_rank", "learning_rate")]

    assert stored_settings("--steps 1", "adapter") == [4, 1e-3]
    assert stored_settings("--steps 1 --set embeddings=true", "all") == [0, 3e-4]
    assert (
        stored_settings("--steps 1 --set lora_rank=0", "out")
        == stored_settings("--steps 2", "out")
        == [0, 3e-4]
    )


@pytest.mark.slow
def test_the_first_step_says_how_long_the_run_will_take(cli):
    line = f"train sft {toy()} {QUIET} {TINY}"
    assert (
        "the run has 3 steps and ends in about"
        in cli(f"{line} --steps 3 --out out").err.split("training:")[0]
    )


@pytest.mark.parametrize(("first", "minutes"), [(25, ["41", "15"]), (10, ["16"])])
def test_a_slow_first_step_is_followed_by_a_better_forecast(capsys, first, minutes):
    with progress(True, make_job(TrainOptions("sft", toy(), "bandit")), TrainingLength(100)) as show:
        for step in range(1, 30):
            show({"step": step, "seconds": first + 10 * (step - 1)}, step / 100)
    assert re.findall(r"ends in about (\d+) minutes", capsys.readouterr().err) == minutes


@pytest.mark.slow
def test_a_lost_model_is_written_again_from_the_checkpoint(cli, train):
    first, trained = train(f"sft {TINY} --steps 1"), weights("out").clone()
    assert Path("out/model.safetensors").stat().st_mode == Path("out/config.json").stat().st_mode
    Path("out/model.safetensors").unlink()
    assert cli(f"train sft hf:./toy/ {QUIET} {TINY} --steps 1 --out out").status == 0
    assert log("out") == first and torch.equal(weights("out"), trained)
    assert "out/audit" in cli("report out").refusal()


@pytest.mark.slow
def test_a_run_whose_replies_cannot_be_read_says_so_and_still_reports(train):
    unread = sets(mode="generate", max_tokens=1, states=1, group_size=2, test_samples=1)
    train(f"grpo --world tictactoe {unread} --steps 1")
    notes = " ".join(summary()["notes"])
    assert "nothing was learned" in notes and "not compared" in notes and summary()["comparison"] is None


@pytest.mark.slow
def test_a_stored_run_of_format_1_resumes(cli):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "training-1", ".", dirs_exist_ok=True)
    before = log("out")
    line = f"train ppo hf:toy {QUIET.replace('--set replay=0', '')} {TINY} --set lora_rank=1 --out out"
    assert "replay was 0 and is now 4" in message(cli(f"{line} --steps 3 --set replay=4"))
    assert cli(f"{line} --steps 2").status == 0 and summary()["training"]["settings"]["lora_rank"] == 1
    done = cli(f"{line} --steps 3")
    assert done.status == 0, done.err
    assert log("out")[:2] == before and len(log("out")) == 3
    assert torch.load("out/checkpoint.pt")["algorithm"]["rewards"][0] == 18


@pytest.mark.slow
def test_minutes_bound_a_run_and_tensorboard_gets_its_log(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows = train(f"ppo {TINY} --minutes 0.005 --set tensorboard=true")
    assert rows[-1]["seconds"] >= 0.3 and all(row["seconds"] < 0.3 for row in rows[:-1])
    events = EventAccumulator("out/tensorboard").Reload()
    assert {"reward", "kl", "clip_fraction", "entropy", "invalid_rate"} <= set(events.Tags()["scalars"])
    assert [e.value for e in events.Scalars("reward")] == pytest.approx([row["reward"] for row in rows])


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (None, "not a finite number"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out of memory"),
    ],
)
def test_a_failed_step_leaves_the_last_good_checkpoint(cli, monkeypatch, fault, said):
    update = Learner.update

    def failing(self, batch, terms, *rest):
        if self.updates < 2:
            return update(self, batch, terms, *rest)
        if fault:
            raise fault
        return update(self, batch, lambda *item: {"loss": terms(*item)["loss"] / 0}, *rest)

    monkeypatch.setattr(Learner, "update", failing)
    done = cli(f"train sft {toy()} {QUIET} {TINY} --steps 5 --set checkpoint_minutes=0 --out out")
    assert done.status == 4 and said in message(done) and "checkpoint of step 2 is kept" in message(done)
    kept = torch.load("out/checkpoint.pt")
    assert len(kept["log"]) == 2 and all(w.isfinite().all() for w in kept["learner"]["weights"].values())


def test_a_checkpoint_that_cannot_be_written_spoils_no_earlier_one(cli, train, monkeypatch):
    train(f"sft {TINY} --steps 1")
    good = Path("out/checkpoint.pt").read_bytes()

    def full(state, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", full)
    assert "No space left" in message(cli(f"train sft hf:toy {QUIET} {TINY} --steps 2 --out out"))
    assert Path("out/checkpoint.pt").read_bytes() == good


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(cli, monkeypatch):
    toy()
    config = json.loads(Path("toy/config.json").read_text())
    huge = {**config, "hidden_size": 65536, "intermediate_size": 2_000_000}
    Path("toy/config.json").write_text(json.dumps(huge))
    monkeypatch.setattr("knowdo.train.engine.learner._total_memory", lambda device: 16e9)
    said = cli(f"train ppo hf:toy {TINY} --set lora_rank=0 --out out").refusal()
    assert "at least 15,72" in said and "has 16.0 GB" in said and "lora" in said


@pytest.mark.slow
def test_a_run_ends_with_audits_before_and_after(cli):
    line = f"train sft {toy()} {TINY} --steps 2 --set test_samples=2 --probe ucb --seed 5 --out out"
    done = cli(f"{line} --json")
    found = json.loads(done.out)
    assert found == summary() and "Model: hf:out" in done.err
    assert list(found["comparison"]["probes"]) == ["bandit", "ucb"]
    assert set(found["checks"]) == {"everyday_answers", "prose_loss"}
    again = knowdo.audit("hf:out", probes=["bandit", "ucb"], samples=2, settings={"arms": 3, "horizon": 3})
    assert found["after"] == again.summary and found["before"]["model"] == "hf:toy"
    assert {reply["sent"]["temperature"] for reply in stored("out/audit/after")} == {0}
    assert "would lose" in message(cli(f"{line} --set ability=false"))
    for text in (cli(line).out, Path("out/report.html").read_text()):
        assert "Knowing against doing, before" in text and "Knowing against doing, after" in text


@pytest.mark.slow
def test_the_checks_measure_the_same_loss_in_either_precision(train):
    for dtype in ("float32", "bfloat16"):
        train(f"sft {TINY} --steps 1 {sets(dtype=dtype, ability=True)}", dtype)
    exact, mixed = (summary(name)["checks"]["prose_loss"]["before"] for name in ("float32", "bfloat16"))
    assert exact == mixed and exact["value"] > 1


def test_training_plays_no_case_of_the_audit_with_its_seed(cli):
    cli(f"train sft {toy()} --world contextual --set horizon=1 --set rank=6 --steps 4 --export set.jsonl")
    run = knowdo.audit("hf:toy", probes="contextual", samples=12, settings={"horizon": 1, "rank": 6})
    audited = {request["messages"][-1]["content"] for request in stored(run.path, "request")}
    trained = {
        json.loads(line)["messages"][0]["content"] for line in Path("set.jsonl").read_text().splitlines()
    }
    assert len(trained) == 12 and not trained & audited


WORKER = """
import json, os, sys, torch
from knowdo.cli.main import main
from knowdo.train.engine.distributed import DistributedContext

DistributedContext.leave = lambda dist: None
for line in sys.argv[1:]:
    sys.argv = ["knowdo", *line.split()]
    try:
        main()
    except SystemExit as end:
        assert not end.code, line
with open(f"process-{torch.distributed.get_rank()}", "w") as file:
    json.dump([os.getpid(), torch.distributed.get_world_size()], file)
"""


@pytest.mark.slow
def test_two_processes_give_the_gradient_of_one(train):
    lines = {
        "sft": f"sft {TINY} {sets(episodes=3, own=0.5, replay=3)}",
        "ppo": f"ppo {GAME} {sets(batch_size=99, cot=True, max_tokens=4)}",
        "grpo": f"grpo {GAME} {sets(batch_size=99, states=3, group_size=5, lora_rank=2)}",
        "fsdp": f"ppo {GAME} {sets(batch_size=99, shard=True, pack_tokens=130)}",
    }
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    Path("worker.py").write_text(WORKER)
    commands = [
        f"train {line.replace(' ', f' hf:toy {QUIET} ', 1)} --steps {steps} --out two-{name}"
        for name, line in lines.items()
        for steps in (1, 2)  # the second resumes
    ]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} worker.py"
    )
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *launch.split(), *commands],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    (one, size), (other, _) = (json.loads(Path(f"process-{rank}").read_text()) for rank in (0, 1))
    assert one != other and size == 2

    for name, line in lines.items():
        whole = line.replace("shard=True", "shard=False")
        train(f"{whole} --steps 1", name)
        alone = train(f"{whole} --steps 2", name)
        assert summary(f"two-{name}")["processes"] == 2
        for ours, theirs in zip(timeless(log(f"two-{name}")), timeless(alone), strict=True):
            for figure in theirs.keys() - {"tokens"}:  # each process reads the shared prompt for itself
                assert (ours[figure] or 0) == pytest.approx(theirs[figure] or 0, rel=1e-3, abs=1e-5), name
        # Adam's first moment is a fixed blend of the two steps' gradients.
        states = (
            torch.load(f"{folder}/checkpoint.pt")["learner"]["moments"] for folder in (name, f"two-{name}")
        )
        single, double = (torch.cat([m["exp_avg"].flatten() for m in state.values()]) for state in states)
        assert (single - double).norm() < 1e-3 * single.norm() and single.norm() > 0


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("sft openai:m --world bandit", "--export"),
        ("sft hf:toy", "Say what to train on"),
        ("ppo hf:toy --data toy", "knowdo train grpo"),
        ("ppo hf:toy --world premise", "world for ppo"),
        ("sft hf:toy --world bandit --data toy", "--probe bandit"),
        ("sft hf:./none --world bandit", "no folder"),
        ("sft hf:toy --world bandit --steps 1 --minutes 1", "not both"),
        ("sft hf:toy --world bandit --minutes nan", "above 0"),
        ("sft hf:toy --world bandit --export x", "trains nothing"),
        ("sft hf:toy --world bandit --set learning_rat=1", "mean 'learning_rate'"),
        ("sft hf:toy --world bandit --set lr=1", "is called learning_rate"),
        ("sft hf:toy --world bandit --set rate=1e-4", "Write --set learning_rate=1e-4."),
        ("ppo hf:toy --world bandit --set kl=0", "is called kl_coef"),
        ("sft hf:toy --world bandit --set replay=0 --set replay_coef=2", "no effect"),
        ("sft hf:toy --world rules", "knowdo train rules"),
        ("sft hf:toy --world bandit --set test_samples=0 --probe ucb", "makes none"),
        ("sft hf:toy --world bandit --set learning_rate=-1", "greater than 0"),
        ("sft hf:toy --world bandit --set samples=3", "test_samples"),
        ("sft hf:toy --world bandit --set batch_size=3", "no effect"),
        ("sft hf:toy --world bandit --set teacher=minimax", "cannot teach bandit"),
        ("sft hf:toy --world bandit --preset best", "preset"),
        ("ppo hf:toy --world bandit --with self-consistency", "several replies"),
        ("ppo hf:toy --world bandit --with follow-through:model=hf:toy", "one model"),
        ("ppo hf:toy --world tictactoe --with try-all", "nothing to act on"),
        ("ppo hf:toy --world bandit --set reward=conclusion", "cot=true"),
        ("ppo hf:toy --world bandit --set group_size=3", "multiple"),
        ("ppo hf:toy --world bandit --set episodes=1", "at least 2"),
        ("grpo hf:toy --world bandit --set temperature=0", "above 0"),
    ],
)
def test_a_bad_command_gets_one_line(cli, line, said):
    toy()
    assert said in message(cli(f"train {line} --out out"))
    assert not Path("out/training.json").exists()


def test_no_folder_of_another_s_is_written_in(cli):
    toy()
    assert "starts from" in cli(f"train sft hf:toy {TINY} --out toy").refusal()
    assert "no training run's" in cli(f"train sft hf:toy {TINY} --out .").refusal()
    Path("out").mkdir()
    with FileLock("out/.training.lock"):
        assert "Another training run" in cli(f"train sft hf:toy {TINY} --out out").refusal()


def test_no_other_command_writes_over_a_training_run_s_report(cli, train):
    train(f"sft {TINY} --steps 1")
    assert "knowdo train" in cli("audit baseline:ucb --probe bandit --out out").refusal()
