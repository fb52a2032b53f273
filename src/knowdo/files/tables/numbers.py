"""Numbers written with either decimal mark, which is decided for a whole column."""

import math
import re
from collections.abc import Iterable
from typing import Any

from knowdo.files.tables.rows import Row, shown

_SIGNS = "$\u20ac\u00a3\u00a5"
_DRESS = re.compile(rf"([-+]?)[{_SIGNS}]?\s?([-+]?[\d.,][\d.,'\s]*?(?:[eE][-+]?\d+)?)\s?[{_SIGNS}%]?", re.A)
_PLAIN = str.maketrans("\u2212\u2019\u00a0\u202f\u2009", "-'   ")
_PLAIN |= {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF20)}  # Full-width digits and signs.
_ACCOUNTING = re.compile(r"\((.+)\)|(.+)-")


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+"
    if group == ",":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # Lakhs and crores.
    return re.compile(rf"[-+]?(?:(?:{grouped}|\d+)(?:[{decimal}]\d+)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def readings(value: Any) -> dict[str, float]:
    """What a cell comes to under each decimal mark with which it is a number."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return dict.fromkeys(_PATTERNS, float(value)) if abs(value) < 1e300 else {}
    if not isinstance(value, str) or len(value) > 60:
        return {}
    plain = value.strip().translate(_PLAIN)
    if negative := _ACCOUNTING.fullmatch(plain):
        plain = f"-{negative[1] or negative[2]}"
    match = _DRESS.fullmatch(plain)
    written = match[1] + match[2] if match else ""
    found = {
        mark: float(re.sub(rf"[^-+\deE{mark}]", "", written).replace(",", "."))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(written)
    }
    return {mark: number for mark, number in found.items() if math.isfinite(number)}


def ambiguous(value: Any) -> bool:
    return len(set(readings(value).values())) > 1


def decimal_mark(values: Iterable[Any]) -> str | None:
    """The mark that a column's plain cases show: "" if there is none, None if they disagree."""
    marks = {next(iter(found)) for found in map(readings, values) if len(found) == 1}
    return None if len(marks) > 1 else "".join(marks)


def number(row: Row, value: Any, mark: str | None, role: str) -> float | None:
    """The cell's number, given its column's `decimal_mark`; None if it is not a number."""
    found = readings(value)
    if len(set(found.values())) < 2:
        return next(iter(found.values()), None)
    if mark:
        return found[mark]
    # Programs write 1.234 for a fraction everywhere, except that semicolons go with decimal commas.
    if mark == "" and "." in value and row.origin.separator != ";":
        return found["."]
    small, large = sorted(found.values(), key=abs)
    raise row.error(
        f"{role} {shown(value)} could be {large:.0f} or {small:g}, and the column does not show which. "
        f"Write {large:.0f} or {small:.4f}."
    )
