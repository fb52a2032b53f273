"""Influence on planted documents, beside BM25.

    python benchmarks/influence.py plant FOLDER      # writes corpus.jsonl and queries.jsonl
    python benchmarks/influence.py score FOLDER RUN  # after knowdo train sft and knowdo influence

Each invented country has three facts, a document each, and a query asks for one in other words. Each invented
procedure is worked in many documents, and its queries use numbers that none of them does.
"""

import json
import sqlite3
import sys
from contextlib import closing
from itertools import product
from pathlib import Path

from knowdo.core.results import Figure
from knowdo.core.seeds import shuffled, stream
from knowdo.stats.intervals import proportion

COUNTRIES, WORKED, FACT_QUERIES, PROCEDURE_QUERIES = 100, 50, 40, 10
FACTS = (
    ("Name the capital of {}.", "The capital of {} is {}.", "Which city is the seat of government of {}?"),
    ("Name the currency of {}.", "The currency of {} is the {}.", "What money do people use in {}?"),
    ("Name the main river of {}.", "The main river of {} is the {}.", "Which great stream flows through {}?"),
)
PROCEDURES = {
    "blick": lambda a, b: f"{a} + {b} + 1 = {a + b + 1}",
    "frump": lambda a, b: f"{b} * 2 - {a} = {b * 2 - a}",
}


def plant(folder: Path) -> None:
    rng, documents, facts, worked = stream("planted"), [], [], []
    sounds = [first + vowel for first in "bdgklmnprstvz" for vowel in "aeiou"]
    names = iter(shuffled(rng, tuple("".join(one).title() for one in product(sounds, sounds, "nrlx"))))
    for country in [next(names) for _ in range(COUNTRIES)]:
        for at, (prompt, reply, question) in enumerate(FACTS):
            name, value = f"{country} {at}", next(names)
            documents.append((name, prompt.format(country), reply.format(country, value)))
            facts.append(
                {"question": question.format(country), "answer": value, "group": "facts", "id": name}
            )
    for name, rule in PROCEDURES.items():
        for at, pair in enumerate(rng.permutation(81)[: WORKED + PROCEDURE_QUERIES]):
            a, b = int(pair) // 9 + 1, int(pair) % 9 + 5
            if at < WORKED:
                documents.append((f"{name} {at}", f"Find the {name} of {a} and {b}.", rule(a, b)))
            else:
                worked.append(
                    {"question": f"What is the {name} of {a} and {b}?", "answer": rule(a, b), "group": name}
                )
    rows = {
        "corpus": [dict(zip(("id", "prompt", "completion"), one, strict=True)) for one in documents],
        "queries": [*(facts[at] for at in rng.permutation(len(facts))[:FACT_QUERIES]), *worked],
    }
    folder.mkdir(exist_ok=True)
    for name, own in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in own))


def score(folder: Path, run: Path) -> None:
    """A tie counts against the planted document."""
    queries = [json.loads(line) for line in (folder / "queries.jsonl").read_text().splitlines()]
    with closing(sqlite3.connect(run / "influence.db")) as db:
        for column in ("influence", "bm25"):
            ranks, own = [], []
            for at, query in enumerate(queries):
                asked = f"SELECT name, {column} FROM scores JOIN documents USING (document) WHERE query = ?"
                scores = dict(db.execute(asked, (at,)))
                if "id" in query:
                    ranks.append(sum(one >= scores[query["id"]] for one in scores.values()))
                else:
                    top = sorted(scores, key=scores.get)[-10:]
                    own.append(all(name.startswith(query["group"]) for name in top))
            hits = ([rank <= len(scores) / 100 for rank in ranks], [rank == 1 for rank in ranks], own)
            shares = [Figure(proportion(sum(marks), len(marks))) for marks in hits]
            print(
                "{}: fact in the top 1% {}; first {}; top ten all the procedure's {}".format(column, *shares)
            )


if __name__ == "__main__":
    command = {("plant", 3): plant, ("score", 4): score}.get(("".join(sys.argv[1:2]), len(sys.argv)))
    command(*map(Path, sys.argv[2:])) if command else sys.exit(__doc__)
