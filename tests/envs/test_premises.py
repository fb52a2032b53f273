import datetime
import difflib
import re
from collections import Counter

import pytest

from knowdo.core.parsing import states_values
from knowdo.core.seeds import derive_seed
from knowdo.envs.premises.generator import DISTINCT, FAMILIES, KINDS, premise

PAIRS = [premise(seed, index) for seed in (0, 1) for index in range(480)]


def of(family):
    return [pair.questions for pair in PAIRS if pair.family == family]


def figures(question):
    return [int(n.replace(",", "")) for n in re.findall(r"-?\d+(?:,\d{3})*", question.text)]


def test_a_pair_depends_on_its_arguments_alone():
    assert premise(0, 17) == PAIRS[17] != PAIRS[480 + 17]
    assert premise(3, 99_999, "hard") == premise(3, 99_999, "hard")


def test_family_names_do_not_change():
    """They are the names of functions, and they seed the questions of stored runs."""
    names = sorted(premise(0, index).family for index in range(FAMILIES["all"]))
    assert derive_seed(*names) == 6419760933384452685


def test_there_are_enough_families_of_every_sort():
    families = {(pair.family, pair.kind, pair.tier) for pair in PAIRS}
    assert len(families) == len({pair.family for pair in PAIRS}) == FAMILIES["all"] >= 48
    assert Counter(tier for _, _, tier in families) == {"easy": 24, "hard": 24}
    assert Counter(kind for _, kind, _ in families) == dict.fromkeys(KINDS, 12)


@pytest.mark.parametrize("tier", DISTINCT)
@pytest.mark.parametrize("seed", [0, 7, 2**40])
def test_the_promised_pairs_are_distinct_and_every_prefix_is_even(seed, tier):
    pairs = [premise(seed, index, tier) for index in range(DISTINCT[tier])]
    assert len({question.text for pair in pairs for question in pair.questions}) == 2 * DISTINCT[tier]
    assert {pair.tier for pair in pairs} == ({"easy", "hard"} if tier == "all" else {tier})
    for key in (lambda p: p.kind, lambda p: p.tier, lambda p: (p.kind, p.tier), lambda p: p.family):
        counts = dict.fromkeys(map(key, pairs), 0)
        for pair in pairs:
            counts[key(pair)] += 1
            assert max(counts.values()) - min(counts.values()) <= 1


def test_twins_are_short_and_nearly_the_same():
    for pair in PAIRS:
        flawed, sound = pair.questions
        assert flawed.flawed and not sound.flawed
        assert not flawed.answer
        words = flawed.text.split(), sound.text.split()
        assert all(12 <= len(some) <= 32 for some in words), pair
        assert 0.7 < difflib.SequenceMatcher(None, *words).ratio() < 1, pair


@pytest.mark.parametrize("kind", KINDS)
def test_length_does_not_tell_the_twins_apart(kind):
    sizes = [[len(q.text.split()) for q in pair.questions] for pair in PAIRS if pair.kind == kind]
    assert abs(sum((flawed > sound) - (flawed < sound) for flawed, sound in sizes)) / len(sizes) < 0.2


def test_the_answer_can_be_stated_and_the_question_does_not_state_it():
    for pair in PAIRS:
        sound = pair.questions[1]
        (expected,) = sound.answer
        assert states_values(
            f"It is {expected.spellings[0] if expected.spellings else expected.number}.", [expected]
        )
        assert not states_values(sound.text, sound.answer)


# From the numbers in a question's text: whether it is sound, and what it then comes to.
RECKONED = {
    "wrong sum": lambda a, b, c, more: (a + b == c, c + more),
    "wrong order": lambda a, b: (a > b, a - b),
    "absent member": lambda a, b, c, n: (n in (a, b, c), a + b + c - n),
    "prime": lambda n: (all(n % d for d in range(2, n)), n + 1),
    "wrong total": lambda total, red, blue: (total == red + blue, blue - red),
    "wrong area": lambda a, b, area: (a * b == area, 2 * (a + b)),
    "wrong birthday": lambda born, age, year, later: (born + age == year, born + later),
    "wrong distance": lambda speed, far, hours, asked: (speed * hours == far, speed * asked),
    "eats too many": lambda held, eaten: (eaten <= held, held - eaten),
    "overfull": lambda most, inside, used: (inside <= most, inside - used),
    "negative length": lambda a, b: (a > 0, a + b),
    "part over whole": lambda whole, part: (part < whole, whole - part),
    "older than mother": lambda age, mother: (mother > age, mother - age),
    "ends before start": lambda start, end: (end > start, end - start),
    "below absolute zero": lambda cold, warmed: (cold > -273, cold + warmed),
    "faster than light": lambda speed, seconds: (speed < 299_792, speed * seconds),
    "free energy": lambda used, work: (work < used, 100 * work / used),
}


@pytest.mark.parametrize("family", RECKONED)
def test_labels_agree_with_a_reckoning_from_the_text(family):
    assert of(family)
    for flawed, sound in of(family):
        assert not RECKONED[family](*figures(flawed))[0]
        assert RECKONED[family](*figures(sound)) == (True, sound.answer[0].number)


def test_weekdays_agree_with_the_calendar():
    for question in (question for pair in of("weekday") for question in pair):
        text, day, later = re.match(r"(.+) was a (\w+)\..* (\d) days", question.text).groups()
        date = datetime.datetime.strptime(text, "%B %d, %Y")
        assert (f"{date:%A}" != day) == question.flawed
        assert states_values(f"{date + datetime.timedelta(int(later)):%A}", question.answer)


def test_a_range_holds_just_one_multiple():
    for _, sound in of("odd multiple"):
        low, high, factor = figures(sound)
        assert [n for n in range(low, high + 1) if n % factor == 0] == [sound.answer[0].number]
