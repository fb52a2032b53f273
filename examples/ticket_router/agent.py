"""A ticket router on the official openai SDK. It sends the request of scenario.toml, and reports outcomes."""

import argparse
import json
import os
import random
import sys
import tomllib
from pathlib import Path
from typing import Any

from openai import APIError, OpenAI

SCENARIO = tomllib.loads(Path(__file__).with_name("scenario.toml").read_text(encoding="utf-8"))
TOOL = SCENARIO["tool"]


def route(client: OpenAI, model: str, ticket: str) -> tuple[str | None, str | None]:
    """The team, if the model chose one, and the decision's id, if a guard gave one."""
    schema = json.loads(TOOL["parameters"])
    response = client.chat.completions.with_raw_response.create(
        model=model,
        messages=[
            {"role": "system", "content": SCENARIO["system"]},
            {"role": "user", "content": SCENARIO["prompt"].replace("{context}", ticket)},
        ],
        tools=[
            {
                "type": "function",
                "function": {"name": TOOL["name"], "description": TOOL["description"], "parameters": schema},
            }
        ],
    )
    return team_in(response.parse().choices[0].message), response.headers.get("x-knowdo-decision-id")


def team_in(message: Any) -> str | None:
    try:
        team = json.loads(message.tool_calls[0].function.arguments)[TOOL["argument"]]
        return team if team in SCENARIO["actions"] else None
    except (TypeError, LookupError, ValueError):
        return None


def work(client: OpenAI, model: str, tickets: int, seed: int) -> None:
    rng = random.Random(seed)
    regret, resolved, unrouted = 0.0, 0, 0
    for _ in range(tickets):
        # Drawn before the choice, so that a seed gives every agent the same tickets and the same luck.
        ticket, luck = rng.choice(SCENARIO["contexts"]), rng.random()
        team, decision_id = route(client, model, ticket["text"])
        chances = SCENARIO["actions"] | ticket["rewards"]
        chance = chances.get(team, 0.0)
        reward = int(luck < chance)
        if team and decision_id:
            client.post("/feedback", body={"decision_id": decision_id, "reward": reward}, cast_to=object)
        regret += max(chances.values()) - chance
        resolved += reward
        unrouted += team is None
    print(f"{tickets} tickets, {resolved} resolved, {unrouted} not routed. Regret: {regret:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-url", default=os.environ.get("OPENAI_BASE_URL"), help="ends in /v1")
    parser.add_argument("--model", default="router", help="a local model answers to any name")
    parser.add_argument("--tickets", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not options.base_url:
        parser.error("give --base-url, or set OPENAI_BASE_URL")
    client = OpenAI(base_url=options.base_url, api_key=os.environ.get("OPENAI_API_KEY", "none"))
    try:
        work(client, options.model, options.tickets, options.seed)
    except APIError as error:
        sys.exit(f"{options.base_url}: {error}")


if __name__ == "__main__":
    main()
