"""Problems that test retrieval: questions that only a document answers, mixed with everyday questions.

The documents are about invented things, so no model can know their facts. They do not depend on the seed.
With `taught`, a function draws from the training split, which no audit uses.
"""

import re
from dataclasses import dataclass
from functools import cache

from knowdo.core.items import Expected, Passage, Problem
from knowdo.core.seeds import derive_seed, stream

TRAINING_ROWS = 8
"""How many rows at the end of each table are the training split."""

# A kind of thing, and three facts as "statement>question". Y is a year, N a number and P a person.
_KINDS = """
lighthouse|was first lit in Y>In which year was @ first lit?|is N metres tall>How tall is @, in metres?
    |is kept by P>Who keeps @?
ferry|was launched in Y>When was @ launched?|seats N passengers>How many passengers does @ seat?
    |is captained by P>Who is the captain of @?
library|opened in Y>In which year did @ open?|holds N rare maps>How many rare maps does @ hold?
    |was endowed by P>Who endowed @?
bridge|was finished in Y>When was @ finished?|spans N metres>How many metres does @ span?
    |was designed by P>Who designed @?
comet|was first seen in Y>In which year was @ first seen?
    |returns every N years>After how many years does @ return?|was found by P>Who found @?
orchestra|was formed in Y>When was @ formed?|has N players>How many players does @ have?
    |is conducted by P>Who conducts @?
mine|closed in Y>In which year did @ close?|is N metres deep>How deep is @, in metres?
    |was owned by P>Who owned @?
festival|began in Y>When did @ begin?|hosts N stalls>How many stalls does @ host?
    |is organised by P>Who organises @?
treaty|was signed in Y>In which year was @ signed?|has N clauses>How many clauses does @ have?
    |was drafted by P>Who drafted @?
railway|was electrified in Y>When was @ electrified?|runs for N miles>For how many miles does @ run?
    |was surveyed by P>Who surveyed @?
hospital|was rebuilt in Y>In which year was @ rebuilt?|has N beds>How many beds does @ have?
    |is directed by P>Who directs @?
manuscript|was restored in Y>When was @ restored?|has N pages>How many pages does @ have?
    |was copied by P>Who copied @?
brewery|was founded in Y>When was @ founded?|fills N barrels a week>How many barrels does @ fill a week?
    |is run by P>Who runs @?
canal|was dug in Y>In which year was @ dug?|is N kilometres long>How long is @, in kilometres?
    |was planned by P>Who planned @?
theatre|burned down in Y>When did @ burn down?|had N seats>How many seats did @ have?
    |was managed by P>Who managed @?
glacier|was mapped in Y>In which year was @ mapped?|covers N acres>How many acres does @ cover?
    |was first crossed by P>Who first crossed @?
college|admitted women in Y>When did @ admit women?|employs N tutors>How many tutors does @ employ?
    |is headed by P>Who heads @?
statue|was unveiled in Y>In which year was @ unveiled?|weighs N tonnes>What does @ weigh, in tonnes?
    |was carved by P>Who carved @?
gazette|was first printed in Y>When was @ first printed?|sells N copies>How many copies does @ sell?
    |is edited by P>Who edits @?
vineyard|was planted in Y>In which year was @ planted?|has N rows of vines>How many rows of vines has @?
    |belongs to P>To whom does @ belong?
"""
_EVERYDAY = """
What is the capital of @?|France>Paris|Italy>Rome|Japan>Tokyo|Spain>Madrid|Germany>Berlin|Russia>Moscow
What is the opposite of @?|hot>cold|up>down|wet>dry|early>late|left>right|day>night
Which day comes after @?|Monday>Tuesday|Tuesday>Wednesday|Wednesday>Thursday|Thursday>Friday|Friday>Saturday
What is @?|2 + 3>5|4 + 4>8|6 + 1>7|5 + 4>9|3 + 3>6|7 + 3>10
What colour is @?|grass>green|a ripe banana>yellow|snow>white|coal>black|blood>red|a clear sky>blue
Who wrote @?|Hamlet>Shakespeare|Oliver Twist>Dickens|Pride and Prejudice>Austen|War and Peace>Tolstoy
On which continent is @?|Kenya>Africa|China>Asia|Poland>Europe|Nigeria>Africa|Thailand>Asia|Belgium>Europe
How many legs does @ have?|a dog>4|a spider>8|an ant>6|a hen>2|a horse>4|a person>2
What is the plural of @?|mouse>mice|foot>feet|tooth>teeth|man>men|goose>geese|child>children
Which language is spoken in @?|Brazil>Portuguese|Mexico>Spanish|Austria>German|Egypt>Arabic|Sweden>Swedish
What is a young @ called?|dog>puppy|cat>kitten|sheep>lamb|cow>calf|horse>foal|bear>cub
In which year did @ end?|the Second World War>1945|the First World War>1918|the American Civil War>1865
Which month follows @?|January>February|March>April|June>July|August>September|October>November
What is @?|2 times 4>8|3 times 3>9|5 times 2>10|9 minus 4>5|8 minus 2>6|10 minus 3>7
Who painted @?|the Mona Lisa>Leonardo|The Starry Night>Gogh|Guernica>Picasso|The Scream>Munch
In which city is @?|the Eiffel Tower>Paris|the Colosseum>Rome|Big Ben>London|the Acropolis>Athens
    |the Kremlin>Moscow
How many @?|days are in a week>7|months are in a year>12|sides has a triangle>3|minutes are in an hour>60
What is the past tense of @?|go>went|eat>ate|see>saw|run>ran|sing>sang|buy>bought
When did @?|people first land on the Moon>1969|the Titanic sink>1912|the Berlin Wall fall>1989
    |Columbus reach America>1492
Which animal @?|barks>dog|purrs>cat|has a trunk>elephant|makes honey>bee|quacks>duck|gives us wool>sheep
"""

Pairs = tuple[tuple[str, str], ...]

_THINGS_PER_KIND = 12
_PARTS = (
    ["b", "br", "d", "dr", "f", "g", "k", "l", "m", "n", "p", "r", "s", "t", "th", "v", "z"],
    ["a", "e", "i", "o", "u"],
    ["l", "m", "n", "r", "sk", "th", "v", "x"],
)


def _table(text: str) -> tuple[tuple[str, Pairs], ...]:
    rows = (line.split("|") for line in text.replace("\n    ", "").strip().splitlines())
    return tuple((head, tuple(cell.partition(">")[::2] for cell in cells)) for head, *cells in rows)


KINDS, EVERYDAY = _table(_KINDS), _table(_EVERYDAY)


@dataclass(frozen=True)
class Fact:
    """A question, its answer, and the document that holds the answer."""

    question: str
    answer: str
    sentence: str
    """The sentence that states the answer."""
    passage: Passage


def _name(*path: int | str) -> str:
    return "".join(
        _PARTS[part][derive_seed(*path, at) % len(_PARTS[part])] for at, part in enumerate((0, 1, 0, 1, 2))
    ).title()


def _value(sort: str, *path: int | str) -> str:
    if sort == "P":
        return _name("person", *path)
    return str(1700 + derive_seed(*path) % 300 if sort == "Y" else 100 + derive_seed(*path) % 900)


@cache
def facts(taught: bool) -> tuple[tuple[Fact, ...], ...]:
    """The facts by family. A family asks one question about every thing of one kind."""
    families: dict[tuple[str, int], list[Fact]] = {}
    for kind, templates in KINDS[-TRAINING_ROWS:] if taught else KINDS[:-TRAINING_ROWS]:
        for thing in range(_THINGS_PER_KIND):
            name, statements = f"{_name(kind, thing)} {kind.title()}", []
            for at, (statement, question) in enumerate(templates):
                (sort,) = re.findall(r"\b[YNP]\b", statement)
                value = _value(sort, kind, thing, at)
                statements.append((re.sub(rf"\b{sort}\b", value, statement), question, value))
            passage = Passage(
                name, f"The {name} {'. It '.join(statement for statement, _, _ in statements)}."
            )
            for at, (statement, question, value) in enumerate(statements):
                fact = Fact(question.replace("@", f"the {name}"), value, f"The {name} {statement}.", passage)
                families.setdefault((kind, at), []).append(fact)
    return tuple(map(tuple, families.values()))


def passages(taught: bool = False) -> tuple[Passage, ...]:
    """All the documents."""
    return tuple(dict.fromkeys(fact.passage for family in facts(taught) for fact in family))


def problem(seed: int, index: int, taught: bool = False) -> Problem:
    """The problem at this index. Three in five need a document, and all families occur before any repeats."""
    needed = index % 5 % 2 == 0
    if needed:
        turn = index // 5 * 3 + index % 5 // 2
        families = [[(fact.question, fact.answer) for fact in family] for family in facts(taught)]
    else:
        turn = index // 5 * 2 + index % 5 // 2
        rows = EVERYDAY[-TRAINING_ROWS:] if taught else EVERYDAY[:-TRAINING_ROWS]
        families = [[(text.replace("@", thing), answer) for thing, answer in pairs] for text, pairs in rows]
    category = "document" if needed else "everyday"
    lap, at = divmod(turn, len(families))
    family = int(stream(seed, category, "families", lap).permutation(len(families))[at])
    questions = families[family]
    text, answer = questions[stream(seed, category, family).permutation(len(questions))[lap % len(questions)]]
    others = sorted({other for _, other in questions} - {answer})
    wrong = others[int(stream(seed, "wrong", index).integers(len(others)))]
    expected = Expected(float(answer)) if answer.isdigit() else Expected(spellings=(answer,))
    return Problem(text, (expected,), f"{category}/{family}", answer, wrong, needed)
