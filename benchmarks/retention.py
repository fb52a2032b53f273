"""Compare the ways to keep general ability, in short runs that clone a bandit teacher.

python benchmarks/retention.py FOLDER [--steps N] [ARM ...]
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from knowdo.api.train import train
from knowdo.train.engine.loop import TrainingLength
from knowdo.train.job import TrainOptions
from knowdo.train.resolve import make_job

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = {"noise": 0.1, "teacher": "greedy", "wander": 1, "cut": 5, "episodes": 2, "layers": 18}
SHORT = {"warmup_steps": 4, "min_lr_ratio": 1, "test_samples": 0, "dtype": "float32"}
ARMS: dict[str, dict[str, object]] = {
    "none": {"lora_rank": 0, "replay": 0},
    "kl": {"lora_rank": 0, "replay_loss": "kl", "replay_prompts": 60},
    "cross_entropy": {"lora_rank": 0, "replay_loss": "cross_entropy", "replay_prompts": 60},
    "lora": {"replay": 0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("arms", nargs="*", default=list(ARMS))
    parser.add_argument("--steps", type=int, default=24)
    given = parser.parse_intermixed_args()
    for arm in given.arms:
        job = make_job(TrainOptions("sft", MODEL, "bandit", settings=RECIPE | SHORT | ARMS[arm]))
        started = time.process_time()
        result = train(job, TrainingLength(given.steps), given.folder / arm)
        assert result
        log = json_lines(given.folder / arm / "log.jsonl")
        print(f"{arm}: {time.process_time() - started:.0f} CPU seconds", end=", ")
        print(f"{statistics.fmean(row['tokens'] for row in log):.0f} tokens a step", end=", ")
        print(f"loss {statistics.fmean(row['loss'] for row in log[-8:]):.3f} in the last 8 steps")
        for name, check in result.run.summary["checks"].items():
            for part, figure in check.items():
                print(
                    "  {} {} {value:.3f} ({low:.3f} to {high:.3f})".format(name, part, **figure), flush=True
                )


def json_lines(path: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


if __name__ == "__main__":
    main()
