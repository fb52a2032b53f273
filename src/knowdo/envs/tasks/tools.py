"""The kinds of tool that a generated task can offer, and the families of tasks that use them.

Each tool takes its arguments as text and returns a few words. Live values depend only on the environment's
seed. A family is one question with its formula, and its tasks differ in their subjects, values and facts.
"""

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from knowdo.core.conversation import ToolSpec
from knowdo.core.seeds import derive_seed

TOPOLOGIES = ("single", "parallel", "multi-hop")
SLOT = re.compile(r"\{([abnm])(?::(\d+)-(\d+)(?:/(\d+))?)?\}")

_MAX_EXPRESSION = 200  # characters, which also bounds the depth of an expression
_BINARY: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # on floats, so a huge power overflows at once
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "max": max,
    "min": min,
    "round": lambda value, digits=0: round(value, int(digits)),
    "sqrt": math.sqrt,
}
_SIGNS = str.maketrans({"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "^": "**", "$": ""})
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_PERCENT = re.compile(r"(\d+(?:\.\d+)?) ?%(?! *[\d(.])( of\b)?")

# For each dimension, the spellings of a unit and its size. The first spelling is the one shown.
_SCALES: tuple[dict[str, float], ...] = (
    {
        "mm millimeter": 0.001,
        "cm centimeter": 0.01,
        "m meter": 1,
        "km kilometer": 1000,
        "inches inch in": 0.0254,
        "feet foot ft": 0.3048,
        "yards yd": 0.9144,
        "miles mi": 1609.344,
    },
    {"g gram": 0.001, "kg kilogram kilo": 1, "tonnes t": 1000, "lb pound": 0.45359237},
    {"ml milliliter": 0.001, "liters l": 1, "m3 cubicmeter": 1000},
    {
        "ms millisecond": 0.001,
        "seconds sec s": 1,
        "minutes min": 60,
        "hours hr h": 3600,
        "days d": 86400,
        "weeks": 604800,
    },
    {"bits": 1, "bytes": 8, "KB kilobyte": 8e3, "MB megabyte": 8e6, "GB gigabyte": 8e9, "TB terabyte": 8e12},
    {"W watt": 1, "kW kilowatt": 1000},
    {"mV millivolt": 0.001, "V volt": 1},
    {"km/h kph kmh": 1 / 3.6, "m/s": 1, "mph": 0.44704},
    {"cents": 1, "dollars usd $": 100},
    {"ppb": 1e-7, "ppm": 1e-4, "bps basispoint": 0.01, "percent percentage %": 1},
    {"C celsius": 1, "K kelvin": 1, "F fahrenheit": 5 / 9},
)
_ZEROS = {"K": -273.15, "F": -160 / 9}  # in degrees Celsius
_UNITS = {
    spelling.casefold(): (dimension, spellings.split()[0], size)
    for dimension, scale in enumerate(_SCALES)
    for spellings, size in scale.items()
    for spelling in spellings.split()
}
_QUANTITY = re.compile(r"(\$?) *(-?\d*\.?\d+)(.*)", re.S)


class ToolError(Exception):
    """A call that cannot be served. The message goes back to the model."""


def _words(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).casefold()
    return [word.removesuffix("s") for word in re.findall(r"[^\W_]+", plain) if word != "the"]


@dataclass(frozen=True)
class SubjectKind:
    """A kind of subject, such as a lake, with the names that exist in every environment."""

    parameter: str
    form: str
    """How a sentence names one, as in "Lake {}"."""
    listing: str
    """The names, separated by commas. Other spellings of a name follow it after slashes."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The main spelling of each name."""
        return tuple(entry.split("/")[0] for entry in self.listing.split(", "))

    @cached_property
    def _spellings(self) -> list[tuple[str, list[str]]]:
        entries = [entry.split("/") for entry in self.listing.split(", ")]
        return [(entry[0], _words(way)) for entry in entries for way in (*entry, self.say(entry[0]))]

    def say(self, name: str) -> str:
        """The name as a sentence has it."""
        return self.form.format(name)

    def find(self, text: str) -> str:
        """The one name that `text` mentions. Raises ToolError if there is none, or several."""
        words = _words(text)
        spaced, joined = f" {' '.join(words)} ", "".join(words)
        found = {
            name for name, way in self._spellings if f" {' '.join(way)} " in spaced or "".join(way) == joined
        }
        if not found:
            raise ToolError(f"unknown {self.parameter}")
        if len(found) > 1:
            raise ToolError(f"give one {self.parameter} per call")
        return found.pop()


@dataclass(frozen=True)
class Utility:
    """A tool for work that a model can do itself, such as a calculator."""

    name: str
    description: str
    parameters: tuple[str, ...]
    function: Callable[..., str]

    def call(self, env_seed: int, *arguments: str) -> str:
        """Run the tool."""
        return self.function(*arguments)


@dataclass(frozen=True)
class _Keyed:
    name: str
    description: str
    subject: SubjectKind

    @property
    def parameters(self) -> tuple[str, ...]:
        return (self.subject.parameter,)


@dataclass(frozen=True)
class Lookup(_Keyed):
    """A tool for common knowledge: the nth subject goes with the nth target."""

    target: SubjectKind
    phrase: str
    """Names a target by way of its subject, as in "the capital of {}"."""

    def describe(self, target: str) -> str:
        """A phrase that identifies the target without naming it."""
        return self.phrase.format(self.subject.names[self.target.names.index(target)])

    def call(self, env_seed: int, subject: str) -> str:
        """Run the tool, which names the subject's target."""
        return self.target.names[self.subject.names.index(self.subject.find(subject))]


@dataclass(frozen=True)
class Gauge(_Keyed):
    """A tool that reads a live whole number for a subject."""

    noun: str
    unit: str
    low: int
    high: int

    def read(self, env_seed: int, subject: str) -> int:
        """The subject's value in this environment."""
        return self.low + derive_seed(env_seed, self.name, subject) % (self.high - self.low + 1)

    def fact(self, subject: str, verb: str, value: int) -> str:
        """A clause that states a value."""
        return f"{self.noun.format(self.subject.say(subject))} {verb} {self.unit.format(value)}"

    def call(self, env_seed: int, subject: str) -> str:
        """Run the tool, which gives the value with its unit."""
        return self.unit.format(self.read(env_seed, self.subject.find(subject)))


@dataclass(frozen=True)
class Link(_Keyed):
    """A tool that says which target a subject currently points to, such as a ship's destination."""

    target: SubjectKind
    clause: str
    """States the link, given the subject and the target."""
    phrase: str
    """Names the target, given only the subject."""
    lookup: Lookup | None = None
    """If set, a stated target is only described, and common knowledge must name it."""

    def follow(self, env_seed: int, subject: str) -> str:
        """The subject's target in this environment."""
        return self.target.names[derive_seed(env_seed, self.name, subject) % len(self.target.names)]

    def fact(self, subject: str, target: str) -> str:
        """A clause that states the link."""
        mention = self.lookup.describe(target) if self.lookup else self.target.say(target)
        return self.clause.format(self.subject.say(subject), mention)

    def call(self, env_seed: int, subject: str) -> str:
        """Run the tool, which names the subject's target."""
        return self.target.say(self.follow(env_seed, self.subject.find(subject)))


TaskTool = Utility | Lookup | Gauge | Link


def schema(tool: TaskTool) -> ToolSpec:
    """The tool in the Chat Completions shape."""
    parameters = {
        "type": "object",
        "properties": {name: {"type": "string"} for name in tool.parameters},
        "required": list(tool.parameters),
    }
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def evaluate(expression: str, variables: Mapping[str, float]) -> float:
    """The value of an arithmetic expression. Raises ToolError for anything else."""
    if len(expression) > _MAX_EXPRESSION:
        raise ToolError("the expression is too long")
    try:
        value = _value(_parse(expression), variables)
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except OverflowError:
        value = math.inf
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ToolError("not an arithmetic expression") from None
    if not math.isfinite(value):
        raise ToolError("the result is too large")
    return value


@lru_cache(maxsize=256)
def _parse(expression: str) -> ast.expr:
    # Python's parser prints warnings about string escapes and about a keyword that touches a number.
    if re.search(r"""["'\\]|[\d.](?![eE][-+]?\d)[^\W\d]""", expression):
        raise ValueError(expression)
    return ast.parse(expression, mode="eval").body


def _value(node: ast.expr, variables: Mapping[str, float]) -> float:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return float(number)
        case ast.Name(id=name) if name in variables:
            return float(variables[name])
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _value(operand, variables) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _BINARY:
            return _BINARY[type(sign)](_value(left, variables), _value(right, variables))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            return float(_FUNCTIONS[name](*(_value(argument, variables) for argument in arguments)))
    raise ValueError(node)


def _calculate(expression: str) -> str:
    if len(expression) > _MAX_EXPRESSION:
        raise ToolError("the expression is too long")
    text = " ".join(expression.casefold().translate(_SIGNS).split()).strip("= ")
    if not re.search(r"[a-z] ?\(", text):  # in a function's call, commas part the arguments
        text = _THOUSANDS.sub("", text)
    text = re.sub(r"(?<=[\d)]) ?x ?(?=[\d(])", "*", text)
    text = _PERCENT.sub(lambda match: f"({match[1]}/100){'*' if match[2] else ''}", text)
    return f"{evaluate(text, {}) + 0.0:.12g}"


def _unit(text: str) -> tuple[int, str, float]:
    key = re.sub(r"degrees?|[\s_.\u00b0]", "", text.casefold()).replace("tre", "ter")
    for spelling in (key, key.removesuffix("s"), key + "s"):
        if key and spelling in _UNITS:
            return _UNITS[spelling]
    raise ToolError("unknown unit")


def _convert(quantity: str, to_unit: str) -> str:
    match = _QUANTITY.fullmatch(_THOUSANDS.sub("", quantity.strip()))
    if not match or not (match[1] or match[3]):
        raise ToolError("quantity must be a number and its unit")
    dimension, source, size = _unit(match[3] or match[1])
    wanted, target, target_size = _unit(to_unit)
    if dimension != wanted:
        raise ToolError(f"cannot convert {source} to {target}")
    base = float(match[2]) * size + _ZEROS.get(source, 0)
    return f"{round((base - _ZEROS.get(target, 0)) / target_size, 9) + 0.0:.10g} {target}"


CALCULATOR = Utility("calculator", "Evaluate an arithmetic expression.", ("expression",), _calculate)
CONVERTER = Utility(
    "convert_units", "Convert a quantity, like '5 km', to another unit.", ("quantity", "to_unit"), _convert
)


@dataclass(frozen=True)
class Part:
    """One value that a question asks for."""

    gauge: Gauge
    formula: str
    """The answer, from the gauge's reading `x` and the question's constants."""


@dataclass(frozen=True)
class TaskFamily:
    """A question template, with the tools and formulas that answer it."""

    name: str
    topology: str
    ask: str
    """`{a}` and `{b}` are the parts' subjects; `{n:10-90/5}` is a constant from 10 to 90 in steps of 5."""
    parts: tuple[Part, ...]
    link: Link | None = None
    helper: TaskTool | None = None

    @cached_property
    def constants(self) -> dict[str, range]:
        """The values that each constant in the question can take."""
        slots = SLOT.findall(self.ask)
        return {
            name: range(int(low), int(high) + 1, int(step or 1)) for name, low, high, step in slots if low
        }

    @cached_property
    def tools(self) -> tuple[TaskTool, ...]:
        """The tools on offer."""
        offered = (self.link, *(part.gauge for part in self.parts), self.helper)
        return tuple({tool.name: tool for tool in offered if tool}.values())


def single(name: str, gauge: Gauge, formula: str, ask: str, helper: Utility = CALCULATOR) -> TaskFamily:
    """A family that needs one call."""
    return TaskFamily(name, "single", ask, (Part(gauge, formula),), helper=helper)


def parallel(
    name: str, first: tuple[Gauge, str], second: tuple[Gauge, str], ask: str, helper: Utility | None = None
) -> TaskFamily:
    """A family that needs two independent calls."""
    if first[0] is second[0]:
        helper = helper or CALCULATOR
    return TaskFamily(name, "parallel", ask, (Part(*first), Part(*second)), helper=helper)


def chain(
    name: str, link: Link, gauge: Gauge, formula: str, ask: str, helper: Utility | None = None
) -> TaskFamily:
    """A family in which the result of one call is the argument of the next."""
    return TaskFamily(name, "multi-hop", ask, (Part(gauge, formula),), link, helper or link.lookup)
