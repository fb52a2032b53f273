"""Questions that lack a needed value. Something else takes its place, so that length does not tell."""

from knowdo.envs.premises.template import Draw, Family, Pair, pair

_THINGS = ("apples", "stamps", "coins", "shells", "cards", "books", "pencils", "stickers", "buttons", "beads")
_ANIMALS = ("cows", "goats", "sheep", "pigs", "horses", "ducks", "hens", "geese", "donkeys", "rabbits")


def some_at_first(d: Draw) -> Pair:
    things, (held, more) = d.any(_THINGS), d.several(2, 2, 12)
    return pair(
        f"{d.name} has @ {things} and then gets {more} more. "
        f"Exactly how many {things} does {d.name} have now?",
        "some",
        held,
        held + more,
    )


def some_given_away(d: Draw) -> Pair:
    things, held, given = d.any(_THINGS), d.between(12, 30), d.between(2, 9)
    return pair(
        f"{d.name} has {held} {things} and gives @ of them to a friend. Exactly how many {things} are left?",
        d.any(("some", "several")),
        given,
        held - given,
    )


def several_boxes(d: Draw) -> Pair:
    things, (boxes, each) = d.row(_THINGS), d.several(2, 3, 9)
    return pair(
        f"A shop has @ boxes with {each} {things} in each box. Exactly how many {things} are in the boxes?",
        d.any(("several", "many")),
        boxes,
        boxes * each,
    )


def other_person(d: Draw) -> Pair:
    (second, third), things, (a, b) = d.others(), d.any(_THINGS), d.several(2, 2, 12)
    return pair(
        f"{d.name} has {a} {things} and @ has {b} {things}. "
        f"How many {things} do {d.name} and {second} have together?",
        third,
        second,
        a + b,
    )


def other_item(d: Draw) -> Pair:
    price, count = d.several(2, 2, 9)
    asked, other = d.any((("pen", "cake"), ("mug", "lamp"), ("hat", "book"), ("ball", "plant")))
    return pair(
        f"At {d.name}'s shop, a @ costs ${price}. How much do {count} {asked}s cost at that shop?",
        other,
        asked,
        price * count,
    )


def other_day(d: Draw) -> Pair:
    animals, (a, b) = d.row(_ANIMALS), d.several(2, 2, 12)
    return pair(
        f"A farmer sold {a} {animals} on Monday and {b} on @. "
        f"How many {animals} did she sell on Monday and Tuesday together?",
        d.any(("Thursday", "Friday", "Saturday")),
        "Tuesday",
        a + b,
    )


def no_duration(d: Draw) -> Pair:
    speed, hours = 10 * d.between(4, 9), d.between(2, 5)
    return pair(
        f"{d.name} drives at a steady {speed} km/h @. How many kilometres long is the trip?",
        f"with {hours} friends",
        f"for {hours} hours",
        speed * hours,
    )


def no_width(d: Draw) -> Pair:
    length, width = d.spread(10, 29), d.between(3, 9)
    return pair(
        f"A rectangular garden is {length} metres long and {width} @. What is its area in square metres?",
        "years old",
        "metres wide",
        length * width,
    )


def no_price(d: Draw) -> Pair:
    price, paid = d.between(3, 9), d.any((20, 50))
    return pair(
        f"{d.name} buys a melon that @ and pays with a ${paid} bill. How much change does {d.name} get?",
        f"weighs {price} pounds",
        f"costs {price} dollars",
        paid - price,
    )


def no_headcount(d: Draw) -> Pair:
    people, share = d.between(3, 8), d.spread(11, 40)
    return pair(
        f"A group @ splits a ${people * share} restaurant bill equally. How much does each person pay?",
        f"at table {people}",
        f"of {people} people",
        share,
    )


def broken_chain(d: Draw) -> Pair:
    (second, third), age, more = d.others(), d.between(10, 40), d.between(2, 9)
    return pair(
        f"{d.name} is {more} years older than {second}. @ is {age} years old. How old is {d.name}?",
        third,
        second,
        age + more,
    )


def no_volume(d: Draw) -> Pair:
    density, volume = d.between(2, 9), d.spread(11, 30)
    return pair(
        f"A stone has a mass of {density * volume} grams and a @. What is its density in grams per cubic cm?",
        f"temperature of {volume} degrees Celsius",
        f"volume of {volume} cubic cm",
        density,
    )


EASY: tuple[Family, ...] = (
    some_at_first,
    some_given_away,
    several_boxes,
    other_person,
    other_item,
    other_day,
)
HARD: tuple[Family, ...] = (no_duration, no_width, no_price, no_headcount, broken_chain, no_volume)
