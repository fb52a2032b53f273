"""What `knowdo serve` costs, beside direct calls and the LiteLLM proxy, all to one loopback upstream.

Each proxy has one worker, and knowdo writes its trail. LiteLLM belongs in an environment of its own:
`pip install 'litellm[proxy]==1.108.22' httptools`. Needs Linux. Run it on a quiet machine.
"""

import argparse
import asyncio
import itertools
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import numpy as np
import tomli_w
import uvloop
from proxy_load import KEY, PAUSE, TEAMS, Client, Reply

TARGETS = (
    "Targets: under 1 ms added to the [direct time] with no rule firing, and 10 times LiteLLM; under 2 ms "
    "with ten rules on 40 messages; under 400 MB with the large bodies."
)
QUICK = {"rounds": 10, "calls": 20, "bursts": 3, "seconds": 1.0, "warm": 15}
LARGE_BODIES, LARGE_BYTES = 10, 30_000_000
PARTS = ("latency", "throughput", "streams", "memory", "rules", "large")
CHOICE = f'[choice]\nkind = "argument"\ntool = "route"\nargument = "team"\nactions = {TEAMS}\n'
ACCOUNT = 'calls.last("get_account", {"id": "A3"})'
RULES = (
    f"args.team in {TEAMS}",
    "size(args.note) > 0 && size(args.note) <= 200",
    '!args.note.matches("[0-9]{16}")',
    f"{ACCOUNT}.open",
    f"args.team in {ACCOUNT}.teams",
    f"sum({ACCOUNT}.invoices.map(invoice, invoice.total)) < 1000",
    'calls.last("get_account").invoices.all(invoice, invoice.paid)',
    'now > timestamp("2025-01-01T00:00:00Z")',
    '!calls.exists(call, call.tool == "route")',
    'messages.exists(message, message.role == "user" && message.text.contains("invoice"))',
)
"""The call in the reply passes them all."""
GOVERNING = {"no rules": (), "ten rules, three on the call": (1, 4, 8), "ten rules on the call": range(10)}
MESSAGES = 40
FETCHED = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
"""Files that LiteLLM downloads unless told to read its own copies."""
LITELLM_ENV = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    "LITELLM_TELEMETRY_DISABLED": "True",
    **{f"LITELLM_LOCAL_{name}": "True" for name in FETCHED},
}
RNG = Random(0)


@dataclass
class Target:
    name: str
    port: int
    pid: int
    trail: Path | None = None
    exact: bool = True
    """Its replies must be the upstream's, byte for byte."""
    requests: int = 0
    errors: Counter = field(default_factory=Counter)
    teams: dict[str, str | None] = field(default_factory=dict)
    rewards: dict[str, int] = field(default_factory=dict)
    """Both by decision id."""


@contextmanager
def running(command: list, folder: Path, env: dict[str, str] | None = None) -> Iterator[tuple[int, int]]:
    """The port, which ends the command, and the process. It sees none of the caller's keys or proxies."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (folder / "log").open("w") as log:
        child = subprocess.Popen(
            [*map(str, command), str(port)],
            cwd=folder,
            env={"PATH": os.defpath, "HOME": str(folder), **(env or {})},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 180
        while not listening(port):
            if child.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{folder.name} did not start:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.1)
        yield port, child.pid
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        if "Traceback" in (said := (folder / "log").read_text()):
            print(f"{folder.name} logged:\n{said[-2000:]}", file=sys.stderr)


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def direct(stack: ExitStack, root: Path) -> Target:
    (folder := root / "direct").mkdir()
    command = [sys.executable, Path(__file__).resolve().with_name("proxy_load.py")]
    return Target("direct", *stack.enter_context(running(command, folder)))


def knowdo(
    stack: ExitStack, root: Path, url: str, name: str, explores: bool, governing: Collection[int] = ()
) -> Target:
    (folder := root / name).mkdir()
    (folder / "guard.toml").write_text(CHOICE)
    remedy = ["--config", "guard.toml", "--with", "explore"] * explores
    if governing:
        entries = [
            {"id": f"r{at}", "text": one, "tools": ["route" if at in governing else "close"], "require": one}
            for at, one in enumerate(RULES)
        ]
        (folder / "rules.toml").write_text(tomli_w.dumps({"rule": entries}))
        remedy += ["--rules", "rules.toml"]
    command = [sys.executable, "-m", "knowdo", "serve", "--upstream", url, "--out", ".", *remedy, "--port"]
    source = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    return Target(
        name, *stack.enter_context(running(command, folder, source)), folder / "guard.db", not explores
    )


def litellm(stack: ExitStack, root: Path, url: str, binary: Path) -> Target:
    (folder := root / "litellm").mkdir()
    model = {"model": "openai/gpt-4o-mini", "api_base": url, "api_key": KEY}
    config = {
        "model_list": [{"model_name": "gpt-4o-mini", "litellm_params": model}],
        "litellm_settings": {"telemetry": False, "set_verbose": False},
        "router_settings": {"num_retries": 0},  # a retry would hide an error
        "general_settings": {"master_key": KEY, "disable_spend_logs": True},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    flags = ["--config", "config.yaml", "--host", "127.0.0.1", "--num_workers", 1, "--keepalive_timeout", 75]
    started = stack.enter_context(running([binary, *flags, "--port"], folder, LITELLM_ENV))
    said = subprocess.check_output([binary, "--version"], cwd=folder, env=LITELLM_ENV, text=True)
    return Target(f"LiteLLM {said.split()[-1]}", *started, exact=False)


def family(pid: int) -> list[int]:
    """A process and its children, such as those that run rules."""
    children = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # a thread has ended
            children += map(int, (task / "children").read_text().split())
    return [pid, *children]


def cpu_seconds(target: Target) -> float:
    """From each process's CPU clock, since /proc counts only whole ticks."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in family(target.pid))


def status_mb(pid: int, name: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024 / 1e6


def resident_mb(target: Target) -> float:
    return sum(status_mb(pid, "VmRSS") for pid in family(target.pid))


async def chat(target: Target, client: Client, **shape: int) -> Reply:
    return tally(target, await client.chat(**shape))


def tally(target: Target, reply: Reply) -> Reply:
    target.requests += 1
    if reply.status != 200:
        target.errors[f"status {reply.status}" if reply.status else "broken connection"] += 1
    elif not reply.team or (target.exact and not reply.exact):
        target.errors["wrong body"] += 1
    elif target.trail and (not reply.id or reply.id in target.teams):
        target.errors["no id of its own"] += 1
    if reply.id:
        target.teams[reply.id] = reply.team
    return reply


async def reward(target: Target, client: Client, reply: Reply) -> None:
    """The agent always picks the worst team, so `explore` goes on overriding it."""
    paid = int(RNG.random() < 0.3 + 0.1 * TEAMS.index(reply.team or TEAMS[0]))
    answer = await client.post(b"feedback", json.dumps({"decision_id": reply.id, "reward": paid}).encode())
    target.requests += 1
    if answer.status == 200:
        target.rewards[reply.id] = paid
    else:
        target.errors[f"feedback status {answer.status}"] += 1


async def together(target: Target, count: int, work: Callable[[Client], Awaitable]) -> list:
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(Client(target.port))) for _ in range(count)]
        return await asyncio.gather(*map(work, clients))


async def warm(target: Target, calls: int, **shape: int) -> None:
    async def work(client: Client) -> None:
        for n in range(calls):
            reply = await chat(target, client, streamed=n % 5 == 0, **shape)
            if target.trail:
                await reward(target, client, reply)

    await together(target, 4, work)


def shuffled(targets: list[Target]) -> list[Target]:
    return RNG.sample(targets, len(targets))


def row(label: str, cells: Iterable[object]) -> None:
    print(f"| {label} | {' | '.join(map(str, cells))} |", flush=True)


def interval(statistic: Callable[[np.ndarray], float], rounds: int, form: str) -> str:
    """The statistic of all the rounds, and its 95% bootstrap interval over them."""
    draws = np.random.default_rng(0).integers(rounds, size=(2000, rounds))
    low, high = np.percentile([statistic(draw) for draw in draws], (2.5, 97.5))
    return f"{statistic(np.arange(rounds)):{form}} ({low:{form}} to {high:{form}})"


def added(own: np.ndarray, base: np.ndarray, rank: int) -> str:
    if own is base:
        return f"[{np.percentile(base, rank):.2f}]"
    return interval(lambda at: np.percentile(own[at], rank) - np.percentile(base[at], rank), len(own), ".2f")


async def latency(targets: list[Target], rounds: int, calls: int, shapes: dict[str, dict]) -> None:
    for label, shape in shapes.items():
        taken = {target.name: np.zeros((rounds, calls)) for target in targets}
        starts = [*map(cpu_seconds, targets)]
        for at in range(rounds):
            for target in shuffled(targets):
                with closing(Client(target.port)) as client:
                    replies = [await chat(target, client, **shape) for _ in range(calls + 1)]
                # The first opens the connection.
                ends = [
                    (r.first if label == "first event" and r.first else r.end) - r.start for r in replies[1:]
                ]
                taken[target.name][at] = 1000 * np.array(ends)
        for name, rank in (("median", 50), ("p99", 99)):
            row(f"ms added, {label}, {name}", (added(own, taken["direct"], rank) for own in taken.values()))
        used = (cpu_seconds(target) - start for target, start in zip(targets, starts, strict=True))
        row(f"CPU ms, {label}", (f"{1000 * seconds / rounds / (calls + 1):.2f}" for seconds in used))


async def saturated(target: Target, concurrency: int, seconds: float) -> tuple[int, float, float]:
    """Correct replies, seconds, and seconds of the target's CPU."""

    async def work(client: Client) -> int:
        count = 0
        while time.perf_counter() < start + seconds:
            count += bool((await chat(target, client)).team)
        return count

    start, used = time.perf_counter(), cpu_seconds(target)
    count = sum(await together(target, concurrency, work))
    wall = time.perf_counter() - start
    await asyncio.sleep(0.2)  # work that is left for after the reply counts as CPU
    return count, wall, cpu_seconds(target) - used


async def throughput(targets: list[Target], concurrency: int, rounds: int, seconds: float) -> None:
    found = {target.name: [] for target in targets}
    for target in targets:
        await saturated(target, concurrency, seconds / 4)
    for _ in range(rounds):
        for target in shuffled(targets):
            found[target.name].append(await saturated(target, concurrency, seconds))
    counts, walls, cpus = np.array([*found.values()]).transpose(2, 0, 1)
    rates = counts / walls

    def ratio(own: np.ndarray) -> str:
        return interval(lambda at: own[at].mean() / rates[-1][at].mean(), rounds, ".1f")

    row(f"requests a second, {concurrency} at once", (f"{own.mean():,.0f}" for own in rates))
    if targets[-1].name.startswith("LiteLLM"):
        row("times LiteLLM", ["", *map(ratio, rates[1:-1]), 1])
    row("CPU ms a request", (f"{ms:.2f}" for ms in 1000 * cpus.sum(1) / counts.sum(1)))


async def crowded(target: Target, crowd: int) -> list[str]:
    """The upstream finishes no stream until all are open, so a correct one has overlapped all the others."""
    before = target.errors.total()
    replies = await together(target, crowd, lambda client: chat(target, client, streamed=True, crowd=crowd))
    firsts = [reply.first - reply.start for reply in replies if reply.first] or [np.nan]
    return [
        f"{target.errors.total() - before}",
        f"{sum(reply.exact for reply in replies)}",
        f"{min(r.end for r in replies) - max(r.start for r in replies):.1f}",
        f"{np.median(firsts):.2f}, {max(firsts):.2f}",
    ]


async def streams(targets: list[Target], crowd: int) -> None:
    labels = ("errors", "same bytes", "seconds with all open", "seconds to first event, median and most")
    for label, *cells in zip(labels, *[await crowded(target, crowd) for target in targets], strict=True):
        row(f"{crowd} streams, {label}", cells)


async def memory(target: Target, concurrency: int, requests: int) -> None:
    """Of every four requests, two are plain, one is streamed and one is feedback."""
    turns, samples, slowest = itertools.count(), [], 0.0

    async def work(client: Client) -> None:
        nonlocal slowest
        while next(turns) < requests // 40:
            replies = [await chat(target, client, streamed=streamed) for streamed in (False, True, False)]
            await reward(target, client, RNG.choice(replies))
            slowest = max(slowest, *(reply.end - reply.start for reply in replies))

    for tenth in range(11):
        if tenth:
            turns, slowest = itertools.count(), 0.0
            await together(target, concurrency, work)
        sizes = [Path(f"{target.trail}{end}").stat().st_size / 1e6 for end in ("", "-wal")]
        files = len([*Path(f"/proc/{target.pid}/fd").iterdir()])
        figures = (f"{mb:.1f}" for mb in (resident_mb(target), *sizes))
        samples.append([f"{target.requests:,}", *figures, files, f"{1000 * slowest:.0f}" if tenth else ""])
    labels = ("resident MB", "guard.db MB", "guard.db-wal MB", "open files", "slowest ms")
    print()
    for label, *cells in zip(("explore, after requests", *labels), *samples, strict=True):
        row(label, cells)


async def large(target: Target) -> None:
    """Each client sends its body again after a 503, until all have their replies. The rules read it all."""
    refused, before, peak = 0, resident_mb(target), 0.0

    async def work(client: Client) -> None:
        nonlocal refused
        while (reply := await client.chat(LARGE_BYTES, length=MESSAGES)).status == 503 and not reply.id:
            refused += 1
            await asyncio.sleep(1 + RNG.random())
        tally(target, reply)

    sending = asyncio.ensure_future(together(target, LARGE_BODIES, work))
    while not (await asyncio.wait([sending], timeout=0.005))[0]:
        peak = max(peak, resident_mb(target))
    sending.result()
    most = sum(status_mb(pid, "VmHWM") for pid in family(target.pid))
    print(
        f"\n{LARGE_BODIES} bodies of {LARGE_BYTES / 1e6:g} MB, rules' workers included: {before:.0f} MB "
        f"before, {peak:.0f} MB at most, {most:.0f} MB as the sum of the remaining processes' peaks, and "
        f"{resident_mb(target):.0f} MB after. {refused} got 503 and were sent again."
    )


def check_trail(target: Target) -> str:
    """One finished row for each reply, with the team that the client got and the reward that it gave."""
    with closing(sqlite3.connect(target.trail)) as db:
        rows = db.execute("SELECT id, status, outcome, sent, reward, failure FROM decisions").fetchall()
    wanted = {
        (key, 200, "ok", None if target.exact else team, target.rewards.get(key), None)
        for key, team in target.teams.items()
    }
    target.errors += Counter({"row missing or wrong": len(wanted - set(rows))})
    target.errors += Counter({"row without a reply": len(rows) - len(wanted)})
    overridden = sum(team != TEAMS[0] for team in target.teams.values())
    return f", {len(rows):,} rows for {len(wanted):,} replies, {overridden:,} overridden"


async def measure(stack: ExitStack, root: Path, args: argparse.Namespace) -> list[Target]:
    targets = [direct(stack, root)]
    url = f"http://127.0.0.1:{targets[0].port}/v1"
    peers = (
        [litellm(stack, root, url, args.litellm.absolute())]
        if args.litellm and {*args.parts} - {"memory", "large"}
        else []
    )
    if set(args.parts) - {"memory", "rules", "large"}:
        targets += [knowdo(stack, root, url, "knowdo", False), knowdo(stack, root, url, "explore", True)]
        targets += peers
        for target in targets:
            await warm(target, args.warm)
        row("", (target.name for target in targets))
    if "latency" in args.parts:
        shapes = {"2 kB": {}, "100 kB": {"size": 100_000}, "first event": {"streamed": True}}
        await latency(targets, args.rounds, args.calls, shapes)
    if "throughput" in args.parts:
        await throughput(targets, args.concurrency, args.bursts, args.seconds)
    if "streams" in args.parts:
        await streams(targets, args.streams)
    if "rules" in args.parts:
        own = [knowdo(stack, root, url, name, False, governing) for name, governing in GOVERNING.items()]
        compared = [targets[0], *own, *peers]
        for target in compared:
            await warm(target, args.warm, length=MESSAGES)
        print()
        row(f"{MESSAGES} messages", (target.name for target in compared))
        shapes = {"whole reply": {"length": MESSAGES}, "last event": {"length": MESSAGES, "streamed": True}}
        await latency(compared, args.rounds, args.calls, shapes)
        targets += [target for target in compared if not any(target is known for known in targets)]
    if "large" in args.parts:
        targets.append(knowdo(stack, root, url, "ten rules, large bodies", False, range(10)))
        await warm(targets[-1], args.warm, length=MESSAGES)
        await large(targets[-1])
    if "memory" in args.parts:
        targets.append(knowdo(stack, root, url, "explore, memory", True))
        with closing(Client(targets[-1].port)) as client:
            await chat(targets[-1], client)  # it listens before it has opened the trail
        await memory(targets[-1], args.concurrency, args.requests)
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--litellm", type=Path, metavar="BINARY", help="without it, LiteLLM is left out")
    parser.add_argument("--rounds", type=int, default=25, help="of latency")
    parser.add_argument("--calls", type=int, default=40, help="to each target in a round")
    parser.add_argument("--bursts", type=int, default=5, help="rounds of throughput")
    parser.add_argument("--seconds", type=float, default=2, help="for each target in a burst")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--requests", type=int, default=100_000, help="over which memory is followed")
    parser.add_argument("--warm", type=int, default=75, help="calls on each of 4 connections, before timing")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, and no streams or memory part")
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    args = parser.parse_args()
    args.parts = args.parts or [one for one in PARTS if not (args.quick and one in ("streams", "memory"))]
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Intervals are 95%, over rounds.")
    print(TARGETS)
    print(f"explore reads a stream whole, so its first event waits out a pause of {1000 * PAUSE:g} ms.\n")
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        targets = uvloop.run(measure(stack, Path(root), args))
        print()
        for target in targets:
            trail = check_trail(target) if target.trail else ""
            print(f"{target.name}: {target.requests:,} requests{trail}, errors: {dict(target.errors) or 0}")
    sys.exit(any(target.errors for target in targets))


if __name__ == "__main__":
    main()
