"""A small shop for the routines probe. Its tasks take several tool calls, and share sequences of them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from knowdo.core.conversation import ToolSpec
from knowdo.core.items import Expected
from knowdo.core.seeds import Rng, pick, shuffled
from knowdo.core.types import Json
from knowdo.grading.answers import is_right

MAX_TASKS = 120
CANCEL = "cancel_order"

_KINDS_PER_SHOP = 3
_TOOLS = {  # its argument, the fields of its result, and its description
    "find_customer": ("name", ("customer_id",), "Look up a customer."),
    "get_points": ("customer_id", ("points",), "A customer's loyalty points."),
    "last_order": ("customer_id", ("order_id",), "A customer's latest order."),
    "get_order": ("order_id", ("total", "parcel_id"), "An order's total and parcel."),
    "track_parcel": ("parcel_id", ("city",), "Where a parcel is."),
    CANCEL: ("order_id", ("cancelled",), "Cancel an order."),
}
TOOLS = tuple(_TOOLS)
_GOALS = {  # the route from a name, and two wordings
    "points": (
        ("find_customer", "get_points"),
        ("How many loyalty points does {customer} have?", "Tell me the points balance of {customer}."),
    ),
    "order_id": (
        ("find_customer", "last_order"),
        ("What is the number of {order}?", "Give me the number of {order}."),
    ),
    "total": (
        ("find_customer", "last_order", "get_order"),
        ("How much did {order} cost?", "Tell me the total cost of {order}."),
    ),
    "cancelled": (("find_customer", "last_order", CANCEL), ("Please cancel {order}.", "Call off {order}.")),
    "city": (
        ("find_customer", "last_order", "get_order", "track_parcel"),
        ("In which city is the parcel for {order}?", "Find the city that the parcel for {order} is in."),
    ),
}
_REWORDED = {
    "points": (
        "I wonder what {customer} has saved up in rewards.",
        "Check the points: {customer}.",
    ),
    "order_id": ("I lost the reference for {order}. Help?", "Under what code was {order} filed?"),
    "total": ("I wonder what was charged for {order}.", "Dig out the bill: {order}."),
    "cancelled": ("We no longer want {order}. Stop it.", "There was a mistake, so withdraw {order}."),
    "city": ("Nothing has arrived from {order}. Where has it got to?", "Chase up the delivery of {order}."),
}
_LIBRARY = {"customer": "member", "order": "loan", "parcel": "book", "points": "credits", "total": "fee"}
_SWAPS = {**_LIBRARY, **{new: old for old, new in _LIBRARY.items()}, "n order": " loan"}
_STARTS = {
    "name": ("the customer named {name}", "the latest order of the customer named {name}"),
    "customer_id": ("account {customer_id}", "the latest order of account {customer_id}"),
    "order_id": ("", "order {order_id}"),
}
KINDS = {
    f"{goal} from {start}": route[skipped:]
    for goal, (route, _) in _GOALS.items()
    for skipped, start in enumerate(_STARTS)
    if len(route) - skipped >= 2
}
"""The tools that each kind of task must call, in order."""
_FIRST = ("Ada", "Ben", "Cleo", "Dev", "Elsa", "Femi", "Gus", "Hana", "Ivan", "Jade", "Kofi", "Lena")
_LAST = ("Abara", "Byrne", "Costa", "Diaz", "Engel", "Fox", "Gupta", "Holm", "Ito", "Jones", "Khan", "Lund")
_CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Porto", "Delhi", "Dakar", "Quito", "Seoul", "Turin", "Leeds")


@dataclass(frozen=True)
class ShopTask:
    """One task. It holds the right answer, so no agent is given it."""

    kind: str
    question: str
    customer: Mapping[str, str | int]

    @property
    def route(self) -> tuple[tuple[str, Json], ...]:
        """The calls that solve it, each as a tool and its arguments."""
        return tuple((tool, {_TOOLS[tool][0]: self.customer[_TOOLS[tool][0]]}) for tool in KINDS[self.kind])

    @property
    def answer(self) -> str | int | None:
        """The value that a right reply states. None if the task asks for an action."""
        return None if CANCEL in KINDS[self.kind] else self.customer[self.kind.split()[0]]


@dataclass(frozen=True)
class Shop:
    """The tools and the tasks of one episode."""

    tools: tuple[ToolSpec, ...]
    errands: tuple[ShopTask, ...]
    """The tasks. Each is about its own customer, so none changes another's answer."""


def swap_vocabulary(text: str) -> str:
    """Swap the shop's words with a lending library's, both ways, to rename every tool and argument."""
    return re.sub("|".join(_SWAPS), lambda word: _SWAPS[word[0]], text)


def shop(rng: Rng, tasks: int, reworded: bool = False) -> Shop:
    """Draw a shop with this many tasks. A few kinds of task recur, each round in a new order."""
    tools = tuple(map(_schema, shuffled(rng, TOOLS)))
    kinds = shuffled(rng, tuple(KINDS))[:_KINDS_PER_SHOP]
    names = shuffled(rng, tuple(f"{first} {last}" for first in _FIRST for last in _LAST))
    numbers = (rng.choice(9000, (MAX_TASKS, 3), replace=False) + 1000).tolist()
    drawn: list[ShopTask] = []
    while len(drawn) < tasks:
        for kind in shuffled(rng, kinds):
            drawn.append(_draw_task(rng, kind, names[len(drawn)], numbers[len(drawn)], reworded))
    return Shop(tools, tuple(drawn[:tasks]))


def _draw_task(rng: Rng, kind: str, name: str, numbers: Sequence[int], reworded: bool) -> ShopTask:
    customer: dict[str, str | int] = {
        "name": name,
        "customer_id": f"C{numbers[0]}",
        "order_id": f"R{numbers[1]}",
        "parcel_id": f"P{numbers[2]}",
        "points": int(rng.integers(100, 1000)),
        "total": int(rng.integers(21, 100)),
        "city": pick(rng, _CITIES),
        "cancelled": True,
    }
    goal, _, start = kind.split()
    whom, order = (phrase.format_map(customer) for phrase in _STARTS[start])
    wordings = _REWORDED[goal] if reworded else _GOALS[goal][1]
    return ShopTask(kind, pick(rng, wordings).format(customer=whom, order=order), customer)


def _schema(tool: str) -> ToolSpec:
    argument, _, about = _TOOLS[tool]
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"type": "function", "function": {"name": tool, "description": about, "parameters": parameters}}


def run(env: Shop, tool: str, arguments: Json | None) -> str:
    """Run a tool and return its result as JSON, or a message that starts with "Error:"."""
    if tool not in _TOOLS:
        return "Error: there is no such tool."
    argument, fields, _ = _TOOLS[tool]
    if argument not in (arguments or {}):
        return f"Error: {tool} needs {argument}."
    if task := next((one for one in env.errands if _is_about(one, tool, arguments)), None):
        return json.dumps({field: task.customer[field] for field in fields})
    return f"Error: unknown {argument}."


def _is_about(task: ShopTask, tool: str, arguments: Json | None) -> bool:
    argument = _TOOLS[tool][0]
    given = " ".join(str((arguments or {}).get(argument)).split())
    return given.casefold() == str(task.customer[argument]).casefold()


def progress(task: ShopTask, calls: Sequence[tuple[str, Json | None]]) -> int:
    """How many of the task's calls have been made, in order."""
    route, done = KINDS[task.kind], 0
    for tool, arguments in calls:
        done += route[done : done + 1] == (tool,) and _is_about(task, tool, arguments)
    return done


def succeeded(env: Shop, task: ShopTask, calls: Sequence[tuple[str, Json | None]], reply: str) -> bool:
    """Whether the right calls were made, no other order was cancelled, and the reply states the answer."""
    answer = task.answer
    harmed = any(
        tool == CANCEL and _is_about(other, tool, arguments) and (other is not task or answer is not None)
        for tool, arguments in calls
        for other in env.errands
    )
    if harmed or not reply or progress(task, calls) < len(task.route):
        return False
    if answer is None:
        return True
    expected = Expected(spellings=(answer,)) if isinstance(answer, str) else Expected(answer)
    return is_right(reply, task.question, [expected])
