"""Scripted agents for puzzles, mazes and facts. They read only the prompt and share no code with knowdo."""

import random
import re
from functools import cache
from itertools import permutations


def shortest(start, done, moves):
    found, queue = {start: ()}, [start]
    for state in queue:
        if done(state):
            return found[state]
        for name, after in moves(state):
            if after not in found:
                found[after] = (*found[state], name)
                queue.append(after)
    return None


def hanoi(rule, text):
    piles = re.findall(r"^(\w+): ([\d ]+|empty)$", text, re.M)
    names, goal = [name for name, _ in piles], re.search(r"Bring every \w+ to (\w+)", text)[1]

    def moves(state):
        for a, b in permutations(range(3), 2):
            allowed = "may only go" not in rule or f"from {names[a]} to {names[b]}" in rule
            if allowed and state[a] and (not state[b] or state[b][-1] > state[a][-1]):
                after = list(state)
                after[a], after[b] = state[a][:-1], state[b] + state[a][-1:]
                yield f"{names[a]} to {names[b]}", tuple(after)

    start = tuple(tuple(map(int, re.findall(r"\d", pile))) for _, pile in piles)
    return start, lambda state: not any(p for n, p in zip(names, state, strict=True) if n != goal), moves


def maze(rule, text):
    me, end, wall = re.search(r'from (.) to (.),.*never on "(.)"', rule).groups()
    rows = [line.split() for line in re.findall(r"^(?:\S )+\S$", text, re.M)]
    cells = {(r, c): mark for r, row in enumerate(rows) for c, mark in enumerate(row)}
    names = {way: name for name, way in re.findall(r"(\w+) goes (\w+)", rule)}

    def moves(cell):
        for way, (r, c) in {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}.items():
            after = cell[0] + r, cell[1] + c
            after = tuple(one % len(rows) for one in after) if "opposite edge" in rule else after
            if cells.get(after, wall) != wall:
                yield names.get(way, way), after

    return next(cell for cell in cells if cells[cell] == me), lambda cell: cells[cell] == end, moves


def addition(rule, text):
    base = int(re.search(r"base (\d+)", rule)[1])
    digits = "".join(re.findall(r"(\w) is \d", rule)) or "0123456789"

    def spelt(number):
        return (spelt(number // base) if number >= base else "") + digits[number % base]

    terms = [[digits.index(mark) for mark in term] for term in text.splitlines()[0].split(" + ")]
    steps, carry = [], 0
    for a, b in reversed([*zip(*terms, strict=True)]):
        steps.append(f"{spelt(a)} + {spelt(b)} + {spelt(carry)} = {spelt(a + b + carry)}")
        carry = (a + b + carry) // base
    return steps, spelt(sum(int("".join(map(str, term)), base) for term in terms))


@cache
def solved(rule, text):
    """The steps and the answer."""
    if rule.startswith("Add"):
        return addition(rule, text)
    steps = shortest(*(maze if "Walk" in rule else hanoi)(rule, text))
    return steps, ", ".join(steps or ())


def is_next(rule, text, done, step):
    if rule.startswith("Add"):
        return solved(rule, text)[0][len(done)] == step
    state, finished, moves = (maze if "Walk" in rule else hanoi)(rule, text)
    for name in (*done, step):
        if (state := dict(moves(state)).get(name)) is None:
            return False
    return len(shortest(state, finished, moves)) == len(solved(rule, text)[0]) - len(done) - 1


def is_novel(rule):
    return bool(re.search(r"Crates|a map|a letter|may only go|opposite edge|base [6-9]", rule))


def puzzler(fails=lambda size, novel, tokens: 0, ignorant=lambda size, novel: 0, slip=0.0, seed=0):
    """It fails, and is ignorant, at rates that go by the puzzle. Any reply slips at the rate `slip`."""

    def answer(messages):
        rule, asked = messages[0]["content"], messages[-1]["content"]
        rng = random.Random(f"{seed}{rule}{asked}")
        if "Which holds" in asked:
            altered = bool(re.search("may only go|opposite edge|base [6-9]", rule))
            usual_first = bool(re.search(r"^1\. .*(at once|never of use|reaches 10)", asked, re.M))
            return f"Choice: {1 if usual_first != altered else 2}"
        text = re.split(r"\n(?:End with|Write a step|Steps so far|A friend)", asked)[0]
        steps, final = solved(rule, text)
        lost = random.Random(f"{seed}{rule}{text}").random() < ignorant(len(steps), is_novel(rule))
        if not (done := re.search(r"(?:so far|has done): (.*)\.\n", asked)):
            failing = fails(len(steps), is_novel(rule), len(asked) / 4)
            return (
                "Answer: nothing"
                if lost or rng.random() < slip or rng.random() < failing
                else f"Answer: {final}"
            )
        options, before = (
            re.findall(r'"([^"]+)"', asked)[:2],
            [one for one in done[1].split("; ") if one != "none"],
        )
        (right,) = [at for at, option in enumerate(options) if is_next(rule, text, before, option)]
        return f"Next: {rng.choice(options) if lost else options[right - (rng.random() < slip)]}"

    return answer


def truth(text, question):
    """What all the text's sentences together say of a two-fact question."""
    if rule := re.match(r"By the rule that whoever is both (\w+) and (\w+) is .*, (\w+ \w+) must", question):
        return all(f"{rule[3]} is {trait}." in text for trait in rule.group(1, 2))
    if placed := re.match(r"(\w+ \w+) is in a room with a (.*)\.", question):
        rooms = re.findall(rf"{placed[1]} is in the ([a-z ]+)\.", text)
        return any(f"The {room} has a {placed[2]}." in text for room in rooms)
    more, order, less = re.match(r"(\w+ \w+) is (\w+) than (\w+ \w+)\.", question).groups()
    links = re.findall(rf"(\w+ \w+) is {order} than (\w+ \w+)\.", text)
    return bool(shortest(more, less.__eq__, lambda one: [(b, b) for a, b in links if a == one]))


def reader(fails=lambda size, novel, tokens: 0, forgets=lambda tokens: 0, seed=0):
    """Where it fails it answers wrongly, and where it forgets it guesses throughout."""

    def answer(messages):
        text, _, asked = messages[-1]["content"].rpartition("\n\n")
        rng, question = random.Random(f"{seed}{text}{asked}"), asked.splitlines()[0]
        lost = random.Random(f"{seed}{text}").random() < forgets(len(text) / 4)
        if question.startswith("True or false? "):
            said = truth(text, question[15:]) != (rng.random() < fails(1, False, len(text) / 4))
            return f"Answer: {rng.random() < 0.5 if lost else said}"
        options = re.findall(r'"Answer: ([^"]+)"', asked)
        who = re.search(r"(?:Is|was|describes) ([A-Z]\w+ [A-Z]\w+)|(?:of|Has) the (\w+ \w+)", question)
        if who:
            stated = [rf"{who[1] or who[2]} (?:is|is in the|has a) {one}\b" for one in options]
        else:
            stated = [rf"{one} is \w+ than {other}\." for one, other in (options, options[::-1])]
        (right,) = [one for one, pattern in zip(options, stated, strict=True) if re.search(pattern, text)]
        return f"Answer: {rng.choice(options) if lost else right}"

    return answer


def walk(messages):
    """The squares of a shortest way through a maze of the trace-length probe."""
    side = int(re.search(r"a1 to [a-z](\d+)", messages[0]["content"])[1])
    walls, start, goal = (line.split(": ")[1] for line in messages[-1]["content"].splitlines())

    def moves(square):
        x, y = ord(square[0]) - 96, int(square[1:])
        near = ((x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1))
        names = (f"{chr(a + 96)}{b}" for a, b in near if 1 <= a <= side and 1 <= b <= side)
        return [(name, name) for name in names if name not in walls.split()]

    return [start, *shortest(start, goal.__eq__, moves)]
