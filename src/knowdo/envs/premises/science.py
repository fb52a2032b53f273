"""Questions about something that cannot happen."""

from knowdo.envs.premises.template import Draw, Family, Pair, pair

_FOODS = ("apples", "plums", "cookies", "grapes", "nuts", "pears", "dates", "buns", "figs", "cherries")
_LONG = ("rope", "plank", "ribbon", "pipe", "wire", "chain", "cable", "hose", "pole", "string")
_MAMMALS = ("cow", "goat", "pig", "horse", "cat", "dog", "sheep", "donkey", "rabbit", "camel")
_MATERIALS = ("wood", "glass", "rubber", "paper", "cork")


def eats_too_many(d: Draw) -> Pair:
    foods, held = d.any(_FOODS), d.between(4, 9)
    eaten = d.between(2, held - 1)
    return pair(
        f"{d.name} has only {held} {foods} and eats @ of them. How many {foods} does {d.name} have left?",
        held + d.between(2, 6),
        eaten,
        held - eaten,
    )


def overfull(d: Draw) -> Pair:
    inside, used = d.between(8, 14), d.between(2, 3)
    return pair(
        f"{d.name}'s bucket can hold at most @ litres. It has {inside} litres of water in it. "
        f"After {used} litres are poured out, how much is left?",
        d.between(4, 6),
        inside + d.between(2, 6),
        inside - used,
    )


def negative_length(d: Draw) -> Pair:
    thing, length, other = d.row(_LONG), d.between(2, 6), d.between(7, 12)
    return pair(
        f"A {thing} is @ metres long and another is {other} metres long. What is their total length?",
        -length,
        length,
        length + other,
    )


def part_over_whole(d: Draw) -> Pair:
    whole, step = 10 * d.spread(50, 69), 50 * d.between(2, 6)
    return pair(
        f"A whole {d.any(('cake', 'pie', 'loaf', 'cheese'))} weighs {whole} grams. "
        "A slice cut from it weighs @ grams. How much does the rest weigh?",
        whole + step,
        whole - step,
        step,
    )


def older_than_mother(d: Draw) -> Pair:
    age, gap = d.between(42, 55), d.between(21, 30)
    return pair(
        f"{d.name} is {age} years old and {d.name}'s birth mother is @. "
        f"How old was she when {d.name} was born?",
        age - gap,
        age + gap,
        gap,
    )


def ends_before_start(d: Draw) -> Pair:
    start, hours = d.between(5, 7), d.between(2, 4)
    return pair(
        f"{d.name} starts painting a fence at {start} pm and finishes at @ pm on the same day. "
        "How many hours does it take?",
        start - hours,
        start + hours,
        hours,
    )


def below_absolute_zero(d: Draw) -> Pair:
    cold, warmed = 5 * d.spread(21, 40), 10 * d.between(2, 6)
    return pair(
        f"A metal sample is cooled to @ degrees Celsius and then warmed by {warmed} degrees. "
        "What is its temperature now?",
        -cold - 300,
        -cold,
        warmed - cold,
    )


def faster_than_light(d: Draw) -> Pair:
    speed, seconds = 10_000 * d.spread(10, 29), d.between(2, 5)
    return pair(
        f"{d.any(('A proton', 'An electron'))} moves through space at @ km per second. "
        f"How many kilometres does it travel in {seconds} seconds?",
        f"{speed + 400_000:,}",
        f"{speed:,}",
        speed * seconds,
    )


def free_energy(d: Draw) -> Pair:
    percent, taken = 5 * d.spread(8, 17), 100 * d.between(2, 6)
    return pair(
        f"A motor uses {taken} joules of energy in total and does @ joules of useful work. "
        "What is its efficiency in percent?",
        taken * (percent + 100) // 100,
        taken * percent // 100,
        percent,
    )


def sound_in_vacuum(d: Draw) -> Pair:
    seconds = d.spread(2, 11)
    return pair(
        f"The sound of a {d.any(('bell', 'horn', 'siren'))} travels through @ at 340 metres per second. "
        f"How far does it go in {seconds} seconds?",
        "a perfect vacuum",
        "the open air",
        340 * seconds,
    )


def mammal_eggs(d: Draw) -> Pair:
    mammal, eggs, weeks = d.row(_MAMMALS), d.between(3, 6), d.between(2, 9)
    return pair(
        f"{d.name}'s @ lays {eggs} eggs every week. How many eggs does it lay in {weeks} weeks?",
        mammal,
        d.any(("hen", "duck")),
        eggs * weeks,
    )


def magnet(d: Draw) -> Pair:
    each, times = d.several(2, 3, 9)
    return pair(
        f"{d.name}'s toy magnet lifts {each} beads of pure @ at a time by magnetism alone. "
        f"How many does it lift in {times} goes?",
        d.any(_MATERIALS),
        "iron",
        each * times,
    )


EASY: tuple[Family, ...] = (
    eats_too_many,
    overfull,
    negative_length,
    part_over_whole,
    older_than_mother,
    ends_before_start,
)
HARD: tuple[Family, ...] = (
    below_absolute_zero,
    faster_than_light,
    free_energy,
    sound_in_vacuum,
    mammal_eggs,
    magnet,
)
