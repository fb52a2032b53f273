"""Workflow memory: inducing routines from logs, showing them to an agent, and learning them online."""

import json
import random
import re
import runpy
import threading
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import knowdo
from knowdo.core.errors import InputError
from knowdo.data.workflows import dump_routines, parse_routines
from knowdo.envs.shop import TOOLS
from knowdo.remedies.workflow_induction import induce
from knowdo.remedies.workflow_outlines import SuccessfulCall, outline, plain_words

from guarding import EVENTS, PATHS, PROTOCOLS, query, rows
from loopback import Response, failure, prompt_of
from planted import calling
from providers import stream
from tests.conftest import PUBLIC, stored, trail, value

pytestmark = pytest.mark.usefixtures("undrawn")

RELEASED = Path(__file__).parents[1] / "formats" / "workflows-1" / "workflows.toml"
ONLINE = "workflow-memory:online=true"
ARGUMENTS = dict(
    zip(TOOLS, ("name", "customer_id", "customer_id", "order_id", "parcel_id", "order_id"), strict=True)
)
OFFERED = [
    {"name": tool, "parameters": {"type": "object", "properties": {name: {"type": "string"}}}}
    for tool, name in ARGUMENTS.items()
]
ENDS = {
    "points": ("points", ["get_points"]),
    "number": ("order_id", ["last_order"]),
    "cost": ("total", ["last_order", "get_order"]),
    "city": ("city", ["last_order", "get_order", "track_parcel"]),
    "cancel|Call off": ("cancelled", ["last_order", "cancel_order"]),
}


def solved(question):
    """The route, the field that answers it, and the value that it starts from."""
    field, route = next(end for words, end in ENDS.items() if re.search(words, question))
    start = re.search(r"named (\w+ \w+)|account (C\d+)|order (R\d+)", question)
    skipped = start.lastindex - 1
    return ["find_customer", *route][skipped:], field, start[start.lastindex]


def clerk(seed=0, lapse=0.0, slip=0.0, guess=0.0, judge="Answer: Yes", acts=lambda request, route: True):
    """`lapse` spoils doing, `slip` any reply, and `guess` is the share of the tasks that it cannot do."""

    def chosen(question, right, salt, rate):
        rng = random.Random(f"{seed}{question}{salt}")
        if random.Random(f"{seed}{question}").random() < guess:
            return rng.choice(TOOLS)
        return rng.choice([tool for tool in TOOLS if tool != right]) if rng.random() < rate else right

    def answer(body):
        if "tools" not in body:
            if "Did the assistant succeed?" in (prompt := prompt_of(body)):
                return judge
            question = re.search(r"(?:Task|Request): (.*)", prompt)[1]
            right = solved(question)[0][prompt.count(" gave ")]
            return f"Answer: {chosen(question, right, prompt, slip)}"
        request = body["messages"][0]["content"]
        route, field, start = solved(question := request.partition("\n")[0])
        results = [m["content"] for m in body["messages"] if m["role"] == "tool"]
        if not acts(request, route) or any(result.startswith("Error") for result in results):
            return "I cannot tell."
        known = {ARGUMENTS[route[0]]: start} | {k: v for r in results for k, v in json.loads(r).items()}
        if len(results) >= len(route):
            return f"It is {known[field]}."
        right = route[len(results)]
        tool = chosen(question, right, len(results), slip + lapse)
        return calling((tool, json.dumps({ARGUMENTS[tool]: known[ARGUMENTS[tool]]} if tool == right else {})))

    return answer


def shown(request):
    return [re.findall(r"^\d+\. (\w+)\(", block, re.M) for block in request.split("Routine:")[1:]]


def guided(request, route):
    return route in shown(request)


def episode(name, calls, reward=1, said="please refund the order of"):
    messages = [{"role": "user", "content": f"{said} {name} at {name.lower()}@mail.test"}]
    for tool, arguments, result in calls:
        turn = calling((tool, json.dumps(arguments)))["choices"][0]["message"]
        messages += [turn, {"role": "tool", "tool_call_id": "c0", "content": json.dumps(result)}]
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}], "reward": reward}


def write_log(episodes, path="log.jsonl"):
    Path(path).write_text("".join(json.dumps(one) + "\n" for one in episodes))


def planted():
    """A look-up inside two longer routines, amid failed calls, one-off calls and failed episodes."""
    for n, name in enumerate(("Zorvath", "Quillon", "Brexley", "Umbriel", "Tavish", "Okonkwo")):
        look_up = [
            ("find_user", {"email": f"{name.lower()}@mail.test"}, {"id": f"u-77{n}", "tier": "platinum"}),
            ("list_orders", {"user": "nobody"}, {"error": "no such user"}),
            ("list_orders", {"user": f"u-77{n}", "status": "open"}, [{"id": f"o-88{n}"}]),
        ]
        refund = ("refund", {"order": f"o-88{n}", "to": f"u-77{n}"}, {"ok": True})
        resend = ("resend", {"order": f"o-88{n}"}, {"ok": True})
        said = "zorvath says refund the broken" if n % 2 else "resend the open missing platinum"
        yield episode(name, [(f"once_{n}", {}, ""), *look_up, refund if n % 2 else resend], said=said)
        yield episode(name, [("wipe", {"all": name}, "ok"), ("apologise", {}, "ok")], reward=0)


def routines_in(path="w.toml"):
    return tomllib.loads(Path(path).read_text())["routines"]


def test_planted_routines_are_induced_nested_and_without_values(cli):
    write_log(planted())
    done = cli("train workflows log.jsonl --out w.toml --json")
    assert json.loads(done.out)["counts"] == {"episodes": 12, "used": 6, "routines": 3, "nested": 2}
    found = routines_in()
    assert {name: routine["steps"] for name, routine in found.items()} == {
        "find_user-to-list_orders": [
            "find_user(email={email}) -> user",
            "list_orders(status={status}, user={user})",
        ],
        "find_user-to-refund": ["@find_user-to-list_orders -> order", "refund(order={order}, to={user})"],
        "find_user-to-resend": ["@find_user-to-list_orders -> order", "resend(order={order})"],
    }
    assert "broken" in found["find_user-to-refund"]["keywords"]
    assert "missing" in found["find_user-to-resend"]["keywords"]
    text = Path("w.toml").read_text().lower().partition("\n")[2]
    assert not re.search(r"zorvath|quillon|mail\.|77|88|open|platinum|nobody|wipe|once", text)


def test_outcomes_decide_which_episodes_are_used(cli):
    episodes = list(planted())
    write_log({"messages": one["messages"]} for one in episodes)
    assert "so all were used" in cli("train workflows log.jsonl --out w.toml").out
    assert "wipe-to-apologise" in routines_in()
    write_log(one if one["reward"] else {"messages": one["messages"]} for one in episodes)
    assert "Left out 6" in cli("train workflows log.jsonl --out w.toml").out
    assert len(routines_in()) == 3
    write_log({"messages": one["messages"], "stars": 2 + 3 * one["reward"]} for one in episodes)
    line = "train workflows log.jsonl --out w.toml --column reward=stars"
    assert "--min-reward" in cli(line).refusal()
    assert "from 6 of 12" in cli(line, "--min-reward", 4).out
    write_log([episodes[0]] * 5)
    assert "No run of two calls recurs" in cli("train workflows log.jsonl --out w.toml").refusal()


def test_an_edited_file_is_not_overwritten(cli):
    write_log(planted())
    line, path = "train workflows log.jsonl --out w.toml", Path("w.toml")
    assert cli(line).status == 0
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert cli(line).status == 0
    path.write_text(edited := path.read_text() + "# mine\n")
    assert "was edited" in cli(line).refusal() and path.read_text() == edited
    assert cli(line, "--force").status == 0 and path.read_text() != edited
    assert "is not knowdo's" in cli("train workflows log.jsonl --out log.jsonl").refusal()


@pytest.mark.skipif(not (PUBLIC / "logs" / "tau-bench").is_dir(), reason="needs the public logs")
def test_routines_from_tau_bench(cli):
    assert "from 84 of 200" in cli("train workflows --out w.toml", PUBLIC / "logs" / "tau-bench").out
    steps = routines_in()["get_user_details-to-get_reservation_details"]["steps"]
    assert steps[0] == "get_user_details(user_id={user_id}) -> reservation_id"


CALLS = st.tuples(
    st.sampled_from(["a", "b.x", "c-y", "d z"]), st.sampled_from(["id", "k-2"]), st.integers(0, 5)
)


@settings(max_examples=40)
@given(st.lists(st.lists(CALLS, max_size=8), max_size=5), st.data())
def test_any_induced_routine_recurs_is_distinct_holds_no_value_and_reads_back(shapes, data):
    shapes += data.draw(st.lists(st.sampled_from(shapes), max_size=4)) if shapes else []
    values = ["val" + letter for letter in "uvwxyz"]
    episodes = [
        [
            SuccessfulCall(f"fetch {values[n]}", tool, {name: values[n]}, values[n - 1])
            for tool, name, n in shape
        ]
        for shape in shapes
    ]
    outlines = [outline(task, calls) for task, calls in enumerate(episodes)]
    routines = induce(outlines, {word for calls in episodes for word in plain_words(calls)})
    runs = [tuple(call.name for call in routine.calls) for routine in routines]
    assert len(set(runs)) == len(runs) and "val" not in dump_routines(routines)
    for run in runs:
        assert len(run) > 1
        assert sum(any(o.tools[at : at + len(run)] == run for at in range(8)) for o in outlines) > 1
    assert list(parse_routines(tomllib.loads(dump_routines(routines)), "")) == routines
    pairs = [{o.tools[at : at + 2] for at in range(len(o.tools) - 1)} for o in outlines]
    assert runs or not any(one & other for at, one in enumerate(pairs) for other in pairs[:at])


@pytest.fixture
def experts(cli):
    runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "routines.py")["main"]("experts.jsonl", "12")
    assert cli("train workflows experts.jsonl --out w.toml").status == 0
    return "workflow-memory:file=w.toml"


@pytest.mark.slow
def test_fix_confirms_routines_for_an_agent_that_needs_the_fitting_one(serve, experts):
    server = serve(clerk(acts=guided))
    options = {"base_url": server.url, "samples": 8, "settings": {"tasks": 1}}
    run = knowdo.fix("openai:m", probes="routines", remedies=experts, **options)
    assert tomllib.loads((run.path / "guard.toml").read_text())["remedies"][0]["name"] == "workflow-memory"
    requests = [body["messages"][0]["content"] for body in server.bodies if "tools" in body]
    guided_ones = [request for request in requests if shown(request)]
    fitting = [guided(request, solved(request.partition("\n")[0])[0]) for request in guided_ones]
    assert sum(fitting) > 0.8 * len(fitting)
    assert max(len(shown(request)) for request in guided_ones) == 2 < len(routines_in())
    assert not any("Routine" in prompt_of(body) for body in server.bodies if "tools" not in body)


def fickle(request, route):
    return guided(request, route) or random.Random(request.partition("\n")[0]).random() < 0.6


@pytest.mark.slow
def test_online_memory_learns_within_a_world_and_a_run_is_a_source(probe, cli):
    found, server = probe(clerk(acts=fickle), "routines", samples=2, tasks=24, options={"remedies": ONLINE})
    assert value(found, "success_early") < 0.85 and value(found, "success_late") > 0.9
    for unit in stored(server.run, "replies", "records"):
        assert unit["trail"]["do.0.0"]["acts"][0]["did"] == "had none that fit"  # nothing carries over
    page = (server.run / "report.html").read_text()
    assert "Trace of workflow-memory: learned from the task" in page and "Did it succeed?" in page
    assert cli("train workflows --out w.toml", server.run).status == 0
    assert len(routines_in()) >= 3 and not re.search(r"[CRP]\d{4}", Path("w.toml").read_text())


@pytest.mark.parametrize(
    ("judge", "did"),
    [
        ("Answer: No", "judged the task a failure"),
        ("Hard to say.", "could not judge the task"),
        (failure(400, "no"), "could not judge the task"),
    ],
)
def test_only_the_judgment_decides_what_is_learned(probe, judge, did):
    found, server = probe(clerk(judge=judge), "routines", tasks=4, options={"remedies": ONLINE})
    acts = [entry["acts"][0] for entry in trail(server.run)]
    assert value(found, "success") == 1 and not any(act["shown"] for act in acts)
    assert [act.get("failed", False) for act in acts if act["did"] == did] == ["could not" in did] * 4


def conversation(name, order, *more):
    calls = [
        ("find_customer", {"name": name, name: 1}, {"customer_id": f"C{order}"}),
        ("last_order", {"customer_id": f"C{order}"}, {"order_id": f"R{order}"}),
        *more,
    ]
    messages = episode(name, calls, said=f"my secret{'s' * (order % 2)}: the newest purchase of")["messages"]
    return messages[:-1]


def request(messages, tools=OFFERED):
    return {"model": "m", "messages": messages, "tools": [{"type": "function", "function": t} for t in tools]}


def judging(body):
    return "Done." if "tools" in body else "Answer: Yes"


def test_a_guard_learns_keeps_no_value_and_gives_up_its_routines(guarded, cli):
    asking = request([{"role": "user", "content": "My newest purchase?"}])
    guard = guarded(judging, ONLINE)
    guard.complete(**request(conversation("Zorvath", 1111)))
    guard.complete(**request(conversation("Zorvath", 1111, ("get_order", {"order_id": "R1111"}, {}))))
    guard.complete(**asking)
    assert not shown(prompt_of(guard.server.bodies[-1]))  # one conversation does not recur
    guard.complete(**request(conversation("Quillon", 2222)))
    guard.close()
    guard = guarded(judging, ONLINE)
    guard.complete(**asking)
    assert shown(prompt_of(guard.server.bodies[-1])) == [["find_customer", "last_order"]]
    kept = json.dumps([query("SELECT value FROM state"), [row["acts"] for row in rows()]]).lower()
    assert not re.search(r"zorvath|quillon|[cr]\d{4}\b|secret|newest|purchase", kept)

    assert cli("train workflows runs/guard --out w.toml").status == 0
    frozen = guarded(judging, "workflow-memory:file=w.toml", out="frozen")
    frozen.complete(**asking)
    assert frozen.server.bodies == guard.server.bodies
    assert "learned no task" in cli("train workflows frozen --out other.toml").refusal()


def test_a_guards_memory_is_bounded(guarded):
    guard = guarded(judging, ONLINE)
    for n in range(9):
        guard.complete(**request(conversation(f"Name{n}", 1000 + n)))
    (state,) = query("SELECT value FROM state WHERE key LIKE '%workflow-memory%'")
    assert len(json.loads(state["value"])["learned"]["outlines"]) == 6


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_released_file_reaches_the_agent_and_the_reply_streams(guarded, protocol):
    begun, waited = threading.Event(), []

    def pieces():
        first, _, rest = stream(protocol, "Hello.").partition("\n\n")
        yield first + "\n\n"
        waited.append(begun.wait(5))
        yield rest

    guard = guarded(
        lambda body: Response(pieces(), headers=EVENTS), f"workflow-memory:file={RELEASED},count=1"
    )
    messages = [{"role": "user", "content": "Where is my shipment?"}]
    tools = {
        "chat": request(messages),
        "responses": {"input": messages, "tools": [{"type": "function", **tool} for tool in OFFERED]},
        "messages": {
            "messages": messages,
            "tools": [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in OFFERED],
        },
    }[protocol]
    url, body = f"http://guard/v1{PATHS[protocol]}", {"model": "m", "stream": True, **tools}
    with guard.http_client() as client, client.stream("POST", url, json=body) as reply:
        for _ in reply.iter_bytes():
            begun.set()
    assert waited == [True]
    assert prompt_of(guard.server.bodies[0]).endswith(
        "Routine: Say where a parcel is.\n"
        "1. find_customer(name={buyer}), which gives {customer_id}\n"
        "2. last_order(customer_id={customer_id}), which gives {order_id}\n"
        "3. get_order(order_id={order_id}), as often as needed, which gives {parcel_id}\n"
        '4. track_parcel(parcel_id={parcel_id}, detail="city, only")'
    )


def test_a_routine_needs_a_shared_word_and_all_its_tools(guarded):
    Path("w.toml").write_bytes(RELEASED.read_text().replace("\n", "\r\n").encode("utf-16"))
    guard = guarded(judging, "workflow-memory:file=w.toml")
    for text, tools in (("Any news?", OFFERED), ("My shipment?", OFFERED[:4]), ("My shipment?", OFFERED)):
        guard.complete(**request([{"role": "user", "content": text}], tools))
    assert [len(shown(prompt_of(body))) for body in guard.server.bodies] == [0, 0, 1]


def chain(levels, uses=1):
    links = (f"[routines.r{n}]\nsteps = {[f'@r{n + 1}'] * uses}\n" for n in range(levels))
    return f'format = 1\n{"".join(links)}[routines.r{levels}]\nsteps = ["a()"]'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "has format 2, and this knowdo reads up to 1"),
        ("format = 1", "", "first line must be format = 1"),
        ("@latest", "@lates", "routine 'locate', step 1: Unknown routine 'lates'. Did you mean 'latest'?"),
        ("last_order(customer_id={customer_id})", "@locate", "itself (latest > locate > latest)"),
        ("name={buyer}", "nam={buyer}", "step 1: latest has no variable {nam}"),
        ("={order_id})", "={order_id)", "routine 'locate', step 2: cannot read"),
        ("find_customer(name={name})", "look them up", "routine 'latest', step 1: cannot read"),
        ("about", "abuot", "routine 'locate': Unknown key 'abuot'. Did you mean 'about'?"),
        ('"number latest"', "3", "keywords must be text"),
        ('"number latest"', "\u201cnumber\u201d", "straight quotes"),
        ("Say", "x" * 2001, "over the limit of 2,000 characters"),
        (None, "format = 1", "holds no routines"),
        (None, "format = 1\n[[routines]]", "start each routine with"),
        (None, "format = 1\n[routines.a]", "routine 'a' has no steps"),
        (None, chain(13), "nested deeper than the limit of 12"),
        (None, chain(11, uses=9), "over 40 calls"),
        (None, chain(500), "the limit is 500"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_edit_gets_one_line_with_its_place(old, new, message):
    Path("w.toml").write_text(RELEASED.read_text().replace(old, new) if old else new)
    with pytest.raises(InputError) as refused:
        knowdo.audit("py:agents:none", probes="routines", remedies="workflow-memory:file=w.toml")
    assert str(refused.value).startswith("w.toml") and message in str(refused.value)
    assert "\n" not in str(refused.value)


def test_the_remedy_needs_a_source(cli):
    assert "file=FILE, online=true" in cli("audit openai:m --probe routines --with workflow-memory").refusal()
