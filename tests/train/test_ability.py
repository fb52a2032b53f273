"""General ability: replay protects it, and a model that lost it is not called a success."""

import json
import re
from pathlib import Path

import pytest
import torch

from knowdo.models.local.model import TextCompletion
from knowdo.train.ability import PASSAGES, QUESTIONS
from knowdo.train.replay import MEASURED, TEXTS, ReplayedText, record_replay

from toys import QUIET, TICKETS, learner_and_trainer, log, sets, toy, write_rows

pytestmark = pytest.mark.usefixtures("undrawn")


def runs_of_words(texts):
    lines = [re.findall(r"\w+", text.lower()) for text in texts]
    return {tuple(words[at : at + 5]) for words in lines for at in range(len(words) - 4)}


def test_nothing_that_is_replayed_is_in_the_check():
    replayed = [*TEXTS["prompts"], *TEXTS["passages"]]
    assert not [text for text in replayed if MEASURED.search(text)]
    assert not runs_of_words(replayed) & runs_of_words([*QUESTIONS, *PASSAGES])


@pytest.mark.slow
def test_a_reply_is_replayed_only_up_to_an_answer_of_the_check():
    learner, trainer = learner_and_trainer("ppo", toy(), "bandit")
    (seven,) = learner.chat.encode("7")
    boost = torch.zeros(learner.network.config.vocab_size).index_fill(0, torch.tensor(seven), 99)
    learner.network.lm_head.register_forward_hook(lambda layer, inputs, output: output + boost)
    recorded = record_replay(learner, trainer.worker, trainer.settings).texts
    said = [learner.chat.decode(text.completions[0].tokens) for text in recorded]
    assert len(said) > 12 and not any(map(MEASURED.search, said))


@pytest.mark.slow
def test_the_kl_of_replay_is_zero_until_the_model_moves():
    learner, trainer = learner_and_trainer(
        "ppo", toy(), "bandit", replay_loss="kl", learning_rate=0.1, horizon=2
    )
    learner.replay = record_replay(learner, trainer.worker, trainer.settings)
    first, second = (trainer.train_step(step, {})["replay_loss"] for step in range(2))
    assert first == pytest.approx(0, abs=1e-5) and second > 0.01


def test_the_divergence_by_hand():
    old, new = torch.tensor([[0.5, 0.3, 0.1, 0.1]]), torch.tensor([[0.1, 0.3, 0.4, 0.2]])
    text = ReplayedText((TextCompletion((1,), (0,)),), torch.tensor([[0, 1]]), old[:, :2])
    assert float(text.divergence(old.log())) == pytest.approx(0, abs=1e-6)
    wanted = 0.5 * torch.tensor(5.0).log() + 0.2 * torch.tensor(1 / 3).log()
    assert float(text.divergence(new.log())) == pytest.approx(float(wanted))


@pytest.mark.slow
def test_by_default_a_model_keeps_its_prose_and_without_replay_its_gain_is_no_success(cli):
    prose = write_rows("prose.jsonl", [{"prompt": "x", "completion": text} for text in TEXTS["passages"]])
    strong = sets(learning_rate=0.01, embeddings=True, dtype="float32")
    assert cli(f"train sft {toy()} --data {prose} {QUIET} {strong} --steps 15 --out able").status == 0
    rows = [
        {"prompt": f"{n} {kind}", "completion": f"A {team}"}
        for n in range(20)
        for kind, team in TICKETS.items()
    ]
    line = f"train sft hf:able --data {write_rows('rows.jsonl', rows)} {strong} --steps 30"
    kept, lost = cli(f"{line} --out kept"), cli(f"{line} --set replay=0 --out lost")
    outcomes = [json.loads(Path(name, "summary.json").read_text())["outcome"] for name in ("kept", "lost")]
    assert [outcome["status"] for outcome in outcomes] == ["improved", "lost_ability"]
    assert "general ability  Kept" in kept.out and "held-out rows  Better\n" in kept.out
    assert "general ability  Lost" in lost.out and "held-out rows  Better, at a cost" in lost.out
    assert log("kept")[-1]["replay_loss"] > 0 and "replay_loss" not in log("lost")[0]
