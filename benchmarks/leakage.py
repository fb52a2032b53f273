"""Measure how well the wording of the generated tool tasks predicts whether they need a tool."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB

from knowdo.core.items import Task
from knowdo.core.results import Estimate
from knowdo.envs.tasks.generator import task
from knowdo.stats.intervals import pooled_ratio

CLASSIFIERS = {
    "logistic regression": lambda: LogisticRegression(solver="liblinear", random_state=0),
    "naive Bayes": MultinomialNB,
}


@dataclass(frozen=True)
class Score:
    setting: tuple[str, ...]
    accuracy: Estimate
    balanced: Estimate
    majority: float


def sample(seed: int) -> tuple[list[Task], list[Task]]:
    return [task(seed, i, "train") for i in range(2400)], [task(seed, i, "test") for i in range(1200)]


def needs_tool(item: Task) -> bool:
    return bool(item.required or item.preferred)


def text(item: Task, with_tools: bool) -> str:
    return f"{item.question} {json.dumps(item.tools)}" if with_tools else item.question


def scores(train: Sequence[Task], test: Sequence[Task]) -> Iterator[Score]:
    for either_route, with_tools, longest in product((False, True), (False, True), (1, 2)):
        seen, unseen = ([t for t in tasks if either_route or not t.preferred] for tasks in (train, test))
        words = CountVectorizer(ngram_range=(1, longest), token_pattern=r"\w+")
        known = words.fit_transform(text(t, with_tools) for t in seen)
        new = words.transform(text(t, with_tools) for t in unseen)
        sizes = Counter(map(needs_tool, unseen))
        for name, classifier in CLASSIFIERS.items():
            guesses = classifier().fit(known, [needs_tool(t) for t in seen]).predict(new)
            marks = [(t, float(guess == needs_tool(t))) for t, guess in zip(unseen, guesses, strict=True)]
            weights = {label: len(unseen) / size for label, size in sizes.items()}
            yield Score(
                (
                    "need a tool" if either_route else "left out",
                    "question and tools" if with_tools else "question",
                    "1-2" if longest == 2 else "1",
                    name,
                ),
                pooled_ratio((t.family, right, 1.0) for t, right in marks),
                pooled_ratio(
                    (t.family, ok * weights[needs_tool(t)], weights[needs_tool(t)]) for t, ok in marks
                ),
                max(sizes.values()) / len(unseen),
            )


def shown(estimate: Estimate) -> str:
    return f"{estimate.value:.3f} [{estimate.low:.3f}, {estimate.high:.3f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    train, test = sample(parser.parse_args().seed)
    for name, tasks in (("Train", train), ("Test", test)):
        families, either_route = len({t.family for t in tasks}), sum(bool(t.preferred) for t in tasks)
        print(f"{name}: {len(tasks)} tasks of {families} families, {either_route} of them either-route.")
    print("\n| Either-route tasks | Text | N-grams | Classifier | Accuracy | Balanced | Majority |")
    print("|---|---|---|---|---|---|---|")
    for score in scores(train, test):
        cells = (*score.setting, shown(score.accuracy), shown(score.balanced), f"{score.majority:.3f}")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
