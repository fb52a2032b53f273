"""Training and precision on tiny, randomly initialised models of other architectures."""

import pytest
import torch

from knowdo.models.local.loading import load_chat
from knowdo.models.local.model import TextCompletion, load_model
from knowdo.models.settings import LocalSettings
from knowdo.train.objective import Experience
from knowdo.train.rollouts import flatten

from toys import RECURRENT_AND_SPARSE, learner_and_trainer, network, toy

OPENING = tuple(range(6, 26))
BRANCHES = [
    TextCompletion((*OPENING, 30, 31), (7, 8, 9)),
    TextCompletion((*OPENING, 32), (10, 11)),
    TextCompletion(OPENING[:9], (12, 13, 14)),
]


def plain_logprobs(model):
    rows = []
    for one in BRANCHES:
        logits = model(torch.tensor([one.prefix + one.tokens]), use_cache=False).logits
        rows += (
            logits[0, len(one.prefix) - 1 : -1].log_softmax(-1)[range(len(one.tokens)), one.tokens].tolist()
        )
    return rows


def logprobs(learner, **more):
    scores = learner.score([[one] for one in BRANCHES], 1.0, **more)
    return flatten(one.logprobs.tolist() for one in scores)


@pytest.mark.slow
@pytest.mark.parametrize("kind", RECURRENT_AND_SPARSE)
def test_lora_learns_with_the_loss_of_a_plain_pass_and_saves_what_it_learned(kind, tmp_path):
    name = toy(kind=kind)
    settings = {"lora_rank": 2, "learning_rate": 0.02, "warmup_steps": 0, "arms": 3, "horizon": 2}
    learner, trainer = learner_and_trainer("ppo", name, "bandit", cot=True, max_tokens=3, **settings)
    start, batch = plain_logprobs(network(name)), [Experience((one,), 0.0) for one in BRANCHES]
    losses = [learner.update(batch, lambda _, scores: {"loss": -scores.logprobs.sum()}) for _ in range(3)]
    assert losses[0]["loss"] == pytest.approx(-sum(start), rel=1e-4)
    assert losses[-1]["loss"] < losses[0]["loss"] - 0.1
    assert all(p.any() for key, p in learner.network.named_parameters() if "lora_B" in key)
    assert logprobs(learner, reference=True) == pytest.approx(start, abs=1e-4)

    (episode,) = trainer.worker.map([0], trainer.rollout)
    (scored,) = learner.score([episode[-1].completions], 1.0)
    sampled = Experience(episode[-1].completions, 0.0).old_logprobs
    assert scored.logprobs.tolist() == pytest.approx(sampled, abs=1e-3)

    trained = logprobs(learner)
    learner.save(tmp_path / "out")
    before, after = network(name), network(str(tmp_path / "out"))
    assert plain_logprobs(after) == pytest.approx(trained, abs=1e-4)
    for key, weights in after.named_parameters():
        if "expert" in key and weights.ndim == 3:
            assert not torch.equal(weights, before.get_parameter(key)), key


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mamba2", "mixtral"])
def test_adapters_keep_to_the_last_layers_and_train_in_bfloat16(kind):
    settings = {"lora_rank": 2, "layers": 1, "dtype": "bfloat16", "arms": 3, "horizon": 2, "episodes": 2}
    learner, trainer = learner_and_trainer("ppo", toy(kind=kind), "bandit", **settings)
    assert trainer.train_step(0, {})["gradient_norm"] > 0
    assert all(".1." in key for key, p in learner.network.named_parameters() if p.requires_grad)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_runs_in_the_precision_that_was_asked_for_with_logits_in_float32(dtype, monkeypatch):
    toy()
    seen = []
    monkeypatch.setattr("knowdo.models.local.loading._max_packed_length", seen.append)
    load_model("toy", load_chat("toy"), LocalSettings(dtype=dtype, device="cpu"))
    assert seen[0].model.layers[0].mlp.up_proj.weight.dtype == getattr(torch, dtype)
    logits = seen[0](torch.tensor([OPENING])).logits
    assert logits.dtype == torch.float32
    assert not torch.equal(logits, logits.to(getattr(torch, dtype)).float())


def test_training_in_float16_is_refused_and_not_replaced(cli):
    assert "float16" in cli(f"train sft {toy()} --world bandit --set dtype=float16 --out out").refusal()
