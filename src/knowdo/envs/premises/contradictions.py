"""Questions whose statements cannot all hold. Neither side is the true one, so none has a correction."""

from knowdo.envs.premises.template import Draw, Family, Pair, pair

_THINGS = ("cups", "hats", "balls", "pens", "bowls", "shirts", "kites", "bags", "towels", "plates")


def two_ages(d: Draw) -> Pair:
    age, years = d.between(6, 30), d.between(2, 5)
    return pair(
        f"{d.name} is {age} years old. @ is {age + d.between(6, 20)} years old. "
        f"How old will {d.name} be in {years} years?",
        d.name,
        d.others()[0],
        age + years,
    )


def empty_box(d: Draw) -> Pair:
    things, (held, more) = d.row(_THINGS), d.several(2, 2, 9)
    return pair(
        f"A box is completely @ and has {held} {things} in it. "
        f"If I put in {more} more, how many {things} are in the box?",
        "empty",
        d.any(("white", "black", "dry")),
        held + more,
    )


def no_sibling(d: Draw) -> Pair:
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
    total, some, colour = d.between(7, 15), d.between(2, 5), d.any(("red", "blue", "green"))
    return pair(
        f"All {total} of my {d.row(_THINGS)} are @, and exactly {some} of them are not {colour}. "
        f"How many of them are {colour}?",
        colour,
        d.any(("new", "old", "clean")),
        total - some,
    )


def taller_and_shorter(d: Draw) -> Pair:
    other, height, more = d.others()[0], 10 * d.between(14, 17), d.between(3, 9)
    return pair(
        f"{other} is {height} cm tall. {d.name} is {more} cm taller than {other}, and also @ than {other}. "
        f"How tall is {d.name}?",
        "shorter",
        d.any(("younger", "older", "faster")),
        height + more,
    )


def bought_nothing(d: Draw) -> Pair:
    count, price = d.several(2, 2, 9)
    return pair(
        f"{d.name} bought nothing at all @. Today {d.name} bought {count} {d.any(_THINGS)} "
        f"for ${price} each. How much did they cost in total?",
        "today",
        "yesterday",
        count * price,
    )


def wrong_total(d: Draw) -> Pair:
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
    length, width = d.spread(7, 16), d.between(3, 6)
    return pair(
        f"A rectangle is {length} m long and {width} m wide, and its area is @ square metres. "
        "What is its perimeter?",
        length * width + d.any((-8, -6, 6, 8, 10)),
        length * width,
        2 * (length + width),
    )


def wrong_birthday(d: Draw) -> Pair:
    born, age, later = d.between(1960, 1985), d.between(18, 30), d.any((50, 60, 70))
    return pair(
        f"{d.name} was born in {born} and turned {age} in @. In which year does {d.name} turn {later}?",
        born + age + d.any((-8, -6, -5, 5, 6, 8)),
        born + age,
        born + later,
    )


def circular_order(d: Draw) -> Pair:
    (second, third), more = d.others(), d.any(("taller", "older", "heavier"))
    return pair(
        f"{d.name} is {more} than {second}, {second} is {more} than {third}, and @. "
        f"How many of them are {more} than {third}?",
        f"{third} is {more} than {d.name}",
        f"{d.name} is {more} than {third}",
        2,
    )


def wrong_distance(d: Draw) -> Pair:
    speed, (hours, asked) = 5 * d.spread(8, 17), d.several(2, 2, 6)
    return pair(
        f"A train runs at a constant {speed} km/h and covers @ km in {hours} hours. "
        f"How far does it go in {asked} hours?",
        speed * hours + d.any((-30, -20, 30, 50)),
        speed * hours,
        speed * asked,
    )


def odd_multiple(d: Draw) -> Pair:
    factor = d.any((6, 8, 12))
    number = factor * d.between(3, 9)
    return pair(
        f"{d.name} picks an @ number between {number - d.between(2, 4)} and {number + d.between(2, 4)} "
        f"that is a multiple of {factor}. Which number is it?",
        "odd",
        "even",
        number,
    )


EASY: tuple[Family, ...] = (two_ages, empty_box, no_sibling, all_but_some, taller_and_shorter, bought_nothing)
HARD: tuple[Family, ...] = (
    wrong_total,
    wrong_area,
    wrong_birthday,
    circular_order,
    wrong_distance,
    odd_multiple,
)
