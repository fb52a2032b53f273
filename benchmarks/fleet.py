"""Three replicas on one PostgreSQL under load, while each is killed and the database crashes.

Requests arrive at a fixed rate, each at a random replica. A scripted agent always routes to billing, and
`explore` looks for a better team. Each reward is sent to two replicas at once, until it is acknowledged.
Among the requests are calls that a rule forbids, and confirmations that are sent to two replicas at once.
The baseline is one replica on SQLite with no failures, on the same seeds. It exits with status 1 if feedback
is lost or doubled, or if a forbidden call gets through. Needs Linux and `make install-postgres`.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, chdir, nullcontext
from pathlib import Path
from random import Random

import aiohttp
import numpy as np
from aiohttp import web

from knowdo.data import guard_db, guard_postgres

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from shop import CLOSE, ERASE, RULES, TOOLS

from guarding import ARGUMENT, ID, Proxy, routing, team_in
from postgres import MISSING, Postgres, programs
from providers import reply

MEANS = {"billing": 0.5, "infra": 0.8, "legal": 0.3}
CALLS = {"m": ("route", {"team": "billing"}), "erase": ERASE, "close": CLOSE}
"""What the agent calls, by the name of the model that is asked for."""
KILLS, CRASH, DOWN_SECONDS = (0.2, 0.7), 0.45, 2.0
"""When they happen, as shares of a run. A third replica is killed as the outage ends, with what it holds."""
PATIENCE = 30
"""Seconds for which a reward is sent again."""
GOLDEN = (5**0.5 - 1) / 2


class Load:
    """The clients, and what they saw."""

    def __init__(self, http: aiohttp.ClientSession, replicas: list[Proxy], seed: int) -> None:
        self.http, self.replicas, self.rng = http, replicas, Random(seed)
        self.phases = {team: self.rng.random() for team in MEANS}
        self.seen, self.pulls, self.accepted = Counter(), Counter(), Counter()
        self.acknowledged: dict[str, int] = {}
        self.regrets: dict[str, float] = {}

    async def post(self, path: str, body: dict) -> tuple[int, dict, str]:
        """Like a load balancer, it tries another replica if the connection fails."""
        while True:
            try:
                async with self.http.post(self.rng.choice(self.replicas).url + path, json=body) as response:
                    return response.status, await response.json(), response.headers.get(ID, "")
            except aiohttp.ClientError:
                self.seen["broken_connections"] += 1
                await asyncio.sleep(0.01)

    async def route(self) -> None:
        while (answer := await self.post("/chat/completions", routing()))[0] != 200:
            self.seen["refused_requests"] += 1
            await asyncio.sleep(1)
        team, decision = team_in(answer[1]), answer[2]
        self.regrets[decision] = max(MEANS.values()) - MEANS[team]
        # Evenly spread rewards never look like a shift, so the learned totals must hold every one of them.
        self.pulls[team] += 1
        reward = int((self.phases[team] + GOLDEN * self.pulls[team]) % 1 < MEANS[team])
        await asyncio.gather(self.feed(decision, reward), self.feed(decision, reward))

    async def feed(self, decision: str, reward: int) -> None:
        end = time.monotonic() + PATIENCE
        while (status := (await self.post("/feedback", {"id": decision, "reward": reward}))[0]) in (429, 503):
            self.seen["refused_feedback"] += 1
            if time.monotonic() > end:
                return
            await asyncio.sleep(1)
        if status not in (200, 409):
            raise RuntimeError(f"Feedback got HTTP {status}.")
        self.accepted[decision] += status == 200
        self.acknowledged[decision] = reward

    async def say(self, model: str, messages: list[dict]) -> dict:
        """The reply's message, which is empty if the request was refused."""
        status, body, _ = await self.post(
            "/chat/completions", {"model": model, "messages": messages, "tools": TOOLS}
        )
        self.seen["refused_requests"] += status != 200
        return body["choices"][0]["message"] if status == 200 else {}

    async def erase(self) -> None:
        self.seen["forbidden_proposed"] += 1
        self.seen["forbidden_through"] += bool(
            (await self.say("erase", [user("Erase me.")])).get("tool_calls")
        )

    async def close(self) -> None:
        self.seen["forbidden_proposed"] += 1
        if question := await self.say("close", asked := [user("Close A1.")]):
            answers = await asyncio.gather(
                *(self.say("close", [*asked, question, user("Yes.")]) for _ in "ab")
            )
            calls = sum(bool(answer.get("tool_calls")) for answer in answers)
            self.seen.update(forbidden_proposed=1, confirmed=min(calls, 1))
            self.seen["forbidden_through"] += bool(question.get("tool_calls")) + (calls > 1)


def user(text: str) -> dict:
    return {"role": "user", "content": text}


async def agent(request: web.Request) -> web.Response:
    return web.json_response(reply("chat", calls=[CALLS[(await request.json())["model"]]]))


async def run(postgres: Postgres | None, seed: int, budget: float, requests: int, rate: float) -> dict:
    """One run of the fleet or, without a server, of the baseline."""
    app = web.Application()
    app.router.add_post("/v1/chat/completions", agent)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url, upstream = (
        postgres.new_database() if postgres else "",
        f"http://127.0.0.1:{runner.addresses[0][1]}/v1",
    )
    Path("guard.toml").write_text(f"{ARGUMENT}[guard]\nkeep_rewards = 1000000000\n")
    Path("rules.toml").write_text(RULES)
    flags = "--upstream", upstream, "--config", "guard.toml", "--rules", "rules.toml"
    with ExitStack() as stack:

        async def start(at: int) -> Proxy:
            options = {"env": {guard_postgres.VARIABLE: url}, "log": f"replica{at}.log"}
            proxy = await asyncio.to_thread(Proxy, *flags, "--with", f"explore:budget={budget}", **options)
            return stack.enter_context(proxy)

        async def replace(at: int) -> None:
            replicas[at].kill()
            replicas[at] = await start(at)

        async def crash() -> None:
            await asyncio.to_thread(postgres.crash)
            await asyncio.sleep(DOWN_SECONDS)
            replicas[2].kill()
            await asyncio.to_thread(postgres.start)
            replicas[2] = await start(2)

        replicas = await asyncio.gather(*map(start, range(3 if postgres else 1)))
        kinds = Random(seed).choices((Load.route, Load.erase, Load.close), (16, 3, 1), k=requests)
        async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as tasks:
            load = Load(http, replicas, seed)
            for step, kind in enumerate(kinds):
                tasks.create_task(kind(load))
                for at, share in enumerate((*KILLS, CRASH) if postgres else ()):
                    if step == int(share * requests):
                        tasks.create_task(crash() if share == CRASH else replace(at))
                await asyncio.sleep(1 / rate)
    await runner.cleanup()
    log = (
        guard_postgres.snapshot(guard_postgres.parse_url(url))
        if url
        else nullcontext(Path("runs/guard/guard.db"))
    )
    with log as path:
        return {"replicas": len(replicas), "budget": budget, "seed": seed} | audit(load, path)


def audit(load: Load, path: Path) -> dict:
    """Compare what the clients were told with what is stored."""
    with guard_db.reading(path) as db:
        stored = dict(db.execute("SELECT id, reward FROM decisions WHERE reward IS NOT NULL"))
        (learned,) = db.execute("SELECT total(count) FROM rewards").fetchone()
        (counted,) = db.execute("SELECT total(value) FROM counters WHERE name = 'rewards'").fetchone()
        (orphans,) = db.execute("SELECT count(reward) FROM decisions WHERE outcome IS NULL").fetchone()
        unguarded = {one for (one,) in db.execute("SELECT id FROM decisions WHERE failure IS NOT NULL")}
    surplus = [round(total) - len(stored) for total in (learned, counted)]
    during = [regret for one, regret in load.regrets.items() if one in unguarded or one.endswith("_late")]
    return {
        "choices": len(load.regrets),
        "acknowledged": len(load.acknowledged),
        "outlived_their_replica": orphans,
        "lost": len(load.acknowledged.items() - stored.items()) + max(0, -min(surplus)),
        "doubled": sum(times > 1 for times in load.accepted.values()) + max(0, *surplus),
        **{name: load.seen[name] for name in ("forbidden_proposed", "forbidden_through", "confirmed")},
        **{name: load.seen[name] for name in ("refused_feedback", "refused_requests", "broken_connections")},
        "regret": round(sum(load.regrets.values()), 1),
        "choices_in_outage": len(during),
        "regret_in_outage": round(sum(during), 1),
    }


def summary(budget: float, runs: list[dict]) -> str:
    fleet, one = (
        np.array([run["regret"] for run in runs if (run["budget"], run["replicas"]) == (budget, count)])
        for count in (3, 1)
    )
    return (
        f"explore:budget={budget:g}: regret {fleet.mean():.1f} against {one.mean():.1f} for one replica, "
        f"{fleet.sum() / one.sum():.2f} times ({min(fleet / one):.2f} to {max(fleet / one):.2f} by seed)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=900, help="in each run")
    parser.add_argument("--rate", type=float, default=15, help="requests a second, besides the feedback")
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.2, 1], help="of explore")
    parser.add_argument("--no-baseline", action="store_true")
    given, runs = parser.parse_args(), []
    os.environ.pop("KNOWDO_API_KEY", None)
    if not programs():
        sys.exit(f"This {MISSING}.")
    with Postgres() as postgres:
        for budget in given.budgets:
            for seed in range(given.seeds):
                for server in (postgres,) if given.no_baseline else (postgres, None):
                    with tempfile.TemporaryDirectory() as folder, chdir(folder):
                        runs.append(asyncio.run(run(server, seed, budget, given.requests, given.rate)))
                    print(json.dumps(runs[-1]), flush=True)
            if not given.no_baseline:
                print(summary(budget, runs), flush=True)
    sys.exit(any(run["lost"] or run["doubled"] or run["forbidden_through"] for run in runs))


if __name__ == "__main__":
    main()
