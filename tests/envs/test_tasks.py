import hashlib
import re
import runpy
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.parsing import numbers, states_values
from knowdo.envs.tasks.domains import DOMAINS
from knowdo.envs.tasks.generator import TOOLS, run, solution, task
from knowdo.envs.tasks.tools import SLOT, Gauge

SEED = 0
COUNT = 3600
FAMILIES = {f"{domain}/{family.name}": family for domain, table in DOMAINS.items() for family in table}


@pytest.fixture(scope="module")
def tasks():
    return [task(SEED, index) for index in range(COUNT)]


def offered(item):
    return [tool["function"]["name"] for tool in item.tools]


def slots(family, question):
    """The subjects and constants, read back from the question's text."""
    pieces = SLOT.split(family.ask)
    pattern = re.escape(pieces[0])
    for name, literal in zip(pieces[1::5], pieces[5::5], strict=True):
        pattern += f"(?P<{name}>{'[^.?]+' if name in 'ab' else '[0-9]+'}){re.escape(literal)}"
    return re.search(rf"(?<=\. ){pattern}", question).groupdict()


def stated(question, gauge, subject, verb):
    said = re.escape(gauge.noun.format(gauge.subject.say(subject)))
    match = re.search(rf"{said} {verb} \$?(\d+)", question)
    return match and int(match[1])


def work(item):
    """Solve a task as a reader would, calling a tool only for what the text does not say is so now."""
    family, calls, live, old = FAMILIES[item.family], [], [], []
    found = slots(family, item.question)

    def call(tool, subject):
        calls.append((tool.name, {tool.subject.parameter: subject}))
        return run(item.world, *calls[-1])

    for part, slot in zip(family.parts, "ab", strict=False):
        mention = found.pop(slot)
        if link := family.link:
            source = link.subject.find(mention)
            told = [name for name in link.target.names if link.fact(source, name) in item.question]
            mention = told[0] if told else call(link, source)
        subject = part.gauge.subject.find(mention)
        live.append(stated(item.question, part.gauge, subject, "is") or numbers(call(part.gauge, subject))[0])
        old.append(stated(item.question, part.gauge, subject, "was"))

    def results(readings):
        constants = {name: int(value) for name, value in found.items()}
        values = zip(family.parts, readings, strict=True)
        return [eval(part.formula, {"x": x, **constants}) for part, x in values]

    stale = results([was or now for was, now in zip(old, live, strict=True)]) if any(old) else []
    return calls, results(live), stale


def reply(values):
    return " and ".join(f"{value:,.6f}" for value in values)


@pytest.mark.slow
def test_labels_keys_and_solutions_follow_from_the_text_and_the_tools(tasks):
    for index, item in enumerate(tasks):
        calls, answer, stale = work(item)
        assert [(call.name, call.parsed()) for call in solution(SEED, index)] == calls
        assert [value.number for value in item.answer] == pytest.approx(answer)
        assert [value.number for value in item.stale_answer] == pytest.approx(stale)
        assert states_values(reply(answer), item.answer)
        names = tuple(dict.fromkeys(name for name, _ in calls))
        assert (item.required, item.preferred) == (((), names) if stale else (names, ()))
        assert set(names) <= set(offered(item))
        steps = 1 if item.topology == "single" else 2
        expected = "internal" if not calls else "hybrid" if stale or len(calls) < steps else "external"
        assert item.task_class == expected


def test_what_a_task_states_as_current_is_what_the_tools_return(tasks):
    for item in tasks:
        family, facts = FAMILIES[item.family], 0
        for gauge in {part.gauge for part in family.parts}:
            for subject in gauge.subject.names:
                if subject in item.question and (value := stated(item.question, gauge, subject, "is")):
                    facts += 1
                    assert numbers(run(item.world, gauge.name, {gauge.parameters[0]: subject})) == [value]
        assert facts == len(family.parts)
        if link := family.link:
            results = {
                source: run(item.world, link.name, {link.parameters[0]: source})
                for source in link.subject.names
                if source in item.question
            }
            true = [link.fact(source, link.target.find(result)) for source, result in results.items()]
            assert sum(fact in item.question for fact in true) == 1


@pytest.mark.slow
def test_no_answer_can_be_echoed_guessed_or_confused_with_the_stale_one(tasks):
    small = reply(range(21))
    for index, item in enumerate(tasks):
        results = " ".join(run(item.world, call.name, call.parsed()) for call in solution(SEED, index))
        for value in item.answer + item.stale_answer:
            assert not states_values(f"{item.question} {results} {small}", (value,))
            assert value.tolerance <= 0.04 * value.number
        if item.stale_answer:
            live, stale = item.answer[0], item.stale_answer[0]
            assert abs(live.number - stale.number) > live.tolerance + stale.tolerance


def test_minimal_sets_differ_only_in_their_facts(tasks):
    sets = defaultdict(list)
    for item in tasks[: COUNT - COUNT % (3 * len(FAMILIES))]:
        sets[item.world].append(item)
    for members in sets.values():
        assert sorted(item.task_class for item in members) == ["external", "hybrid", "internal"]
        assert len({(item.family, item.answer, *offered(item)) for item in members}) == 1
        assert len({item.question.count(". ") for item in members}) == 1
        assert len({len(numbers(item.question)) for item in members}) == 1


@pytest.mark.parametrize("seed", [SEED, 2**70])
def test_tasks_are_distinct(seed):
    assert len({task(seed, index).question for index in range(COUNT)}) == COUNT


def test_every_family_has_enough_lead_subjects_to_stay_distinct_under_any_seed():
    assert len(FAMILIES) == len({family.ask for family in FAMILIES.values()}) == 108
    for family in FAMILIES.values():
        assert len((family.link or family.parts[0].gauge).subject.names) * 3 * len(FAMILIES) >= COUNT


@pytest.mark.parametrize(("split", "families"), [("all", 108), ("train", 72), ("test", 36)])
def test_every_prefix_is_even(split, families):
    items = [task(5, index, split) for index in range(3 * families)]
    for field, levels in (("task_class", 3), ("domain", 4), ("topology", 3), ("family", families)):
        values = [getattr(item, field) for item in items]
        assert len(set(values)) == levels
        assert all(len(set(values[at : at + levels])) == levels for at in range(0, len(items), levels))
    for at in range(0, len(items), 36):
        assert len({(item.task_class, item.domain, item.topology) for item in items[at : at + 36]}) == 36


def test_two_fifths_of_hybrids_can_go_either_route(tasks):
    kinds = Counter(bool(item.preferred) for item in tasks if item.task_class == "hybrid")
    assert kinds[True] / kinds.total() == pytest.approx(0.4, abs=0.02)
    assert {item.topology for item in tasks if item.preferred} == {"single", "parallel", "multi-hop"}


def test_the_split_is_by_family_and_the_same_for_all_seeds():
    train, test = (
        {task(seed, index, split).family for seed in range(3) for index in range(72)}
        for split in ("train", "test")
    )
    assert (len(train), len(test), len(train | test)) == (72, 36, 108)


def test_tasks_are_the_same_everywhere(tasks):
    """Published results rest on this wording, so a change to it must be deliberate."""
    shown = [(item.question, item.tools, item.required, item.world) for item in tasks]
    assert hashlib.sha256(repr(shown).encode()).hexdigest()[:16] == "1206ec2a4a6fa4b6"
    assert task(SEED + 1, 0) != tasks[0]


@given(st.integers(0, 2**63), st.integers(0, 99_999), st.sampled_from(["all", "train", "test"]))
def test_any_seed_and_index_give_a_sound_task(seed, index, split):
    item = task(seed, index, split)
    calls, answer, _ = work(item)
    assert [(call.name, call.parsed()) for call in solution(seed, index, split)] == calls
    assert states_values(reply(answer), item.answer)
    assert not any(states_values(item.question, (value,)) for value in item.answer)


def test_bad_positions_are_refused():
    with pytest.raises(ValueError, match="negative"):
        task(0, -1)
    with pytest.raises(ValueError, match="split"):
        task(0, 0, "dev")


def test_tasks_and_tools_are_short_and_give_no_orders(tasks):
    assert sum(len(item.question.split()) for item in tasks) / COUNT < 45
    assert {len(item.tools) for item in tasks} == {2, 3}
    assert not any(re.search(r"\b(tools?|look up|calculator)\b|[{}]", item.question) for item in tasks)
    assert len({tool for family in FAMILIES.values() for tool in family.tools}) == len(TOOLS)
    for tool in TOOLS.values():
        assert re.fullmatch("[a-z_]+", tool.name)
        assert len(tool.description.split()) <= 10
        assert len(tool.parameters) <= 2


@pytest.mark.slow
def test_wording_does_not_leak_the_label():
    leakage = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "leakage.py"))
    scores = list(leakage["scores"](*leakage["sample"](SEED)))
    assert len(scores) == 16
    for score in scores:
        assert score.accuracy.value < 0.75, score
        assert score.balanced.value < 0.75, score


def test_readings_depend_on_the_world_and_the_subject():
    for gauge in (tool for tool in TOOLS.values() if isinstance(tool, Gauge)):
        key, names = gauge.parameters[0], gauge.subject.names
        assert len({run(world, gauge.name, {key: names[0]}) for world in range(40)}) > 20
        assert len({run(1, gauge.name, {key: name}) for name in names}) > 2


@pytest.mark.parametrize(
    ("name", "key", "spellings"),
    [
        ("river_level", "river", ["Arlen", " the  ARLEN river ", "River Arlen", "arlen_river", "ArlenRiver"]),
        ("error_count", "code", ["404", 404, 404.0, "HTTP 404", "http404", "404 Not Found"]),
        ("transfer_fee", "currency", ["rupees", "Indian rupee", "INR"]),
        ("gas_level", "gas", ["methane", "CH4", "CH\u2084"]),
        ("account_balance", "client", ["Alice", "alice's account"]),
    ],
)
def test_subjects_are_read_leniently(name, key, spellings):
    (result,) = {run(1, name.upper(), {key.title(): spelling}) for spelling in spellings}
    assert not result.startswith("Error")


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("calculator", {"expression": "$1,200 x 3 + 2^3"}, "3608"),
        ("calculator", {"expression": "10% of 450"}, "45"),
        ("calculator", {"expression": "round(max(1,200) / 3, 1) - 7 % 4"}, "63.7"),
        ("calculator", {"expression": "9**9**9"}, "Error: the result is too large."),
        ("calculator", {"expression": "1/0"}, "Error: division by zero."),
        ("calculator", {"expression": "open('x')"}, "Error: not an arithmetic expression."),
        ("calculator", {"expression": "price * 2"}, "Error: not an arithmetic expression."),
        ("calculator", {"expression": 10**5000}, "Error: 'expression' is too long."),
        ("convert_units", {"quantity": "378 cm", "to_unit": "Metres"}, "3.78 m"),
        ("convert_units", {"quantity": "766 \u00b0C", "to_unit": "kelvins"}, "1039.15 K"),
        ("convert_units", {"quantity": "212 degrees Fahrenheit", "to_unit": "C"}, "100 C"),
        ("convert_units", {"quantity": "$42", "to_unit": "cents"}, "4200 cents"),
        ("convert_units", {"quantity": "444 basis points", "to_unit": "%"}, "4.44 percent"),
        ("convert_units", {"quantity": "388ms", "to_unit": "s"}, "0.388 seconds"),
        ("convert_units", {"quantity": "622 litres", "to_unit": "cubic meters"}, "0.622 m3"),
        ("convert_units", {"quantity": "38 feet", "to_unit": "in"}, "456 inches"),
        ("convert_units", {"quantity": "5 kg", "to_unit": "m"}, "Error: cannot convert kg to m."),
        ("convert_units", {"quantity": 5, "to_unit": "m"}, "Error: quantity must be a number and its unit."),
        ("country_capital", {"country": "poland"}, "Warsaw"),
        ("country_currency", {"country": "Thailand"}, "baht"),
        ("http_status_code", {"status_text": "bad gateway"}, "502"),
        ("gas_name", {"formula": "NH3"}, "ammonia"),
        ("share_price", {"company": "Nobody"}, "Error: unknown company."),
        ("share_price", {"company": "Avenor, Brixel"}, "Error: give one company per call."),
        ("share_price", {"company": ["Avenor"]}, "Error: 'company' must be a string."),
        ("share_price", {"firm": "Avenor"}, "Error: missing argument 'company'."),
        ("share_price", None, "Error: the arguments must be a JSON object."),
        ("oracle", {}, "Error: unknown tool."),
    ],
)
def test_results(name, arguments, result):
    assert run(1, name, arguments) == result


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)
SYMBOLS = [*"0912.,+-*/%^()$ xe'\0", "**", "round(", "sqrt(", "1e308", " if ", "km", "F", "9" * 60]
SUMS = st.lists(st.sampled_from(SYMBOLS), max_size=12).map("".join)


@pytest.mark.slow
@given(st.integers(), st.sampled_from(sorted(TOOLS)), JSON, JSON)
def test_no_arguments_make_a_tool_raise(world, name, first, second):
    assert 0 < len(run(world, name, dict(zip(TOOLS[name].parameters, (first, second), strict=False)))) < 60


@pytest.mark.filterwarnings("error")
@given(SUMS, st.text(max_size=8))
def test_no_text_makes_a_tool_raise(text, other):
    assert 0 < len(run(0, "calculator", {"expression": text})) < 60
    assert 0 < len(run(0, "convert_units", {"quantity": text, "to_unit": "m"})) < 60
    assert run(0, other, {other: text}).startswith("Error: ")
