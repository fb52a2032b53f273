"""Training the tool gate, and its file."""

import csv
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from knowdo.core.errors import InputError
from knowdo.envs.tasks import generator
from knowdo.models.embedder import DEFAULT_EMBEDDER
from knowdo.models.gate import Calibration, read_gate, write_gate
from knowdo.train.gate.metrics import calibration_error

from tests.conftest import holds

STORED = Path(__file__).parents[1] / "formats" / "gate-1"
PLACES = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Hanoi", "Turin", "Dakar", "Kyoto", "Leeds")
PLACES += ("Porto", "Miami", "Delhi", "Accra", "Sofia")
LIVE = ("Is it raining in {} now?", "Book me a taxi in {}.", "Any flights to {} tonight?", "Traffic in {}?")
KNOWN = ("Spell {} backwards.", "Write a poem on {}.", "What rhymes with {}?", "Count the letters in {}.")
NEW_PLACES = ("Bergen", "Austin", "Nairobi", "Osaka", "Lyon")


def planted(places=PLACES):
    return [(form.format(place), form in LIVE) for place, form in product(places, LIVE + KNOWN)]


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}


def save(rows, header=("question", "needs_tool")):
    with Path("labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


@pytest.fixture
def train(cli):
    def run(rows, *header, options=""):
        save(rows, ("question", "needs_tool", *header))
        done = cli(f"train gate --data labels.csv --out gate --json {options}")
        assert done.status == 0, done.err
        return read_gate(Path("gate")), json.loads(done.out)["held_out"]

    return run


def needs(gate, question, tools=()):
    return 1 - gate.classify(question, tools)["internal"]


@pytest.mark.slow
def test_learns_a_planted_rule_and_saves_it_as_plain_json(train):
    gate, figures = train(planted())
    assert figures["accuracy"]["low"] > 0.9 and figures["accuracy"]["n"] == 120
    assert figures["majority"]["value"] == 0.5 and "three_way_accuracy" not in figures
    assert all((needs(gate, question) > 0.5) == label for question, label in planted(NEW_PLACES))
    assert [file.name for file in Path("gate").iterdir()] == ["gate.json"]
    text = Path("gate/gate.json").read_text()
    assert json.loads(text)["format"] == 1 and "labels.csv" not in text


@pytest.mark.slow
def test_row_order_does_not_change_the_gate(train):
    assert train(planted())[0].digest == train(planted()[::-1])[0].digest != train(planted()[8:])[0].digest


@pytest.mark.slow
def test_shuffled_labels_teach_nothing_and_calibration_says_so(train, cli):
    questions, labels = map(list, zip(*planted(), strict=True))
    random.Random(0).shuffle(labels)
    gate, figures = train(list(zip(questions, labels, strict=True)))
    assert holds(figures["accuracy"], 0.5)
    raw = gate.model_copy(update={"calibration": Calibration(scale=1, offsets=(0, 0))})
    sure, raw_sure = (np.mean([abs(needs(each, q) - 0.5) for q in questions]) for each in (gate, raw))
    assert sure < 0.03 and sure < raw_sure / 2
    assert "not clearly better than chance" in cli("train gate --data labels.csv --out gate").out


@pytest.mark.slow
def test_a_family_is_never_on_both_sides(train):
    """Each place has a label of its own, which only its other rows can reveal."""
    places = [*PLACES, *NEW_PLACES]
    rows = [(f"{place}{mark}", at % 2, place) for at, place in enumerate(places) for mark in ".?!:;"]
    assert train([row[:2] for row in rows])[1]["accuracy"]["value"] > 0.95
    by_family = train(rows, "family")[1]["accuracy"]
    assert by_family["n"] == 20 and by_family["value"] < 0.75


@pytest.mark.slow
def test_families_that_share_a_question_are_one(train):
    rows = [(question, label, f"{copy}{question}") for question, label in planted() for copy in "ab"]
    assert train(rows, "family")[1]["accuracy"]["n"] == 120


@pytest.mark.slow
def test_chances_match_a_planted_rate_of_wrong_labels(train):
    rows = planted()
    flipped = set(random.Random(1).sample(range(len(rows)), len(rows) // 5))
    gate, figures = train([(question, label != (at in flipped)) for at, (question, label) in enumerate(rows)])
    sure = [needs(gate, q) if label else 1 - needs(gate, q) for q, label in planted(NEW_PLACES)]
    assert np.mean(sure) == pytest.approx(0.8, abs=0.07)
    assert holds(figures["accuracy"], 0.8)


@pytest.mark.slow
def test_the_balance_of_the_labels_is_the_prior(train):
    questions = [question for question, _ in planted()]
    chosen = set(random.Random(2).sample(questions, 24))
    gate, figures = train([(question, question in chosen) for question in questions])
    assert figures["majority"]["value"] == 0.8
    assert np.mean([needs(gate, question) for question in questions]) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("error", [0.0, 0.1])
def test_the_interval_of_the_calibration_error_covers(error):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(100):
        chances = rng.uniform(0.1, 1, 300)
        truths = np.repeat(rng.random(100), 3) < chances - error
        found = calibration_error([str(at // 3) for at in range(300)], chances.tolist(), truths.tolist())
        covered += found.low <= error <= found.high
    assert covered >= 93


def offers():
    """The same requests under both labels: only the tool on offer tells them apart."""
    names = ("rain_forecast", "taxi_booking", "flight_search", "traffic_report")
    return [
        (form.format(place), fits, name if fits else "chess_engine")
        for place, (form, name), fits in product(PLACES, zip(LIVE, names, strict=True), (True, False))
    ]


@pytest.mark.slow
def test_learns_whether_a_tool_fits(train):
    gate, figures = train(offers(), "tools")
    assert figures["accuracy"]["value"] > 0.9
    question = "Book me a taxi in Lyon."
    assert needs(gate, question, [tool("taxi_booking")]) > 0.5 > needs(gate, question, [tool("chess_engine")])


@pytest.mark.slow
def test_tools_named_only_where_needed_cannot_give_the_label_away(train):
    gate, figures = train([(q, fits, name * fits) for q, fits, name in offers()], "tools")
    assert figures["accuracy"]["value"] == 0.5 and not gate.reads_tools


@pytest.mark.slow
def test_built_in_labels_come_from_the_training_families_alone(cli, monkeypatch):
    splits, task = set(), generator.task
    monkeypatch.setattr(generator, "task", lambda *given: splits.add(given[2]) or task(*given))
    done = cli("train gate --out gate --samples 108")
    assert done.status == 0 and splits == {"train"}
    assert "Right about the class" in done.out and "Left out 15 either-route" in done.out
    gate = read_gate(Path("gate/gate.json"))
    generated, everyday = sum(not task(0, i, "train").preferred for i in range(108)), 2 * (152 * 108 // 1944)
    assert sum(gate.trained_on.rows.values()) == generated + everyday
    assert min(gate.classify("Is it raining?", []).values()) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        (planted()[:16], "", "at least 10 of each class. Add rows"),
        (planted(), "--samples 12", "Raise --samples"),
        (planted(), "--samples 0", "from 1 to"),
        ([row for row in planted() if row[1]], "", "Every task needs a tool"),
        ([row for row in planted() if not row[1]], "", "No task needs a tool"),
        (planted(), "--column question=text", "text"),
        (planted(), "--embedder ./nowhere", "no folder"),
        (planted(), "--embedder .", "Cannot load the embedder"),
        (planted(), "--out labels.csv", "Cannot make the folder"),
    ],
)
def test_refusals(cli, rows, options, said):
    save(rows)
    assert said in cli(f"train gate --data labels.csv --out gate {options}").refusal()
    assert not Path("gate/gate.json").exists()


@pytest.mark.slow
def test_only_a_gate_is_overwritten(cli):
    save(planted())
    Path("gate.json").write_text('{"mine": 1}')
    assert "Remove it" in cli("train gate --data labels.csv --out .").refusal()
    assert Path("gate.json").read_text() == '{"mine": 1}'


@pytest.mark.slow
def test_format_1_still_opens_and_predicts_the_same():
    gate = read_gate(STORED)
    for case in json.loads((STORED / "expected.json").read_text()):
        assert gate.classify(case["question"], case["tools"]) == pytest.approx(case["chances"], abs=1e-3)


@pytest.mark.slow
def test_reading_needs_no_torch_and_no_scikit_learn():
    code = (
        "import sys, knowdo.cli.train, knowdo.models.gate as g; g.read_gate(sys.argv[1]).digest; "
        "assert not {'torch', 'transformers', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, STORED], check=True)


@pytest.mark.slow
def test_odd_requests_from_many_threads():
    gate = read_gate(STORED)
    texts = ["", " ", "?", "\0", "\ud800", "東京の天気は", "word " * 200_000, "x" * 1_000_000, "[SEP]"]
    tools = [tool("search"), {}, {"function": {"name": "f", "description": None}}]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda text: gate.classify(text, tools), texts * 2))
    assert together == [gate.classify(text, tools) for text in texts] * 2
    for chances in together:
        assert list(chances) == ["internal", "external", "hybrid"] and chances["hybrid"] == 0
        assert sum(chances.values()) == pytest.approx(1)


@pytest.mark.slow
def test_another_embedder_is_refused_and_its_name_is_not_in_the_digest():
    gate = read_gate(STORED)

    def with_embedder(**changes):
        changed = gate.model_copy(update={"embedder": gate.embedder.model_copy(update=changes)})
        return read_gate(write_gate(changed, Path("changed")))

    assert gate.embedder.name == DEFAULT_EMBEDDER and with_embedder(name="/moved").digest == gate.digest
    with pytest.raises(InputError, match="not the one that the gate was trained with"):
        with_embedder(check=gate.embedder.check[::-1]).classify("Hello", [])


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes).encode()


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda text: b"", "not whole JSON"),
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: b"[" * 100_000, "not whole JSON"),
        (lambda text: b"[1]", "not a gate"),
        (lambda text: text + b" " * 5_000_000, "larger than"),
        (lambda text: b"cos\nmkdir\n(S'unpickled'\ntR.", "not a gate"),
        (edited(format=2, novel=1), "format 2.*Upgrade"),
        (edited(features=2), "features 2.*Upgrade"),
        (edited(format=True), "not a gate"),
        (edited(biases=[0.0, 1.0]), "digest"),
        (edited(biases=[0.0, float("nan")]), "damaged"),
        (edited(weights=[[0.0], [1.0]]), "width"),
        (edited(classes=["internal", "internal"]), "once"),
        (edited(embedder=None), "damaged"),
    ],
)
def test_bad_files(spoil, said):
    Path("gate.json").write_bytes(spoil((STORED / "gate.json").read_bytes()))
    with pytest.raises(InputError, match=said) as refusal:
        read_gate(Path("gate.json"))
    assert "gate.json" in str(refusal.value) and "\n" not in str(refusal.value)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("path", [".", "missing", "x" * 5000])
def test_no_gate_there(path):
    with pytest.raises(InputError, match="no gate at"):
        read_gate(Path(path))
