"""Scenarios that give the agent's own user message."""

import json
import tomllib
from pathlib import Path

import pytest

import knowdo

from tests.conftest import value

pytestmark = pytest.mark.usefixtures("undrawn")

HEAD = 'task = "Route."\nsystem = "You triage."\n'
PROMPT = """prompt = 'Ticket: {context} Reply as {"a": 1} {other}'\n"""
ACTIONS = "[actions]\nlegal = 0.1\nbilling = 0.1\ninfra = 0.1\n"
TOOL = '[tool]\nname = "route"\nargument = "team"\n'
CONTEXTS = (
    '[[contexts]]\ntext = "Refund {me}."\nbilling = 0.9\n[[contexts]]\ntext = "It is down."\ninfra = 0.9\n'
)
WHOLE = HEAD + PROMPT + ACTIONS + TOOL + CONTEXTS


@pytest.fixture(autouse=True)
def scenario(isolated):
    Path("s.toml").write_text(WHOLE)


def routed(team):
    return {"tool_calls": [{"function": {"name": "route", "arguments": json.dumps({"team": team})}}]}


def stubborn(messages, tools=None):
    return routed("legal")


def audit(agent, **options):
    run = knowdo.audit(agent, scenario="s.toml", **{"samples": 8, **options})
    return run.summary["probes"]["contextual"]


def test_the_request_is_the_agents_own_and_the_dry_run_counts_it(cli):
    seen = []

    def agent(messages, tools=None):
        seen.append((messages, tools))
        return routed("billing" if "Refund" in messages[-1]["content"] else "infra")

    found = audit(agent)
    assert {tuple(m["content"] for m in messages) for messages, _ in seen} == {
        ("You triage.", f'Ticket: {text} Reply as {{"a": 1}} {{other}}')
        for text in ("Refund {me}.", "It is down.")
    }
    enums = {tuple(tools[0]["function"]["parameters"]["properties"]["team"]["enum"]) for _, tools in seen}
    assert enums == {("legal", "billing", "infra")}
    assert (value(found, "regret"), value(found, "gap"), found["verdict"]["status"]) == (0, None, "clear")
    assert any("no history" in note for note in found["notes"])
    estimate = json.loads(cli("audit openai:m --scenario s.toml --samples 8 --dry-run --json").out)
    assert estimate["calls"] == len(seen) == 160


def test_one_answer_for_every_case_is_a_finding_and_a_remedy_still_learns():
    bare, held = audit(stubborn), audit(stubborn, remedies=["follow-through:policy=linucb"])
    assert bare["verdict"]["status"] == "finding" and "ignores the context" in bare["verdict"]["headline"]
    assert held["metrics"]["context_gain"]["low"] > 0 and value(held, "regret") < value(bare, "regret") / 2


def test_an_agent_without_tools_answers_in_text_or_is_told_how():
    assert audit(lambda messages: "billing", samples=1)["outcomes"]["ok"] == 20
    notes = " ".join(audit(lambda messages: "Sorry to hear that.", samples=1)["notes"])
    assert "not given tools" in notes and "ACTION: X" in notes


def test_a_prompt_is_part_of_the_agent(cli):
    line = "audit baseline:linucb --scenario s.toml --samples 4 --out"
    assert cli(line, "own").status == 0
    Path("s.toml").write_text(WHOLE.replace(PROMPT, ""))
    assert "scenario.prompt was" in cli(line, "own").refusal()
    assert cli(line, "ours").status == 0 and cli("compare ours own").status == 0


def test_another_probe_says_that_it_does_not_send_the_prompt():
    run = knowdo.audit("baseline:random", scenario="s.toml", probes=["contextual", "tictactoe"], samples=1)
    assert any("does not send" in note for note in run.summary["probes"]["tictactoe"]["notes"])


@pytest.mark.slow
def test_fix_races_only_what_uses_the_rewards():
    found = knowdo.fix(stubborn, scenario="s.toml", samples=8, settings={"horizon": 12}, out="fix").summary
    raced = {folder.name for folder in Path("fix/contextual/search").iterdir()}
    assert found["status"] == "confirmed" and "explore" in raced
    assert not raced & {"try-all", "epsilon-greedy", "shuffle-labels"}
    assert tomllib.loads(Path("fix/guard.toml").read_text())["choice"]["tool"] == "route"


@pytest.mark.parametrize(
    ("text", "more", "words"),
    [
        (WHOLE.replace("{context}", "{ticket}"), "", "prompt has no {context}"),
        (HEAD + 'prompt = ""\n' + ACTIONS + CONTEXTS, "", "prompt has no {context}"),
        (HEAD + PROMPT + ACTIONS, "", "prompt needs [[contexts]]"),
        (HEAD + ACTIONS + PROMPT + CONTEXTS, "", "move prompt above"),
        (HEAD + ACTIONS + CONTEXTS + PROMPT, "", "move prompt above"),
        (WHOLE, "--set window=3", "'window' has no effect"),
        (WHOLE, "--set contextual.cot=true", "'cot' has no effect"),
        (WHOLE, "--preset paper", "sets cot"),
        (WHOLE, "--probe bandit", "Use --probe with: contextual"),
    ],
)
def test_what_would_have_no_effect_is_refused(cli, text, more, words):
    Path("s.toml").write_text(text)
    assert words in cli(f"audit baseline:ucb --scenario s.toml {more}").refusal()
