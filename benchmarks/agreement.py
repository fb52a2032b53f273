"""Run one audit of SmolLM2-135M through transformers, a GGUF file, a llama.cpp server and Ollama.

The two servers are those of `make servers`. It exits with 1 if any two intervals of a metric do not overlap.
"""

import argparse
import itertools
from pathlib import Path

import knowdo

WRITTEN = {"mode": "generate"}
NO_PENALTY = {"options": {"repeat_penalty": 1}}  # Ollama alone penalises repeats by default
ROUTES = {
    "hf": ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", None, {**WRITTEN, "dtype": "float32"}),
    "gguf": ("gguf:models/SmolLM2-135M-Instruct-Q8_0.gguf", None, {**WRITTEN, "threads": 1}),
    "llama.cpp": ("openai:smollm2", "http://127.0.0.1:8080/v1", {"concurrency": 1}),
    "ollama": ("ollama:smollm2", "http://127.0.0.1:11435", {"context": 4096, "extra": NO_PENALTY}),
}


def shown(metric: dict) -> str:
    if metric["value"] is None:
        return "null"
    return f"{metric['value']:.2f} ({metric['low']:.2f} to {metric['high']:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probe", default="reasoning")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--out", type=Path, default=Path("runs/agreement"), help="runs there are resumed")
    options = parser.parse_args()
    found = {}
    for route, (model, url, own) in ROUTES.items():
        run = knowdo.audit(
            model,
            base_url=url,
            probes=options.probe,
            samples=options.samples,
            settings={"temperature": 0, "max_tokens": 64, **own},
            out=options.out / route,
        )
        found[route] = run.summary["probes"][options.probe]
    print("| |", " | ".join(found), "|")
    print("| Verdict |", " | ".join(one["verdict"]["status"] for one in found.values()), "|")
    print("| Replies `ok` |", " | ".join(str(one["outcomes"]["ok"]) for one in found.values()), "|")
    apart = []
    for name in found["hf"]["metrics"]:
        metrics = [one["metrics"][name] for one in found.values()]
        if measured := [metric for metric in metrics if metric["value"] is not None]:
            print(f"| `{name}` |", " | ".join(map(shown, metrics)), "|")
        apart += [name] * any(a["high"] < b["low"] for a, b in itertools.permutations(measured, 2))
    raise SystemExit(f"These do not agree: {', '.join(apart)}" if apart else 0)


if __name__ == "__main__":
    main()
