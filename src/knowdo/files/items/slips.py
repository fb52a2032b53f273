"""A worked solution in GSM8K's form with one miscalculation, on which its later steps build."""

import ast
import operator
import re
from collections.abc import Callable

from knowdo.core.seeds import Rng

_SUM = re.compile(r"<<([^<>=\n]{1,80})=([^<>=\n]{1,30})>>")
_FIGURE = re.compile(r"(?<![\d.])(?:\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,15})?(?:\.\d{1,9})?(?<=\d)")
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SLIPS = (-3, -2, -1, 1, 2, 3)
_MOST_SUMS = 32


def shown(solution: str) -> str:
    """Without its calculator notes."""
    return re.sub(r"(?:^|\s)#### *", "\nAnswer: ", _SUM.sub("", solution)).strip()


def slipped(solution: str, rng: Rng) -> str | None:
    """None if no slip changes the answer and leaves the numbers looking as they did."""
    if (sums := len(_SUM.findall(solution))) > _MOST_SUMS:
        return None
    for at in rng.permutation(sums).tolist():
        for slip in rng.permutation(_SLIPS).tolist():
            try:
                wrong = _carried(solution, at, slip)
            except (ValueError, SyntaxError, ArithmeticError):
                continue
            if wrong.rpartition("####")[2] != solution.rpartition("####")[2]:
                return shown(wrong)
    return None


def _carried(solution: str, place: int, slip: int) -> str:
    changed: dict[float, float] = {}

    def swapped(figure: re.Match[str]) -> str:
        if not figure[0] or (new := changed.get(float(figure[0].replace(",", "")))) is None:
            return figure[0]
        places = len(figure[0].partition(".")[2])
        if new <= 0 or abs(round(new, places) - new) > 1e-9:
            raise ValueError("its looks would give it away")
        return f"{new:{',' * (',' in figure[0])}.{places}f}"

    pieces = _SUM.split(solution)
    written = [pieces[0]]
    for at, (terms, result, after) in enumerate(zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True)):
        old = float(result)
        if at == place:  # a round number stays round
            changed[old] = old + slip * 10 ** (len(whole := f"{old:.0f}") - len(whole.rstrip("0")))
        elif at > place:
            changed[old] = _value(ast.parse(_FIGURE.sub(swapped, terms).strip(), mode="eval").body)
        written.append(_FIGURE.sub(swapped, after))
    return "".join(written)


def _value(node: ast.expr) -> float:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return float(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    raise ValueError("not plain arithmetic")
