"""Finding the table in a grid of cells: its header, its rows, and the notes and totals around it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from knowdo.data.tables.rows import Origin, ReadOptions, Row, Table, cells_by_key, column_key, quote_value

_TOTAL_WORDS = (
    r"(?:grand ?|sub[ -]?|sous[ -])?tota(?:l|ls|le|les|al|lt|ux)|sum|average|avg|mean|median|overall|count"
    r"|min(?:imum)?|max(?:imum)?|std ?dev"
    r"|(?:gesamt|zwischen|teil)?(?:summe|ergebnis)|(?:ins)?gesamt|mittelwert|durchschnitt|anzahl"
    r"|somme|moyenne|suma|promedio|media|média|soma|somma|(?:eind|sub)totaal|gemiddelde?"
    r"|razem|średnia|celkem|průměr|summa|medel|i alt|yhteensä|összesen|toplam|ortalama|σύνολο|jumlah"
    r"|итого?|всего|сумма|среднее|разом|всього|(?:ال)?(?:مجموع|إجمالي|متوسط)|कुल|tổng(?: cộng)?"
    r"|合計|合计|小計|小计|総計|总计|總計|集計|汇总|平均值?|합계|총계|소계|평균"
)
_ONLY_TOTAL = re.compile(rf"(?:{_TOTAL_WORDS})\s*[:.]?", re.I)
_HAS_TOTAL = re.compile(rf"(?<!\w)(?:{_TOTAL_WORDS})(?!\w)", re.I)
_MAX_LABEL = 60  # characters

Line = tuple[int, list[Any]]
"""A row's number in its file, and its cells."""

HEADER_ROWS = 60
"""The header is looked for among this many rows."""
_MAX_FOOTER_ROWS = 20
_RULE = re.compile(r":?[-=+]{3,}:?")
_NOTE = re.compile(
    r"#|//|```|\*|\(?\d+ (rows?|records?|items?)\b|(notes?|source|total|exported|generated|end of)\b", re.I
)
_CAPTION = re.compile(r"(notes?|source|exported|generated)( on| by| at)?:", re.I)


def find_header(lines: Sequence[Line], known: frozenset[str]) -> tuple[int, int]:
    """The header's index, and how many known names it has. Without any, the header is the first full row."""
    filled = [_filled(cells) for _, cells in lines]
    hits = [len(known.intersection(column_key(cell) for cell in row if len(cell) < 200)) for row in filled]
    widths = Counter(len(row) for row in filled if row)
    usual = max(widths, key=lambda width: (widths[width], width), default=1)
    full = next((i for i, row in enumerate(filled) if len(row) >= usual), 0)
    if not any(hits):
        return full, 0
    # A title or a caption may be a known name too, but the header is the wider.
    best = max(range(len(lines)), key=lambda i: (hits[i], min(len(filled[i]), usual), -i))
    return best, hits[best]


def table_of(lines: Iterator[Line], origin: Origin, options: ReadOptions) -> Table | None:
    """The table under the header, without titles, notes and totals. None if every cell is blank."""
    first = next((line for line in lines if _filled(line[1])), None)
    if first is None:
        return None
    head = [first, *islice(lines, HEADER_ROWS)]
    at, hits = find_header(head, options.known)
    above = [cells for _, row in head[:at] if (cells := _filled(row))]
    if above and hits:
        options.note(
            f"Skipped {len(above)} row(s) above the header, starting with {quote_value(above[0][0])}."
        )
    names = [str(cell).strip() for cell in head[at][1]]
    columns = {column_key(name): name for name in names if name}
    return Table(origin, columns, _rows(chain(head[at + 1 :], lines), names, origin, options))


def _filled(cells: list[Any]) -> list[str]:
    return [text for cell in cells if cell is not None and (text := str(cell).strip())]


def _rows(lines: Iterator[Line], names: list[str], origin: Origin, options: ReadOptions) -> Iterator[Row]:
    """The data rows. One that looks like a note is held back, and is a note only if no data row follows."""
    keys = [column_key(name) for name in names]
    named = [name for name in keys if name]
    doubled = len(set(named)) < len(named)
    width = max((i + 1 for i, name in enumerate(keys) if name), default=0)
    starts = {name[:2].lower() for name in names if name}
    held: list[tuple[Row, str]] = []
    after_blank = double_spaced = overflowed = False
    # A fast path: most rows are plainly not a rule, header, total or note, and a log has millions.
    plain = width if origin.separator and width > 1 and not doubled else -1
    suspect = starts | {"to", "gr"}
    for number, cells in lines:
        if len(cells) == plain and not (after_blank or held):
            start = cells[0][:2].lower()
            if start.isalnum() and start not in suspect and cells[-1].strip():
                double_spaced = False
                yield Row(origin, number, dict(zip(keys, cells, strict=False)))
                continue
        filled = list(filter(None, map(str.strip, cells))) if origin.separator else _filled(cells)
        if not filled:
            after_blank = True
            continue
        first = filled[0]
        if first[0] in "-=+:" and all(_RULE.fullmatch(cell) for cell in filled):
            continue
        if len(filled) == len(named) > 1 and first[:2].lower() in starts and column_key(first) in named:
            again = [column_key(cell) for cell in filled]
            if again == named:
                continue
            if sorted(again) == sorted(named):
                raise origin.error(number, "the header repeats in another order. Split the file here.")
        is_note = (after_blank or len(filled) < len(named)) and len(held) < _MAX_FOOTER_ROWS
        apart = bool(held) or (after_blank and not double_spaced)
        is_note = is_note and _is_note(filled, len(named), apart)
        is_note = is_note and (apart or not (options.totals and is_total(first)))
        if len(cells) > width and not is_note:
            if _filled(cells[len(keys) :]):
                options.bad(origin.error(number, _too_many_cells(len(cells), len(keys), origin.separator)))
                continue
            if not overflowed and (overflowed := bool(_filled(cells[width:]))):
                options.note(
                    f"Cells to the right of the last header are not used, as in {origin.unit} {number}."
                )
        row = Row(
            origin, number, cells_by_key(keys, cells) if doubled else dict(zip(keys, cells, strict=False))
        )
        if is_note:
            held.append((row, first))
            continue
        if held:
            yield from (row for row, _ in held)
            held.clear()
        double_spaced, after_blank = after_blank, False
        yield row
    for _, text in held:
        options.note(f"Skipped a note below the table: {quote_value(text)}.")


def _is_note(filled: list[str], columns: int, apart: bool) -> bool:
    """Whether a row looks like a footnote or a total. `apart` says that a blank row or a note precedes it."""
    first = filled[0]
    if first.endswith("?"):
        return False
    if len(filled) == 1 < columns:
        return apart or bool(_NOTE.match(first))
    return bool(is_total(first) or (apart and _CAPTION.match(first)))


def is_total(label: str) -> bool:
    """Whether the label is only a word such as "Total" or "Average", in any of many languages."""
    return bool(_ONLY_TOTAL.fullmatch(label))


def total_word(label: object) -> str:
    """The word for a total in a label such as "Billing total". Empty if there is none."""
    found = _HAS_TOTAL.search(label) if isinstance(label, str) and len(label) <= _MAX_LABEL else None
    return found[0].casefold() if found else ""


def _too_many_cells(cells: int, columns: int, separator: str) -> str:
    advice = (
        f"Put double quotes around a cell that holds {separator!r}." if separator else "Name each column."
    )
    return f"the row has {cells} cells and the header {columns}. {advice}"
