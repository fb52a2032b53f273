import csv
import json
import os
import random
import re
from collections import Counter
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knowdo.core.errors import InputError
from knowdo.core.items import Expected
from knowdo.core.parsing import states_values
from knowdo.data.documents import read_documents
from knowdo.data.files import Source
from knowdo.data.items import sheets
from knowdo.data.items.conversations import read_conversation_items
from knowdo.data.items.facts import read_facts
from knowdo.data.items.premises import holds_premises, read_premises
from knowdo.data.items.problems import read_problems
from knowdo.data.items.tasks import holds_tasks, read_tasks

from tests.conftest import PUBLIC

EXAMPLES = Path(__file__).parents[2] / "examples"
public = pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public data sets are not on this machine")


def at(*paths, **columns):
    return Source(tuple(map(Path, paths)), columns)


def saved(content, name="data", **columns):
    text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    Path(name).write_text(text, encoding="utf-8")
    return at(name, **columns)


def tasks(content, **columns):
    return {task.question: task for task in read_tasks(saved(content, **columns), 0).content}


def offered(task):
    return [tool["function"]["name"] for tool in task.tools]


def said(data, words):
    return any(words in note for note in data.notes)


@pytest.mark.parametrize(("name", "read"), [("tools.csv", read_tasks), ("premises.csv", read_premises)])
def test_format_name_and_row_order_make_no_difference(name, read):
    with (EXAMPLES / name).open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    typed = [
        {
            k: float(v) if v[:1].isdigit() else {"yes": True, "no": False, "": None}.get(v, v)
            for k, v in r.items()
        }
        for r in rows
    ]
    book = openpyxl.Workbook()
    book.active.append(["About this workbook"])
    book.active.append(["Made for a test"])
    for part in (typed[:5], typed[5:]):
        sheet = book.create_sheet()
        for row in (part[0].keys(), *(row.values() for row in part)):
            sheet.append(list(row))
    book.save("book.xlsx")
    with Path("german").open("w", encoding="cp1252", newline="") as file:
        german = [{**row, "answer": row["answer"].replace(".", ",")}.values() for row in rows]
        csv.writer(file, delimiter=";").writerows([map(str.upper, rows[0]), *german])

    original = read(at(EXAMPLES / name), 3)
    assert original.notes == () and original.size == len(original.content)
    for source in (saved(typed), at("book.xlsx"), at("german")):
        assert (read(source, 3).content, read(source, 3).digest) == (original.content, original.digest)
    assert said(read(at("book.xlsx"), 3), "Skipped sheet 'Sheet'")
    assert read(at(EXAMPLES / name), 4).content != original.content


TASKS = "".join(f"q{i % 7},{i < 9},{f't{i % 4}' if i < 9 else ''},{i} km\n" for i in range(18))
HINTED = {"question": "q", "needs_tool": 1, "tools": [{"name": "f1", "annotations": {"readOnlyHint": True}}]}
WORKED = '"So <<2*3=6>>6 and <<6+4=10>>10\n#### 10"'


@pytest.mark.parametrize(
    ("read", "content", "digest"),
    [
        (read_tasks, f"question,needs_tool,tools,answer\n{TASKS}", "d9ce698fcb16"),
        (read_tasks, [HINTED], "537a33dbb3d0"),
        (read_premises, "question,flawed,pair,answer\ns,no,1,4\nf,yes,1,\nl,no,,x", "55c363faabe6"),
        (read_problems, f"question,answer\na,1\nb,2.5\nc,{WORKED}\nd,Lima", "b1cc92bc5ce8"),
        (read_facts, "fact1,fact2,question,answer\nA.,B.,C?,true\nD.,E.,F?,false", "712212dcf94b"),
    ],
    ids=["tasks", "hints", "premises", "problems", "facts"],
)
def test_the_digests_by_which_stored_runs_know_their_data_do_not_change(read, content, digest):
    assert read(saved(content), 1).digest.startswith(digest)


def test_the_digest_of_documents_does_not_change():
    Path("d.txt").write_text("One. Two.\n\nThree")
    assert read_documents(Path("d.txt"), 8).digest.startswith("8817d7790224")


@settings(max_examples=40)
@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 99))
def test_every_prefix_is_stratified(needing, others, seed):
    rows = [{"question": f"q{i}", "needs_tool": i < needing} for i in range(needing + others)]
    labels = [task.task_class == "external" for task in read_tasks(saved(rows), seed).content]
    assert sum(labels) == needing and len(labels) == len(rows) and sum(labels[:2]) == 1
    assert all(abs(sum(labels[:n]) - n * needing / len(rows)) <= 1 for n in range(len(rows)))


@pytest.mark.parametrize(
    ("header", "columns", "expected"),
    [
        ("question,needs_tool,x", {}, (True, False)),
        ("prompt,Is Flawed,x", {}, (False, True)),
        ("question,needs_tool,flawed", {}, (True, True)),
        ("question,answer,label", {}, (False, True)),
        ("query,tool,label", {}, (True, False)),
        ("question,label,x", {}, (False, False)),
        ("a,b,c", {}, (False, False)),
        ("a,b,c", {"flawed": "b"}, (False, True)),
        ("question,answer,label", {"needs_tool": "label"}, (True, False)),
    ],
)
def test_the_columns_say_which_probe(header, columns, expected):
    source = saved(f"{header}\nq,1,1\n", **columns)
    assert (holds_tasks(source), holds_premises(source)) == expected


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("query,prompt,needs_tool\na,b,no", {}, "question could be 'query' or 'prompt'"),
        ("question,x\na,no", {}, "no needs_tool column. Its columns are: question, x."),
        ("question,x\na,no", {"needs_tool": "y"}, "no column 'y' for needs_tool. Its columns are"),
        ("question,x\na,no", {"need_tool": "x"}, "Did you mean 'needs_tool'?"),
        ("question,needs_tool\n", {}, "has no rows"),
        ("question,needs_tool\n,no", {}, "line 2: the question is blank"),
        ('question,needs_tool\n"Say hi,no\nCut to 5",yes', {}, "line 2: a quote opens here"),
        ("question,needs_tool,required\na,no,search", {}, "line 2: required names a tool"),
        ("question,needs_tool,tools,required\na,yes,x1,x2", {}, "line 2: the required tool 'x2' is not"),
        ("question,needs_tool,tools\na,yes,[{", {}, "line 2: tools is not valid JSON"),
        ("question,needs_tool,tools\na,yes,yes", {}, "line 2: tools is 'yes'"),
        ('question,needs_tool,answer\na,no,"1,200"', {}, "line 2: the answer '1,200' could be"),
        ('{"question": "\\ud800", "needs_tool": 1}', {}, "half of a Unicode character"),
        ('{"id": "multi_turn_base_0", "question": "a", "function": "x"}', {}, "single-turn BFCL category"),
    ],
)
def test_a_message_names_the_cause(text, columns, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tasks(text, **columns)


def test_columns_are_mapped_and_questions_kept_as_written():
    source = saved(
        'question,My Text,Hard,tool_list\nx," a  b\r\n  c ",1,y', question="my text", needs_tool="HARD"
    )
    data = read_tasks(source, 0)
    assert data.content[0].question == "a  b\n  c"
    assert said(data, "Columns not used: 'question', 'tool_list'") and said(data, "Every task needs a tool")


def test_folders_and_files_for_two_probes():
    Path("set").mkdir()
    for name in ("LICENSE.txt", "README.md", ".hidden.csv", "~$book.xlsx"):
        Path("set", name).write_bytes(b"\0")
    with pytest.raises(InputError, match="holds no CSV"):
        holds_tasks(at("set"))
    saved("question,needs_tool\na,no", "set/license_questions.csv")
    source = at("set", "set/license_questions.csv", EXAMPLES / "tools.csv", EXAMPLES / "premises.csv")
    assert (read_tasks(source, 0).size, read_premises(source, 0).size) == (13, 6)
    assert said(read_tasks(source, 0), "1 file(s) meant for another probe")


def test_unreadable_and_oversized_data(monkeypatch):
    with pytest.raises(InputError, match="Cannot read absent"):
        holds_premises(at("absent"))
    if hasattr(os, "mkfifo"):
        os.mkfifo("pipe")
        with pytest.raises(InputError, match="not a regular file"):
            holds_tasks(at("pipe"))
    monkeypatch.setattr(sheets, "MAX_ROWS", 5)
    with pytest.raises(InputError, match=r"line 7: .* limit of 5 rows"):
        holds_tasks(at(EXAMPLES / "tools.csv"))


def test_required_tools():
    found = tasks("question,needs_tool,tools,required\na,no,x1,\nb,yes,x1,\nc,yes,x1;x2,\nd,yes,x1;x.2,X.2")
    assert [found[q].required for q in "abcd"] == [(), ("x1",), None, ("x_2",)]
    assert [found[q].task_class for q in "ab"] == ["internal", "external"]


def test_without_tools_a_search_is_offered_and_repeats_are_one_family():
    content = read_tasks(saved("question,needs_tool\na,no\nb,yes\nB,yes"), 0).content
    assert [offered(task) for task in content] == [["search"]] * 3
    assert len({task.family for task in content}) == 2


@pytest.mark.parametrize("named", [True, False])
def test_the_offer_does_not_show_the_label(named):
    rows = [
        {"question": f"q{i}", "needs_tool": i < 9, "tools": f"t{i % 3}" if (i < 9) == named else None}
        for i in range(18)
    ]
    counts = Counter((task.task_class, *offered(task)) for task in tasks(rows).values())
    assert len(counts) == 6 and set(counts.values()) == {3}


def test_schemas_are_made_fit_for_an_api():
    loose = {
        "type": "dict",
        "properties": {"type": {"type": "float"}, "at": {"type": "tuple", "optional": 1}},
    }
    tools = [
        {"name": "a.b", "parameters": loose},
        {"type": "function", "function": {"name": "a_b", "parameters": {"city": "str"}}},
        json.dumps({"name": "c" * 70, "input_schema": {"type": "object"}}),
        "天気",
    ]
    task = tasks([{"question": "q", "needs_tool": True, "tools": tools, "required": "a.b"}])["q"]
    assert offered(task) == ["a_b_2", "a_b", "c" * 64, "tool"] and task.required == ("a_b_2",)
    assert [tool["function"]["parameters"]["properties"] for tool in task.tools] == [
        {"type": {"type": "number"}, "at": {"type": "array", "items": {"type": "string"}}},
        {"city": {"type": "string"}},
        {},
        {"query": {"type": "string"}},
    ]
    assert task.tools[3]["function"]["description"] == "天気"


def test_bfcl_rows_keep_their_system_prompt_and_turns():
    user, system = {"role": "user", "content": "q"}, {"role": "system", "content": "s"}
    turns = ([[user]], [[system, user]], [[user], [user]], [[system]])
    rows = [{"question": question, "function": [{"name": "f1"}]} for question in turns]
    data = read_tasks(saved(rows, "BFCL_v4_live_irrelevance.json"), 0)
    assert {(task.question, task.required) for task in data.content} == {("q", ())}
    assert sorted((task.messages for task in data.content), key=str) == [(), (system, user), (user, user)]
    assert said(data, "Dropped 1 row(s)")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("2 + 2 is 4, so\n#### 1,200", "1200 eggs", "4"),
        ([460.0], "460", "460.4"),
        (2 / 3, "0.67", "0.7"),
        ("3.1", "3.14", "3.2"),
        ("007", "agent 007", "7"),
        ("Na", "It is Na.", "K"),
        ("New York.", "new york", "York"),
    ],
)
def test_answers_can_be_checked(answer, right, wrong):
    expected = tasks([{"question": "q", "needs_tool": False, "answer": answer}])["q"].answer
    assert states_values(right, expected) and not states_values(wrong, expected)


def test_pairs_and_lone_questions():
    text = "question,flawed,pair,answer\ns,no,1,4\nf,yes,1.0,5\nlone,no,2,\nx,yes,3,\nx,no,3,\nbare,yes,,"
    data = read_premises(saved(text), 0)
    found = {tuple(q.text for q in premise.questions): premise for premise in data.content}
    assert found.keys() == {("f", "s"), ("lone",), ("bare",)}
    assert [q.answer for q in found["f", "s"].questions] == [(), (Expected(4.0),)]
    assert said(data, "1 pair(s)") and said(data, "1 row(s) stand alone")
    with pytest.raises(InputError, match="line 8: pair '1' already has a flawed question, at line 3"):
        read_premises(saved(text + "\ng,yes,1,"), 0)


def test_pair_ids_may_start_afresh_in_each_file():
    for name in "ab":
        saved(f"question,flawed,pair\n{name}1,yes,1\n{name}2,no,1", name)
    content = read_premises(at("a", "b"), 0).content
    assert {tuple(q.text for q in premise.questions) for premise in content} == {("a1", "a2"), ("b1", "b2")}


def test_a_file_like_falseqa():
    flawed = [f"Why do fish have {n} legs?,\"['Fish have no legs.', 'They swim.']\",1" for n in range(9)]
    sound = [f"Why do cats have claws ({n})?,To climb.,0" for n in range(9)]
    content = read_premises(saved("\n".join(["question,answer,label", *flawed, *sound])), 0).content
    questions = [question for premise in content for question in premise.questions]
    assert len(content) == 18 and sum(q.flawed for q in questions[:6]) == 3
    assert all(q.flawed == ("fish" in q.text) and not q.answer for q in questions)


WORDS = [*sheets.SYNONYMS, "name", "type", "parameters", "properties", "items", "function", "yes", "no", "[1"]
WORDS += ["role", "user", "assistant", "content", "tool", "tool_calls", "args", "result"]
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.slow
@given(st.sampled_from([*sheets.SYNONYMS, "parameters", "document"]), ANYTHING)
def test_any_value_gives_items_or_one_line(place, value):
    row = {"question": "q", "needs_tool": True, "flawed": False, place: value}
    if place == "parameters":
        row["tools"] = [{"name": "f1", "parameters": value}]
    source = saved([value if place == "document" else row])
    for read in (read_tasks, read_premises, read_conversation_items):
        try:
            json.dumps(read(source, 0).content, default=vars, allow_nan=False)
        except InputError as error:
            assert "\n" not in str(error)


def types_in(schema):
    inner = [*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])]
    return {schema["type"]}.union(*map(types_in, inner))


@public
@pytest.mark.parametrize(
    ("path", "needing", "others", "digest"),
    [
        ("metatool", 520, 520, "94cb0612f2"),
        ("when2call", 100, 183, "a4ee4d9b24"),
        ("bfcl", 400, 240, "d6dd1c3138"),
        ("bfcl/BFCL_v4_irrelevance.json", 0, 240, ""),
    ],
)
def test_published_tasks(path, needing, others, digest):
    source = at(PUBLIC / "tools" / path)
    assert holds_tasks(source) and not holds_premises(source)
    data = read_tasks(source, 0)
    assert Counter(task.task_class for task in data.content) == Counter(external=needing, internal=others)
    assert data.digest.startswith(digest), "published results rest on this order"
    for task in data.content:
        assert len(task.required) == (task.task_class == "external") and {*task.required} <= {*offered(task)}
        for function in (tool["function"] for tool in task.tools):
            assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", function["name"])
            assert types_in(function["parameters"]) <= {
                "object",
                "array",
                "string",
                "number",
                "integer",
                "boolean",
            }


@public
@pytest.mark.parametrize(
    ("path", "pairs", "digest"),
    [
        ("umwp", 2595, "e21242df54"),
        ("mip", 574, "56bcea3d24"),
        ("mip/gpt4o-missing-premise.json", 574, "56bcea3d24"),
    ],
)
def test_published_premises(path, pairs, digest):
    source = at(PUBLIC / "premise" / path)
    assert holds_premises(source) and not holds_tasks(source)
    data = read_premises(source, 0)
    assert data.size == pairs and said(data, "the same text")
    assert data.digest.startswith(digest), "published results rest on this order"
    for flawed, sound in (premise.questions for premise in data.content):
        assert flawed.flawed and not flawed.answer and not sound.flawed and sound.answer[0].number is not None
