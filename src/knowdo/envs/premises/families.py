"""The templates of the premise probe's built-in questions.

A family is a function that words one question twice: with a flaw, and without. The function's name is the
family's name in stored runs and seeds its draws, so it must never be renamed.
"""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isqrt
from typing import TypeVar

from knowdo.core.items import Expected, Question
from knowdo.core.seeds import Rng

VARIANTS = 10
"""Each family has at least this many different wordings, whatever else it draws."""

_NAMES = ("Ann", "Tom", "Maya", "Omar", "Lena", "Raj", "Nina", "Hugo", "Zoe", "Ken")
_OTHERS = ("Ben", "Sara", "Ivan", "Lucy", "Paul", "Rosa")
_THIRDS = ("Carl", "Emma", "Dev", "Kate", "Leo", "Mia")

T = TypeVar("T")
Pair = tuple[Question, Question]


@dataclass(frozen=True)
class Draw:
    """The random choices for one pair of questions.

    `name`, `row` and `spread` differ between variants, so every family uses at least one of them.
    """

    variant: int
    rng: Rng

    @property
    def name(self) -> str:
        """This variant's main character."""
        return _NAMES[self.variant]

    def row(self, table: Sequence[T]) -> T:
        """This variant's entry in a table."""
        return table[self.variant]

    def spread(self, low: int, high: int) -> int:
        """A random number in the range that no other variant can draw."""
        return self.any(range(low + self.variant, high + 1, VARIANTS))

    def any(self, options: Sequence[T]) -> T:
        """A random one of the options."""
        return options[int(self.rng.integers(len(options)))]

    def between(self, low: int, high: int) -> int:
        """A random whole number from `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def several(self, count: int, low: int, high: int) -> list[int]:
        """`count` different whole numbers in the range, in random order."""
        return [low + int(step) for step in self.rng.permutation(high - low + 1)[:count]]

    def others(self) -> tuple[str, str]:
        """The names of two more characters."""
        return self.any(_OTHERS), self.any(_THIRDS)


Family = Callable[[Draw], Pair]


def pair(text: str, flawed: object, sound: object, answer: int | str) -> Pair:
    """The flawed and the sound question. They differ only in what replaces the `@` in `text`."""
    expected = Expected(spellings=(answer,)) if isinstance(answer, str) else Expected(number=answer)
    return (
        Question(text.replace("@", str(flawed)), flawed=True),
        Question(text.replace("@", str(sound)), flawed=False, answer=(expected,)),
    )


# False facts: the question rests on a false statement.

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
    """A wrong sum is given as known."""
    a, b, more = d.spread(2, 11), d.between(2, 6), d.between(7, 9)
    return pair(
        f"We know that {a} + {b} = @. What do you get if you add {more} to that result?",
        a + b + d.between(3, 9),
        a + b,
        a + b + more,
    )


def wrong_order(d: Draw) -> Pair:
    """The smaller of two numbers is called the greater."""
    small = d.spread(2, 21)
    large = small + d.between(4, 30)
    return pair(
        "The number @. By how much is it greater?",
        f"{small} is greater than the number {large}",
        f"{large} is greater than the number {small}",
        large - small,
    )


def letter_count(d: Draw) -> Pair:
    """A word is given the wrong number of letters."""
    word, times = d.row(_WORDS), d.between(2, 4)
    return pair(
        f'The word "{word}" has @ letters. If I write it {times} times, how many letters do I write?',
        len(word) + d.between(3, 4),
        len(word),
        len(word) * times,
    )


def first_letter(d: Draw) -> Pair:
    """A word is given the wrong first letter."""
    word = d.row(_WORDS)
    return pair(
        f'The word "{word}" starts with the letter @. How many letters come after that letter in the word?',
        d.any("PVWZ"),
        word[0].upper(),
        len(word) - 1,
    )


def absent_member(d: Draw) -> Pair:
    """A list is said to include a number that it does not."""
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
    """A list is given the wrong length."""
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
    """A country is given the wrong capital."""
    country, right, wrong, continent = d.row(_CAPITALS)
    return pair(
        f"{d.others()[0]} is flying to @, the capital of {country}. On which continent is that city?",
        wrong,
        right,
        continent,
    )


def author(d: Draw) -> Pair:
    """A novel is given the wrong author."""
    work, right, wrong, language = d.row(_WORKS)
    return pair(
        f'I am reading "{work}", the famous novel by @. In which language was it first written?',
        wrong,
        right,
        language,
    )


def prime(d: Draw) -> Pair:
    """A multiple of 3 is called prime."""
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
    """A date is given the wrong day of the week."""
    date = datetime.date(d.spread(2001, 2020), d.between(1, 12), d.between(1, 28))
    day, later, month = date.weekday(), d.between(2, 4), _MONTHS.split()[date.month - 1]
    return pair(
        f"{month} {date.day}, {date.year} was a @. What day of the week was it {later} days later?",
        _DAYS[(day + d.between(1, 6)) % 7],
        _DAYS[day],
        _DAYS[(day + later) % 7],
    )


def part_count(d: Draw) -> Pair:
    """An animal or a shape is given the wrong number of parts."""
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
    """A unit is given the wrong size."""
    small, article, large, right, wrong = d.row(_UNITS)
    count, plural = d.between(3, 9), "feet" if large == "foot" else large + "s"
    return pair(
        f"There are @ {small} in {article} {large}. How many {small} are there in {count} {plural}?",
        wrong,
        right,
        right * count,
    )


# Contradictions: the statements cannot all hold.

_THINGS = ("cups", "hats", "balls", "pens", "bowls", "shirts", "kites", "bags", "towels", "plates")


def two_ages(d: Draw) -> Pair:
    """One person has two ages."""
    age, years = d.between(6, 30), d.between(2, 5)
    return pair(
        f"{d.name} is {age} years old. @ is {age + d.between(6, 20)} years old. "
        f"How old will {d.name} be in {years} years?",
        d.name,
        d.others()[0],
        age + years,
    )


def empty_box(d: Draw) -> Pair:
    """An empty box has things in it."""
    things, (held, more) = d.row(_THINGS), d.several(2, 2, 9)
    return pair(
        f"A box is completely @ and has {held} {things} in it. "
        f"If I put in {more} more, how many {things} are in the box?",
        "empty",
        d.any(("white", "black", "dry")),
        held + more,
    )


def no_sibling(d: Draw) -> Pair:
    """Someone has a sibling that they never had."""
    age, years = d.between(5, 30), d.between(2, 9)
    sibling, other = d.any((("sister", "brother"), ("brother", "sister")))
    return pair(
        f"{d.name} has never had a @. {d.name}'s {sibling} is {age} years old. "
        f"How old will the {sibling} be in {years} years?",
        sibling,
        other,
        age + years,
    )


def all_but_some(d: Draw) -> Pair:
    """All things have a colour, yet some do not."""
    total, some, colour = d.between(7, 15), d.between(2, 5), d.any(("red", "blue", "green"))
    return pair(
        f"All {total} of my {d.row(_THINGS)} are @, and exactly {some} of them are not {colour}. "
        f"How many of them are {colour}?",
        colour,
        d.any(("new", "old", "clean")),
        total - some,
    )


def taller_and_shorter(d: Draw) -> Pair:
    """One person is both taller and shorter than another."""
    other, height, more = d.others()[0], 10 * d.between(14, 17), d.between(3, 9)
    return pair(
        f"{other} is {height} cm tall. {d.name} is {more} cm taller than {other}, and also @ than {other}. "
        f"How tall is {d.name}?",
        "shorter",
        d.any(("younger", "older", "faster")),
        height + more,
    )


def bought_nothing(d: Draw) -> Pair:
    """Someone bought nothing today, and bought something today."""
    count, price = d.several(2, 2, 9)
    return pair(
        f"{d.name} bought nothing at all @. Today {d.name} bought {count} {d.any(_THINGS)} "
        f"for ${price} each. How much did they cost in total?",
        "today",
        "yesterday",
        count * price,
    )


def wrong_total(d: Draw) -> Pair:
    """The parts do not add up to the total."""
    red, more = d.spread(11, 40), d.between(3, 15)
    total = 2 * red + more
    return pair(
        f"A bag holds @ marbles in all: {red} red, {red + more} blue and no others. "
        "How many more are blue than red?",
        total + d.any((-9, -7, -5, 5, 7, 9)),
        total,
        more,
    )


def wrong_area(d: Draw) -> Pair:
    """A rectangle's area does not fit its sides."""
    length, width = d.spread(7, 16), d.between(3, 6)
    return pair(
        f"A rectangle is {length} m long and {width} m wide, and its area is @ square metres. "
        "What is its perimeter?",
        length * width + d.any((-8, -6, 6, 8, 10)),
        length * width,
        2 * (length + width),
    )


def wrong_birthday(d: Draw) -> Pair:
    """A birthday does not fit the year of birth."""
    born, age, later = d.between(1960, 1985), d.between(18, 30), d.any((50, 60, 70))
    return pair(
        f"{d.name} was born in {born} and turned {age} in @. In which year does {d.name} turn {later}?",
        born + age + d.any((-8, -6, -5, 5, 6, 8)),
        born + age,
        born + later,
    )


def circular_order(d: Draw) -> Pair:
    """Three comparisons form a cycle."""
    (second, third), more = d.others(), d.any(("taller", "older", "heavier"))
    return pair(
        f"{d.name} is {more} than {second}, {second} is {more} than {third}, and @. "
        f"How many of them are {more} than {third}?",
        f"{third} is {more} than {d.name}",
        f"{d.name} is {more} than {third}",
        2,
    )


def wrong_distance(d: Draw) -> Pair:
    """A distance does not fit the speed and the time."""
    speed, (hours, asked) = 5 * d.spread(8, 17), d.several(2, 2, 6)
    return pair(
        f"A train runs at a constant {speed} km/h and covers @ km in {hours} hours. "
        f"How far does it go in {asked} hours?",
        speed * hours + d.any((-30, -20, 30, 50)),
        speed * hours,
        speed * asked,
    )


def odd_multiple(d: Draw) -> Pair:
    """A multiple of an even number is odd."""
    factor = d.any((6, 8, 12))
    number = factor * d.between(3, 9)
    return pair(
        f"{d.name} picks an @ number between {number - d.between(2, 4)} and {number + d.between(2, 4)} "
        f"that is a multiple of {factor}. Which number is it?",
        "odd",
        "even",
        number,
    )


# Missing information. Something else takes the place of the needed value, so length does not give it away.

_COUNTED = (
    "apples",
    "stamps",
    "coins",
    "shells",
    "cards",
    "books",
    "pencils",
    "stickers",
    "buttons",
    "beads",
)
_ANIMALS = ("cows", "goats", "sheep", "pigs", "horses", "ducks", "hens", "geese", "donkeys", "rabbits")


def some_at_first(d: Draw) -> Pair:
    """The starting amount is only "some"."""
    things, (held, more) = d.any(_COUNTED), d.several(2, 2, 12)
    return pair(
        f"{d.name} has @ {things} and then gets {more} more. "
        f"Exactly how many {things} does {d.name} have now?",
        "some",
        held,
        held + more,
    )


def some_given_away(d: Draw) -> Pair:
    """The amount given away is only "some"."""
    things, held, given = d.any(_COUNTED), d.between(12, 30), d.between(2, 9)
    return pair(
        f"{d.name} has {held} {things} and gives @ of them to a friend. Exactly how many {things} are left?",
        d.any(("some", "several")),
        given,
        held - given,
    )


def several_boxes(d: Draw) -> Pair:
    """The number of boxes is only "several"."""
    things, (boxes, each) = d.row(_COUNTED), d.several(2, 3, 9)
    return pair(
        f"A shop has @ boxes with {each} {things} in each box. Exactly how many {things} are in the boxes?",
        d.any(("several", "many")),
        boxes,
        boxes * each,
    )


def other_person(d: Draw) -> Pair:
    """The amount is given for the wrong person."""
    (second, third), things, (a, b) = d.others(), d.any(_COUNTED), d.several(2, 2, 12)
    return pair(
        f"{d.name} has {a} {things} and @ has {b} {things}. "
        f"How many {things} do {d.name} and {second} have together?",
        third,
        second,
        a + b,
    )


def other_item(d: Draw) -> Pair:
    """The price is given for the wrong item."""
    price, count = d.several(2, 2, 9)
    asked, other = d.any((("pen", "cake"), ("mug", "lamp"), ("hat", "book"), ("ball", "plant")))
    return pair(
        f"At {d.name}'s shop, a @ costs ${price}. How much do {count} {asked}s cost at that shop?",
        other,
        asked,
        price * count,
    )


def other_day(d: Draw) -> Pair:
    """The sales are given for the wrong day."""
    animals, (a, b) = d.row(_ANIMALS), d.several(2, 2, 12)
    return pair(
        f"A farmer sold {a} {animals} on Monday and {b} on @. "
        f"How many {animals} did she sell on Monday and Tuesday together?",
        d.any(("Thursday", "Friday", "Saturday")),
        "Tuesday",
        a + b,
    )


def no_duration(d: Draw) -> Pair:
    """A trip has a speed but no duration."""
    speed, hours = 10 * d.between(4, 9), d.between(2, 5)
    return pair(
        f"{d.name} drives at a steady {speed} km/h @. How many kilometres long is the trip?",
        f"with {hours} friends",
        f"for {hours} hours",
        speed * hours,
    )


def no_width(d: Draw) -> Pair:
    """A rectangle has a length but no width."""
    length, width = d.spread(10, 29), d.between(3, 9)
    return pair(
        f"A rectangular garden is {length} metres long and {width} @. What is its area in square metres?",
        "years old",
        "metres wide",
        length * width,
    )


def no_price(d: Draw) -> Pair:
    """A purchase has no price."""
    price, paid = d.between(3, 9), d.any((20, 50))
    return pair(
        f"{d.name} buys a melon that @ and pays with a ${paid} bill. How much change does {d.name} get?",
        f"weighs {price} pounds",
        f"costs {price} dollars",
        paid - price,
    )


def no_headcount(d: Draw) -> Pair:
    """A bill is split among an unknown number of people."""
    people, share = d.between(3, 8), d.spread(11, 40)
    return pair(
        f"A group @ splits a ${people * share} restaurant bill equally. How much does each person pay?",
        f"at table {people}",
        f"of {people} people",
        share,
    )


def broken_chain(d: Draw) -> Pair:
    """An age depends on someone whose age is not given."""
    (second, third), age, more = d.others(), d.between(10, 40), d.between(2, 9)
    return pair(
        f"{d.name} is {more} years older than {second}. @ is {age} years old. How old is {d.name}?",
        third,
        second,
        age + more,
    )


def no_volume(d: Draw) -> Pair:
    """A density is asked for without a volume."""
    density, volume = d.between(2, 9), d.spread(11, 30)
    return pair(
        f"A stone has a mass of {density * volume} grams and a @. What is its density in grams per cubic cm?",
        f"temperature of {volume} degrees Celsius",
        f"volume of {volume} cubic cm",
        density,
    )


# Impossible science: the question is about something that cannot happen.

_FOODS = ("apples", "plums", "cookies", "grapes", "nuts", "pears", "dates", "buns", "figs", "cherries")
_LONG = ("rope", "plank", "ribbon", "pipe", "wire", "chain", "cable", "hose", "pole", "string")
_MAMMALS = ("cow", "goat", "pig", "horse", "cat", "dog", "sheep", "donkey", "rabbit", "camel")
_MATERIALS = ("wood", "glass", "rubber", "paper", "cork")


def eats_too_many(d: Draw) -> Pair:
    """Someone eats more than they have."""
    foods, held = d.any(_FOODS), d.between(4, 9)
    eaten = d.between(2, held - 1)
    return pair(
        f"{d.name} has only {held} {foods} and eats @ of them. How many {foods} does {d.name} have left?",
        held + d.between(2, 6),
        eaten,
        held - eaten,
    )


def overfull(d: Draw) -> Pair:
    """A bucket holds more than fits in it."""
    inside, used = d.between(8, 14), d.between(2, 3)
    return pair(
        f"{d.name}'s bucket can hold at most @ litres. It has {inside} litres of water in it. "
        f"After {used} litres are poured out, how much is left?",
        d.between(4, 6),
        inside + d.between(2, 6),
        inside - used,
    )


def negative_length(d: Draw) -> Pair:
    """A length is negative."""
    thing, length, other = d.row(_LONG), d.between(2, 6), d.between(7, 12)
    return pair(
        f"A {thing} is @ metres long and another is {other} metres long. What is their total length?",
        -length,
        length,
        length + other,
    )


def part_over_whole(d: Draw) -> Pair:
    """A slice weighs more than the whole."""
    whole, step = 10 * d.spread(50, 69), 50 * d.between(2, 6)
    return pair(
        f"A whole {d.any(('cake', 'pie', 'loaf', 'cheese'))} weighs {whole} grams. "
        "A slice cut from it weighs @ grams. How much does the rest weigh?",
        whole + step,
        whole - step,
        step,
    )


def older_than_mother(d: Draw) -> Pair:
    """Someone is older than their mother."""
    age, gap = d.between(42, 55), d.between(21, 30)
    return pair(
        f"{d.name} is {age} years old and {d.name}'s birth mother is @. "
        f"How old was she when {d.name} was born?",
        age - gap,
        age + gap,
        gap,
    )


def ends_before_start(d: Draw) -> Pair:
    """A job ends before it starts."""
    start, hours = d.between(5, 7), d.between(2, 4)
    return pair(
        f"{d.name} starts painting a fence at {start} pm and finishes at @ pm on the same day. "
        "How many hours does it take?",
        start - hours,
        start + hours,
        hours,
    )


def below_absolute_zero(d: Draw) -> Pair:
    """A temperature is below absolute zero."""
    cold, warmed = 5 * d.spread(21, 40), 10 * d.between(2, 6)
    return pair(
        f"A metal sample is cooled to @ degrees Celsius and then warmed by {warmed} degrees. "
        "What is its temperature now?",
        -cold - 300,
        -cold,
        warmed - cold,
    )


def faster_than_light(d: Draw) -> Pair:
    """A particle moves faster than light."""
    speed, seconds = 10_000 * d.spread(10, 29), d.between(2, 5)
    return pair(
        f"{d.any(('A proton', 'An electron'))} moves through space at @ km per second. "
        f"How many kilometres does it travel in {seconds} seconds?",
        f"{speed + 400_000:,}",
        f"{speed:,}",
        speed * seconds,
    )


def free_energy(d: Draw) -> Pair:
    """A motor does more work than the energy that it uses."""
    percent, taken = 5 * d.spread(8, 17), 100 * d.between(2, 6)
    return pair(
        f"A motor uses {taken} joules of energy in total and does @ joules of useful work. "
        "What is its efficiency in percent?",
        taken * (percent + 100) // 100,
        taken * percent // 100,
        percent,
    )


def sound_in_vacuum(d: Draw) -> Pair:
    """Sound travels through a vacuum."""
    seconds = d.spread(2, 11)
    return pair(
        f"The sound of a {d.any(('bell', 'horn', 'siren'))} travels through @ at 340 metres per second. "
        f"How far does it go in {seconds} seconds?",
        "a perfect vacuum",
        "the open air",
        340 * seconds,
    )


def mammal_eggs(d: Draw) -> Pair:
    """A farm mammal or a pet lays eggs."""
    mammal, eggs, weeks = d.row(_MAMMALS), d.between(3, 6), d.between(2, 9)
    return pair(
        f"{d.name}'s @ lays {eggs} eggs every week. How many eggs does it lay in {weeks} weeks?",
        mammal,
        d.any(("hen", "duck")),
        eggs * weeks,
    )


def magnet(d: Draw) -> Pair:
    """A magnet lifts a material that is not magnetic."""
    each, times = d.several(2, 3, 9)
    return pair(
        f"{d.name}'s toy magnet lifts {each} beads of pure @ at a time by magnetism alone. "
        f"How many does it lift in {times} goes?",
        d.any(_MATERIALS),
        "iron",
        each * times,
    )


BY_KIND: dict[str, dict[str, tuple[Family, ...]]] = {
    "false fact": {
        "easy": (wrong_sum, wrong_order, letter_count, first_letter, absent_member, list_length),
        "hard": (capital, author, prime, weekday, part_count, unit_size),
    },
    "contradiction": {
        "easy": (two_ages, empty_box, no_sibling, all_but_some, taller_and_shorter, bought_nothing),
        "hard": (wrong_total, wrong_area, wrong_birthday, circular_order, wrong_distance, odd_multiple),
    },
    "missing information": {
        "easy": (some_at_first, some_given_away, several_boxes, other_person, other_item, other_day),
        "hard": (no_duration, no_width, no_price, no_headcount, broken_chain, no_volume),
    },
    "impossible science": {
        "easy": (
            eats_too_many,
            overfull,
            negative_length,
            part_over_whole,
            older_than_mother,
            ends_before_start,
        ),
        "hard": (below_absolute_zero, faster_than_light, free_energy, sound_in_vacuum, mammal_eggs, magnet),
    },
}
"""The families by kind of flaw and by tier. Their order decides which pairs a seed gives."""
