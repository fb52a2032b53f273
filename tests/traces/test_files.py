"""Files however they were saved, packed or damaged."""

import gzip
import io
import json
import os
import sys
import threading
import tracemalloc
from pathlib import Path

import openpyxl
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from knowdo.core.errors import InputError
from knowdo.traces import files, json_stream, reader
from knowdo.traces.reader import Listener, read_logs

from traces import EXAMPLE, KNOWN, lines, otlp, read, read_paths, requests, spans, transcript, zipped

RECORD = {"messages": transcript(EXAMPLE), "note": "café"}
LINE = json.dumps(RECORD, ensure_ascii=False) + "\n"
CHATS = (LINE * 3).encode()
ROWS = [{"action": "a", "reward": "1"}, {"action": "b, é", "reward": "0"}]
few = settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])


def refusal(data):
    with pytest.raises(InputError) as error:
        read(data)
    assert str(error.value).startswith("log") and "\n" not in str(error.value)
    return str(error.value)


def workbook():
    book, data = openpyxl.Workbook(), io.BytesIO()
    for row in (ROWS[0], *(row.values() for row in ROWS)):
        book.active.append(list(row))
    book.save(data)
    return data.getvalue()


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:]) + b"\0\0",
        lambda data: zstandard.compress(data[:99]) + zstandard.compress(data[99:]),
        lambda data: data.decode().replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.decode().encode("cp1252"),
        lambda data: data.replace(b"\n", b""),
        lambda data: b"[\n" + data.strip().replace(b"\n", b",\n") + b"\n]",
    ],
)
def test_ways_to_save_a_log(save):
    found = read(save(CHATS))
    assert [(len(e.turns), e.fields["note"]) for e in found.episodes] == [(5, "café")] * 3 and not found.skips


@pytest.mark.parametrize(
    "data",
    [
        'Title\n\naction;reward\na;1\n"b, é";0',
        gzip.compress("action\treward\r\na\t1\r\nb, é\t0\r\n".encode("utf-16")),
        lines(ROWS),
        json.dumps(ROWS),
        json.dumps({"data": ROWS}, indent=1),
        json.dumps({"action": ["a", "b, é"], "reward": ["1", "0"]}),
        lines([["action", "reward"], *(list(row.values()) for row in ROWS)]),
        workbook(),
    ],
    ids=range(8),
)
def test_ways_to_save_a_table(data):
    found = read(data)
    assert [row.cells for row in found.rows] == ROWS and not found.skips
    assert {row.origin.file for row in found.rows} == {"log"}


def test_a_mapped_action_makes_a_table():
    data = lines([{"arm": "a", "role": "user", "content": "Hi"}] * 2)
    assert len(read(data, action="arm").rows) == 2


@few
@given(st.lists(st.sampled_from(["ok", "quoted", "lines", "open", "nul", "byte", "wide"]), max_size=8))
def test_a_broken_row_costs_no_other(kinds):
    spelt = {"ok": b"a", "quoted": b'"a,""b"""', "lines": b'"a\nb"'}
    broken = {"open": b'"a', "nul": b"a\0\0", "byte": b"a\x81", "wide": b"a,b"}
    data, good, bad = "episode,action,reward\n0,é,1\n".encode(), [2], []
    for kind in kinds:
        (good if kind in spelt else bad).append(data.count(b"\n") + 1)
        data += b"1," + (spelt | broken)[kind] + b",1\n"
    found = read(data)
    assert [row.number for row in found.rows] == good
    assert sorted(int(skip.split()[2][:-1]) for skip in found.skips) == bad


def test_a_row_that_is_cut_short():
    found = read("episode,action,reward\n1,left,1\n2,le")
    assert len(found.rows) == 1 and found.skips == ["log, line 3: the file ends before the row does."]


@pytest.mark.parametrize("line", [LINE, json.dumps(ROWS[0]) + "\n"], ids=["chat", "row"])
@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize(
    "junk", [b'{"messages": [', b'tail"}]}', b"\0" * 9, b'{"a": "\x81"}', b"[" * 5000, b"7"], ids=range(6)
)
def test_a_broken_line_costs_no_other(line, at, junk):
    found = read(line.encode() * at + junk + b"\n" + line.encode() * (3 - at))
    assert len(found.episodes + found.rows) == 3
    assert [skip.split(":")[0] for skip in found.skips] == [f"log, line {at + 1}"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("wrap", [list, lambda items: {"results": items}])
def test_a_document_that_is_cut_keeps_its_whole_records(indent, wrap):
    found = read(json.dumps(wrap([RECORD] * 3), indent=indent)[:-200])
    assert len(found.episodes) == 2 and len(found.skips) == 1 and "item 3: the file ends" in found.skips[0]


def test_a_broken_item_costs_no_other():
    found = read(json.dumps([RECORD, RECORD | {"x": "?"}, RECORD], indent=2).replace('"?"', "?"))
    assert [e.place.at.split(", ")[1] for e in found.episodes] == ["item 1", "item 3"] and len(
        found.skips
    ) == 1


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_a_large_document_is_read_in_pieces(monkeypatch, chunk):
    texts = [json.dumps(otlp(spans([EXAMPLE])), indent=1), json.dumps([RECORD | {"reward": 12.5e-3}] * 2)]
    whole = [read(text) for text in texts]
    monkeypatch.setattr(json_stream, "_AT_ONCE", 300)
    monkeypatch.setattr(reader, "CHUNK", chunk)
    monkeypatch.setattr(json_stream, "CHUNK", chunk)
    assert [read(text) for text in texts] == whole


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_a_packed_file_that_is_cut(pack):
    found = read(pack(CHATS) + pack(CHATS)[:-20])
    assert len(found.episodes) >= 3 and len(found.skips) == 1 and "cut short" in found.skips[0]


def test_odd_values_are_ordinary():
    reply = '{"role": "assistant", "content": "\\ud83d \\ud83d\\ude00 \\\\ud800"}'
    (episode,) = read(f'{{"reward": NaN, "messages": [{reply}]}}').episodes
    assert (episode.turns[0].text, episode.outcome) == ("\ufffd 😀 \\ud800", None)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \n", "is empty"),
        (gzip.compress(b""), "is empty"),
        ("Dear diary, nothing happened.\nNor today.\n", "unknown format"),
        ('{"name": "x"}\n{"name": "y"}\n', "unknown format"),
        (bytes(range(256)) * 9, "unknown format"),
        ("action,reward\n", "no readable row"),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "no reply of a model"),
        ('{"messages": [', "ends in the middle"),
        ("[" * 200 + "]" * 200, "deeper than the limit"),
        (b"PAR1", "Parquet"),
        (b"PK\x03\x04", "damaged archive"),
        (zipped({"header.json": {}}), "without readable samples"),
        (zipped({"header.json": {}, "samples/1_epoch_1/sample.json": {}}), "chunked"),
    ],
    ids=range(13),
)
def test_a_file_with_nothing_to_scan_says_why(data, cause):
    assert cause in refusal(data)


def test_bombs_are_refused(monkeypatch):
    monkeypatch.setattr(files, "FREE_UNPACKED", 10**6)
    zeros = b" " * 3 * 10**6
    for data in (gzip.compress(zeros), zstandard.compress(zeros), zipped({"header.json": zeros})):
        assert "unpacks to more than the limit" in refusal(data)


def test_a_record_over_the_limit_is_skipped(monkeypatch):
    for module in (reader, json_stream):
        monkeypatch.setattr(module, "MAX_RECORD", 20_000)
    monkeypatch.setattr(json_stream, "_AT_ONCE", 5000)
    monkeypatch.setattr(reader, "CHUNK", 1000)
    records = [RECORD, RECORD | {"x": "x" * 30_000}, RECORD]
    for data in (lines(records), json.dumps(records, indent=1)):
        found = read(data)
        assert len(found.episodes) == 2 and len(found.skips) == 1 and "limit" in found.skips[0]


def test_a_folder():
    passed_over = ["logs/.hidden", "logs/.git/x", "logs/LICENSE", "logs/README.md", "logs/run/run.db"]
    for name in ["logs/a.csv", "logs/deep/b", *passed_over]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(CHATS)
    Path("logs/notes.txt").write_text("Some\0\nprose\0\n")
    Path("logs/deep/loop").symlink_to("..")
    found = read_paths("logs", "logs/a.csv", "./logs/a.csv")
    assert (
        len(found.episodes) == 6 and len(found.skips) == 1 and "notes.txt is in an unknown" in found.skips[0]
    )
    for paths in (["logs", "logs/notes.txt"], ["absent"], ["logs/run"]):
        with pytest.raises(InputError, match=paths[-1]):
            read_paths(*paths)


def test_standard_input_and_a_named_pipe(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(lines(ROWS)))))
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[CHATS], daemon=True).start()
    found = read_paths("-", "pipe")
    assert len(found.episodes) == 3 and [row.origin.file for row in found.rows] == ["standard input"] * 2


def test_calls_wait_on_disk_and_progress_is_told():
    records = [record | {"session_id": n} for n in range(1, 21) for record in requests([EXAMPLE])]
    Path("log").write_bytes(lines(records).replace(b"Be brief.", b"x" * 80_000))
    size, told = Path("log").stat().st_size, []
    tracemalloc.start()
    count = sum(1 for _ in read_logs(["log"], {}, KNOWN, Listener(print, print, lambda *at: told.append(at))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 20 and peak < 0.7 * size
    assert len(told) > 3 and told == sorted(told) and told[-1] == (size, size)
