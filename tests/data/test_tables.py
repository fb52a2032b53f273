import csv
import datetime
import gzip
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.errors import InputError
from knowdo.data.files import read_text
from knowdo.data.tables import cells, workbook
from knowdo.data.tables.reader import read_tables
from knowdo.data.tables.rows import MAX_CELL, Origin, ReadOptions, Row

KNOWN = frozenset({"question", "needstool"})
PLAIN = 'question,needs_tool\n"Café, or tea?",no\nIs it raining?,yes\n'
ROWS = [
    {"question": "Café, or tea?", "needs_tool": False},
    {"question": "Is it raining?", "needs_tool": True},
]
READ = [("Café, or tea?", False), ("Is it raining?", True)]


def rows(data, limit=10**8, **hooks):
    path = Path("data.csv")
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return [row for table in read_tables(path, ReadOptions(KNOWN, limit, **hooks)) for row in table.rows]


def read(data, **hooks):
    return [(row.get("question"), cells.flag(row, "needstool", "needs_tool")) for row in rows(data, **hooks)]


def refusal(data, **hooks):
    with pytest.raises(InputError) as error:
        read(data, **hooks)
    message = str(error.value)
    assert "data.csv" in message and "\n" not in message
    return message


def book(change=lambda _: None, **sheets):
    made = openpyxl.Workbook()
    made.remove(made.active)
    for name, grid in sheets.items():
        sheet = made.create_sheet(name)
        for row in grid:
            sheet.append(row)
    change(made)
    made.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n") + "\x1a",
        PLAIN.replace("\n", "\r"),
        "Question;Needs Tool\nCafé, or tea?;FALSE\nIs it raining?;WAHR",
        "needsTool\t QUESTION \n0\tCafé, or tea?\n1.0\tIs it raining?\n",
        "| question | needs-tool |\n|---|:---:|\n| Café, or tea? | n |\n| Is it raining? | Y |\n",
        "sep=~\nquestion~needs_tool\nCafé, or tea?~no\nIs it raining?~yes\n",
        "'question','needs_tool'\n'Café, or tea?','no'\n'Is it raining?','yes'\n",
        "Question\nOur set, v2, final\n\n" + PLAIN + "\nExported by the team\nTotal,2\n",
        "[Draft] questions\n" + PLAIN + "(2 rows)\n",
        ',,,\n,question,,needs_tool\n,"Café, or tea?",,no\n,,,\n,Is it raining?,,yes\n',
        'question, needs_tool\n "Café, or tea?", no\n\ufeffQuestion,needs_tool\nIs it raining?, yes\n',
        f"```csv\n{PLAIN}```\n",
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "// our set\n" + json.dumps(ROWS),
        f"```json\n{json.dumps(ROWS, indent=2)}\n```\n",
        "\n\n".join(map(json.dumps, ROWS)),
        ",\n".join(map(json.dumps, ROWS)),
        "".join(json.dumps(row, indent=1) for row in ROWS),
        json.dumps({"version": 1, "result": {"items": ROWS}}),
        json.dumps({"question": "About the set", "items": ROWS}),
        json.dumps(dict(zip("ab", ROWS, strict=True)), indent=1),
        json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
        json.dumps({name: {i: row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}),
        json.dumps({"columns": list(ROWS[0]), "data": READ}),
        json.dumps([list(ROWS[0]), *READ]),
        json.dumps([ROWS[0], {"Needs Tool": "yes", "QUESTION": "Is it raining?"}]),
    ],
)
def test_a_table_reads_the_same_however_it_is_laid_out(text):
    assert read(text) == READ


@pytest.mark.parametrize(
    "encoding",
    ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"],
)
def test_encodings(encoding):
    assert read(PLAIN.encode(encoding)) == READ
    assert read(json.dumps(ROWS, ensure_ascii=False).encode(encoding)) == READ


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1251", "Какая сегодня погода в Москве и нужно ли брать зонт на работу?"),
        ("koi8-r", "Какая сегодня погода в Москве и нужно ли брать зонт на работу?"),
        ("cp1250", "Jaka będzie jutro pogoda w Łodzi i czy wziąć parasol?"),
        ("cp1250", "Řekněte mi jaké bude zítra počasí v Praze?"),
        ("cp1254", "Yarın hava nasıl olacak ve şemsiye almalı mıyım?"),  # noqa: RUF001
        ("shift_jis", "今日の東京の天気はどうですか。傘を持っていくべきですか。"),
        ("gbk", "今天北京的天气怎么样"),
        ("mac_roman", "Which café is open?"),
        ("cp850", "Which café is open?"),
    ],
)
def test_another_code_page_is_read_rightly_or_refused(encoding, question):
    try:
        assert read(f"question,needs_tool\n{question},yes\n".encode(encoding)) == [(question, True)]
    except InputError as error:
        assert "line 2: cannot tell the text's encoding" in str(error)


@pytest.mark.parametrize("text", ["Which café?", "“Déjà…” costs €5", "Informações e ações", "Größe in m²"])
def test_a_text_file_in_windows_1252_is_read(text):
    Path("a.txt").write_bytes(text.encode("cp1252"))
    assert read_text(Path("a.txt"), 100) == text


@pytest.mark.parametrize("data", ["Pogoda w Łodzi".encode("cp1250"), "Brötchen, ".encode() + b"caf\xe9"])
def test_a_text_file_that_would_be_garbled_is_refused(data):
    Path("a.txt").write_bytes(data)
    with pytest.raises(InputError, match="line 1: cannot tell the text's encoding"):
        read_text(Path("a.txt"), 100)


def test_a_format_that_is_published_in_latin_1_needs_no_guess():
    Path("movies.dat").write_bytes("1320::Alien³ (1992)".encode("latin-1"))
    assert read_text(Path("movies.dat"), 100, legacy="cp1252") == "1320::Alien³ (1992)"


def test_a_parquet_file_is_a_table():
    pyarrow, data = pytest.importorskip("pyarrow"), io.BytesIO()
    table = pyarrow.table({"Question": ["Why?", "How?"], "answer": [None, [1, 2]]})
    pytest.importorskip("pyarrow.parquet").write_table(table, data)
    assert [(row.number, row.cells) for row in rows(data.getvalue())] == [
        (1, {"question": "Why?"}),
        (2, {"question": "How?", "answer": [1, 2]}),
    ]


def test_what_was_skipped_or_assumed_is_said():
    notes = []
    text = "My set\nquestion,needs_tool,\nCafé?,no,check\n\nMade in May\n"
    read(text.encode("cp1252"), note=notes.append)
    for part in ("cp1252", "'My set'", "right of the last header", "'Made in May'"):
        assert any(part in note for note in notes), part


def test_rows_know_their_lines():
    assert [row.number for row in rows('Title\n\nquestion,needs_tool\n"a\nb",no\n\nc,yes\n')] == [4, 7]
    assert [row.number for row in rows(json.dumps(ROWS, indent=1))] == [2, 6]
    assert [row.number for row in rows("\n" + "\n\n".join(map(json.dumps, ROWS)))] == [2, 4]


def test_unquoted_tabs_keep_their_quotation_marks():
    assert read('question\tneeds_tool\n"Hamlet" is by whom?\tno\n') == [('"Hamlet" is by whom?', False)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (PLAIN + "One, two?,no\n", "line 4: the row has 3 cells"),
        (PLAIN + '"Never closed,no\nNext,yes\n', "line 4: a quote opens here"),
        (PLAIN + '"Hamlet" is by whom?,no\n', "line 4: text follows a closing quote"),
        (PLAIN + "Maybe?,perhaps\n", "line 4: needs_tool is 'perhaps'"),
        (PLAIN + "Name a colour.\n", "line 4: needs_tool is blank"),
        (PLAIN + "\nNo label?\n", "line 5: needs_tool is blank"),
        (PLAIN + "\nA heading\nNext?,yes\n", "line 5: needs_tool is blank"),
        (PLAIN + "needs_tool,question\nyes,no\n", "line 4: the header repeats"),
        (PLAIN + "a\0,no\n", "line 4: a NUL byte"),
        (PLAIN.encode() + b"caf\xe9,no\n", "line 4: cannot tell the text's encoding"),
        ("question,needs_tool,Needs Tool\na,no,no\nb,yes,no\n", "line 3: two columns"),
        ('{"question": "a", "question": "b"}', "line 1: cannot read this JSON: the key 'question' occurs"),
        (json.dumps(ROWS[0]) + '\n{"question": \n', "line 2: not valid JSON"),
        ('{"question": \n' + "\n".join(map(json.dumps, ROWS)), "line 1: not valid JSON"),
        (json.dumps(ROWS, indent=1)[:-2], "the list never closes"),
        (str(ROWS), "straight double quotes"),
        (json.dumps([*ROWS, 3]), "'3' is not an object"),
        (json.dumps({"items": [ROWS[0], {"question": "a"}]}), "key 'items', item 2: needs_tool is blank"),
        (gzip.compress(b"a", mtime=0), "gzip"),
        (b"PK\x03\x04broken", "not a readable xlsx"),
        ("<!DOCTYPE html><html>", "HTML"),
        pytest.param("[" * 100_000, "deeper than the limit", id="very deep"),
        pytest.param('{"a":' * 70 + "1" + "}" * 70, "deeper than the limit", id="deep"),
        pytest.param(PLAIN + "x" * (MAX_CELL + 1), "line 4: a cell is longer than the limit", id="long"),
    ],
)
def test_a_fault_is_named_with_its_place(data, cause):
    assert cause in refusal(data)


def test_a_large_file_is_refused():
    assert "limit of 10 bytes" in refusal(PLAIN, limit=10)


@pytest.mark.parametrize(
    "text",
    [
        'question,needs_tool\n"Café, or tea?",no\na,b,c\nIs it raining?,yes\n',
        f"\n{json.dumps(ROWS[0])}\n{{broken\n{json.dumps(ROWS[1])}\n",
    ],
)
def test_a_caller_may_go_on_past_bad_rows(text):
    faults = []
    assert read(text, bad=faults.append) == READ
    assert len(faults) == 1 and "line 3" in str(faults[0])


@pytest.mark.parametrize("line", ["x" * 1000 + ",no\n", json.dumps({"question": "x" * 1000}) + "\n"], ids=len)
def test_rows_stream(line):
    path = Path("log")
    path.write_text(("" if line[0] == "{" else "question,needs_tool\n") + line * 20_000)
    tracemalloc.start()
    try:
        assert sum(1 for table in read_tables(path, ReadOptions(KNOWN, 10**8)) for _ in table.rows) == 20_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_a_workbook_gives_its_visible_sheets():
    def hide(made):
        made["Old"].sheet_state = "hidden"

    header, notes = [None, "Question", "Needs tool"], []
    data = book(
        hide,
        One=[[], ["Title"], header, [None, *READ[0]]],
        Old=[header, [None, "Gone?", 1]],
        Empty=[],
        Two=[header, [], [None, READ[1][0], 1]],
    )
    assert read(data, note=notes.append) == READ
    assert any("hidden sheet 'Old'" in note for note in notes)
    assert str(rows(data)[0].error("x")) == "data.csv, sheet 'One', row 4: x"


def test_a_merged_cell_belongs_to_each_of_its_rows():
    grid = [["question", "needs_tool"], ["a", "yes"], ["b"]]
    assert read(book(lambda made: made["S"].merge_cells("B2:B3"), S=grid)) == [("a", True), ("b", True)]


def test_a_workbook_that_would_fill_the_memory_is_refused(monkeypatch):
    assert "spans more than the limit" in refusal(
        book(lambda made: made["S"].cell(10**6, 16_000, 1), S=[[1]])
    )
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "")
        archive.writestr("xl/sharedStrings.xml", f"<si>{'x' * 10**6}</si>")
        archive.writestr("xl/sheet.xml", '<c t="s"><v>0</v></c>' * 1000)
    assert "more text than the limit" in refusal(packed.getvalue())
    monkeypatch.setattr(workbook, "MAX_WHOLE", 1000)
    assert "unpacks to more than the limit" in refusal(book(S=[[1]]))


def test_typed_cells_read_as_they_were_typed():
    typed = [7.0, 0.1 + 0.2, True, datetime.datetime(2024, 5, 1), " a\r\nb "]
    assert list(map(cells.as_text, typed)) == ["7", "0.3", "true", "2024-05-01", "a\nb"]


def column(values, separator=","):
    row = Row(Origin("f", separator=separator), 2, {})
    return [cells.number(row, value, cells.decimal_mark(values), "answer") for value in values]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1,234", "2.5", "$1,000,000", "12,34,567"], [1234, 2.5, 1e6, 1234567]),
        (["1,234", "2,5", "1.000", "1 234,5 €"], [1.234, 2.5, 1000, 1234.5]),
        (["1.234", "7", 3.5], [1.234, 7, 3.5]),
        (["$1,200", "7", "-£ 2,500", "(€3,000)", "$1.234"], [1200, 7, -2500, -3000, 1.234]),
        (["$1,200", "2,5"], [1.2, 2.5]),
        (["\u22123", "1e3", ".5", "1'000", "40%"], [-3, 1000, 0.5, 1000, 40]),
        (["(2.25)", "2.25-", "\uff11\uff0e\uff15"], [-2.25, -2.25, 1.5]),
        (["1.2.3", "1,2,3", "inf", "1e999", True, "3 or 4", "1_0"], [None] * 7),
    ],
)
def test_the_decimal_mark_is_decided_by_the_column(values, expected):
    assert column(values) == expected


@pytest.mark.parametrize(
    ("values", "separator"), [(["1,234", "7"], ","), (["1.234"], ";"), (["1.234", "2,5", "2.5"], ",")]
)
def test_an_ambiguous_number_is_not_guessed(values, separator):
    with pytest.raises(InputError, match=r"line 2: answer '1.234' could be 1234 or 1\.234"):
        column(values, separator)


TEXT = st.text(st.sampled_from("ab ,;|\t\n\"'#-[{é語\u2028\\"), min_size=1).map(str.strip).filter(bool)


@pytest.mark.slow
@given(
    st.lists(st.tuples(TEXT, st.booleans()), min_size=1, max_size=6),
    st.sampled_from([",", ";", "\t", "|", "json", "lines"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_is_written_is_read_back(table, layout, encoding, quoting):
    objects = [{"question": question, "needs_tool": needs} for question, needs in table]
    if layout == "json":
        text = json.dumps(objects, ensure_ascii=False)
    elif layout == "lines":
        text = "\n".join(json.dumps(row, ensure_ascii=False) for row in objects)
    else:
        csv.writer(file := io.StringIO(), delimiter=layout, quoting=quoting).writerows([objects[0], *table])
        text = file.getvalue()
    assert read(text.encode(encoding)) == table


SAMPLES = [PLAIN.encode(), PLAIN.encode("utf-16"), json.dumps(ROWS).encode(), book(S=[list(ROWS[0]), *READ])]


@given(st.sampled_from(range(len(SAMPLES))), st.floats(0, 1), st.integers(0, 9), st.binary(max_size=9))
def test_a_damaged_file_gives_rows_or_one_line(sample, where, cut, patch):
    data = SAMPLES[sample]
    at = int(where * len(data))
    try:
        read(data[:at] + patch + data[at + cut :])
    except InputError as error:
        assert "\n" not in str(error)
