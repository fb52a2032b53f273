"""The classical policies on the standard bandits, as Markdown tables."""

import tempfile

import knowdo

EPISODES = 3000
REGRET_EPISODES = 500


def baselines(samples: int, **settings: object) -> dict:
    with tempfile.TemporaryDirectory() as out:
        run = knowdo.audit("baseline:random", probes="bandit", samples=samples, settings=settings, out=out)
    return run.summary["probes"]["bandit"]["baselines"]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def shown(metric: dict, digits: int) -> str:
    return "{value:.{d}f} ({low:.{d}f} to {high:.{d}f})".format(**metric, d=digits)


def main() -> None:
    metrics = ("suffix_failure", "min_fraction", "greedy_fraction")
    hard = baselines(EPISODES, rewards="bernoulli", arms=5, gap=0.2, horizon=100)
    row("Policy", *metrics)
    for name in ("thompson", "ucb", "try-all"):
        row(name, *(shown(hard[name][metric], 3) for metric in metrics))

    print()
    bonuses = ("1/n", "0.5ln", "2ln")
    row("means", "arms", "random", "try-all", *(f"ucb {bonus}" for bonus in bonuses))
    for means in ("uniform", "normal"):
        for arms in (5, 10, 20):
            runs = [baselines(REGRET_EPISODES, means=means, arms=arms, bonus=bonus) for bonus in bonuses]
            policies = [runs[0]["random"], runs[0]["try-all"], *(run["ucb"] for run in runs)]
            row(means, arms, *(shown(policy["regret"], 1) for policy in policies))


if __name__ == "__main__":
    main()
