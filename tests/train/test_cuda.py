"""On a CUDA device, running and training a model give what they give on the CPU."""

import asyncio

import pytest
import torch

from knowdo.models.local.loading import load_chat
from knowdo.models.local.model import load_model
from knowdo.models.local.packed import PackedBackend
from knowdo.models.settings import LocalSettings

from toys import log, sets, toy, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SHORT = sets(test_samples=0, ability="false", arms=3, horizon=6)


def scores(name, **settings):
    """Scores after prompts that share a start, more of them than fit in the cache."""
    model = load_model(name, load_chat(name), LocalSettings(cache_tokens=400, **settings))
    prompts = [(*range(6, 36), *[6 + at % 40] * (1 + at % 23), 7 + at // 40) for at in range(90)]

    async def ask():
        found = await asyncio.gather(*(model.score(one, [(8,), (9, 10), (9, 11, 12)]) for one in prompts))
        await model.close()
        return [score for row in found for score in row]

    return asyncio.run(ask()), isinstance(model.batcher.backend, PackedBackend)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mixtral", "mamba"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.25), ("float16", 0.05)])
def test_scores_are_those_of_the_cpu(kind, dtype, tolerance):
    toy(kind=kind)
    expected, is_packed = scores("toy", device="cpu", dtype="float32")
    found, is_packed_here = scores("toy", device="cuda", dtype=dtype)
    assert is_packed_here == is_packed
    close = [abs(one - other) < tolerance for one, other in zip(found, expected, strict=True)]
    assert sum(close) >= len(close) * (0.9 if kind == "mixtral" else 1)  # rounding may pick another expert


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mamba"])
@pytest.mark.parametrize("algorithm", ["sft", "ppo", "grpo"])
def test_training_has_the_losses_and_gradients_of_the_cpu(cli, kind, algorithm):
    command = f"train {algorithm} {toy(kind=kind)} --world bandit --steps 2 {SHORT} --set replay_prompts=4"
    for device in ("cpu", "cuda"):
        assert cli(f"{command} {sets(dtype='float32', device=device)} --out {device}").status == 0
    for key in ("loss", "replay_loss", "gradient_norm"):
        assert [row[key] for row in log("cuda")] == pytest.approx([row[key] for row in log("cpu")], abs=5e-3)


def test_a_run_goes_on_from_its_checkpoint_on_another_device(cli):
    steady = sets(min_lr_ratio=1, dtype="float32", replay=0)
    command = f"train sft {toy()} --world bandit {SHORT} {steady}"
    assert cli(f"{command} --steps 4 --out whole").status == 0
    assert cli(f"{command} --steps 2 --out parts").status == 0
    assert cli(f"{command} --steps 4 --set device=cpu --out parts").status == 0
    assert torch.allclose(weights("parts"), weights("whole"), atol=1e-4)
    assert not torch.allclose(weights("parts"), weights("toy"), atol=1e-4)
