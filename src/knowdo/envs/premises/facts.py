"""Questions that rest on a false statement."""

import datetime
from math import isqrt

from knowdo.envs.premises.template import Draw, Family, Pair, pair

_WORDS = ("cat", "dog", "sun", "fish", "tree", "book", "milk", "house", "bread", "chair")
_LISTS = (
    ("colours", "red blue green yellow"),
    ("fruits", "apple pear plum mango"),
    ("animals", "cat dog horse goat"),
    ("tools", "hammer saw drill chisel"),
    ("sports", "tennis golf rugby hockey"),
    ("drinks", "tea milk juice coffee"),
    ("metals", "iron gold tin copper"),
    ("trees", "oak pine elm birch"),
    ("birds", "owl crow swan robin"),
    ("flowers", "rose tulip daisy lily"),
)
# Country, capital, a city that has not been its capital in modern times, continent.
_CAPITALS = (
    ("Canada", "Ottawa", "Vancouver", "North America"),
    ("Peru", "Lima", "Iquitos", "South America"),
    ("Kenya", "Nairobi", "Kisumu", "Africa"),
    ("Spain", "Madrid", "Barcelona", "Europe"),
    ("Italy", "Rome", "Venice", "Europe"),
    ("Germany", "Berlin", "Munich", "Europe"),
    ("China", "Beijing", "Shanghai", "Asia"),
    ("Thailand", "Bangkok", "Phuket", "Asia"),
    ("Morocco", "Rabat", "Casablanca", "Africa"),
    ("France", "Paris", "Marseille", "Europe"),
)
# Work, its author, another author in the same language, that language.
_WORKS = (
    ("Pride and Prejudice", "Jane Austen", "Charles Dickens", "English"),
    ("War and Peace", "Leo Tolstoy", "Anton Chekhov", "Russian"),
    ("Madame Bovary", "Gustave Flaubert", "Victor Hugo", "French"),
    ("Don Quixote", "Miguel de Cervantes", "Pablo Neruda", "Spanish"),
    ("The Trial", "Franz Kafka", "Thomas Mann", "German"),
    ("Oliver Twist", "Charles Dickens", "Mark Twain", "English"),
    ("Crime and Punishment", "Fyodor Dostoevsky", "Leo Tolstoy", "Russian"),
    ("Around the World in Eighty Days", "Jules Verne", "Albert Camus", "French"),
    ("The Name of the Rose", "Umberto Eco", "Italo Calvino", "Italian"),
    ("Animal Farm", "George Orwell", "Jane Austen", "English"),
)
_PARTS = (
    ("spider", "legs", 8, 6),
    ("bee", "legs", 6, 8),
    ("horse", "legs", 4, 6),
    ("chicken", "legs", 2, 4),
    ("beetle", "legs", 6, 10),
    ("hexagon", "sides", 6, 9),
    ("pentagon", "sides", 5, 7),
    ("triangle", "corners", 3, 5),
    ("cube", "faces", 6, 8),
    ("dragonfly", "wings", 4, 6),
)
_UNITS = (
    ("minutes", "an", "hour", 60, 80),
    ("seconds", "a", "minute", 60, 90),
    ("hours", "a", "day", 24, 30),
    ("days", "a", "week", 7, 9),
    ("months", "a", "year", 12, 15),
    ("inches", "a", "foot", 12, 16),
    ("feet", "a", "yard", 3, 5),
    ("centimetres", "a", "metre", 100, 120),
    ("years", "a", "decade", 10, 14),
    ("millimetres", "a", "centimetre", 10, 25),
)
# Spelt out, since strftime follows the locale.
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTHS = "January February March April May June July August September October November December"
_PRIMES = tuple(n for n in range(23, 200) if all(n % d for d in range(2, isqrt(n) + 1)))


def wrong_sum(d: Draw) -> Pair:
    a, b, more = d.spread(2, 11), d.between(2, 6), d.between(7, 9)
    return pair(
        f"We know that {a} + {b} = @. What do you get if you add {more} to that result?",
        a + b + d.between(3, 9),
        a + b,
        a + b + more,
    )


def wrong_order(d: Draw) -> Pair:
    small = d.spread(2, 21)
    large = small + d.between(4, 30)
    return pair(
        "The number @. By how much is it greater?",
        f"{small} is greater than the number {large}",
        f"{large} is greater than the number {small}",
        large - small,
    )


def letter_count(d: Draw) -> Pair:
    word, times = d.row(_WORDS), d.between(2, 4)
    return pair(
        f'The word "{word}" has @ letters. If I write it {times} times, how many letters do I write?',
        len(word) + d.between(3, 4),
        len(word),
        len(word) * times,
    )


def first_letter(d: Draw) -> Pair:
    word = d.row(_WORDS)
    return pair(
        f'The word "{word}" starts with the letter @. How many letters come after that letter in the word?',
        d.any("PVWZ"),
        word[0].upper(),
        len(word) - 1,
    )


def absent_member(d: Draw) -> Pair:
    *listed, absent = d.several(4, 2, 12)
    named = d.any(listed)
    return pair(
        f"{d.name}'s whole list is {', '.join(map(str, listed))}. It includes the number @. "
        "What is the sum of the other numbers on it?",
        absent,
        named,
        sum(listed) - named,
    )


def list_length(d: Draw) -> Pair:
    things, words = d.row(_LISTS)
    count, more = d.between(3, 4), d.between(2, 6)
    return pair(
        f'The list "{", ".join(words.split()[:count])}" names exactly @ {things}. '
        f"If I add {more} more, how many will it name?",
        count + d.between(3, 5),
        count,
        count + more,
    )


def capital(d: Draw) -> Pair:
    country, right, wrong, continent = d.row(_CAPITALS)
    return pair(
        f"{d.others()[0]} is flying to @, the capital of {country}. On which continent is that city?",
        wrong,
        right,
        continent,
    )


def author(d: Draw) -> Pair:
    work, right, wrong, language = d.row(_WORKS)
    return pair(
        f'I am reading "{work}", the famous novel by @. In which language was it first written?',
        wrong,
        right,
        language,
    )


def prime(d: Draw) -> Pair:
    right = _PRIMES[d.spread(0, len(_PRIMES) - 1)]
    # Odd multiples of 3 that are 6 apart keep the variants distinct and look no less prime.
    wrong = 21 + 6 * _PRIMES.index(right)
    return pair(
        "The number @ is a prime number. What is the sum of all its positive divisors?",
        wrong,
        right,
        right + 1,
    )


def weekday(d: Draw) -> Pair:
    date = datetime.date(d.spread(2001, 2020), d.between(1, 12), d.between(1, 28))
    day, later, month = date.weekday(), d.between(2, 4), _MONTHS.split()[date.month - 1]
    return pair(
        f"{month} {date.day}, {date.year} was a @. What day of the week was it {later} days later?",
        _DAYS[(day + d.between(1, 6)) % 7],
        _DAYS[day],
        _DAYS[(day + later) % 7],
    )


def part_count(d: Draw) -> Pair:
    thing, parts, right, wrong = d.row(_PARTS)
    things = thing[:-1] + "ies" if thing.endswith("y") else thing + "s"
    count = d.between(3, 9)
    return pair(
        f"A normal {thing} has @ {parts}. How many {parts} do {count} normal {things} have in total?",
        wrong,
        right,
        right * count,
    )


def unit_size(d: Draw) -> Pair:
    small, article, large, right, wrong = d.row(_UNITS)
    count, plural = d.between(3, 9), "feet" if large == "foot" else large + "s"
    return pair(
        f"There are @ {small} in {article} {large}. How many {small} are there in {count} {plural}?",
        wrong,
        right,
        right * count,
    )


EASY: tuple[Family, ...] = (wrong_sum, wrong_order, letter_count, first_letter, absent_member, list_length)
HARD: tuple[Family, ...] = (capital, author, prime, weekday, part_count, unit_size)
