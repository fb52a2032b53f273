"""The calculator and the unit converter."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache

from knowdo.worlds.tasks.tools import ToolError, Utility

_LONGEST = 200  # characters, which also bounds the depth of an expression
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


def evaluate(expression: str, variables: Mapping[str, float]) -> float:
    if len(expression) > _LONGEST:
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
    if len(expression) > _LONGEST:
        raise ToolError("the expression is too long")
    text = " ".join(expression.casefold().translate(_SIGNS).split()).strip("= ")
    if not re.search(r"[a-z] ?\(", text):  # in a function's call, commas part the arguments
        text = _THOUSANDS.sub("", text)
    text = re.sub(r"(?<=[\d)]) ?x ?(?=[\d(])", "*", text)
    text = _PERCENT.sub(lambda match: f"({match[1]}/100){'*' if match[2] else ''}", text)
    return f"{evaluate(text, {}) + 0.0:.12g}"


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
