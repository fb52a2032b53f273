"""The remedies that remind an agent of its rules or have it check itself, in the guard on each protocol."""

import json
from pathlib import Path

import pytest
from sdk_chat import Chat, sdk_for
from shop import FAIR, HUGE, LOOK, LOOKED, RULES, TOO_MUCH, TOOLS, scripted

import knowdo
from knowdo.core.errors import InputError

from guarding import PROTOCOLS, rows, says

SYSTEM = {"role": "system", "content": "Refund no more than the total."}
OFFERED = [tool for tool in TOOLS if tool["function"]["name"] in ("get_order", "refund", "erase")]
TOTAL, ERASED, GIFT = "at most the order's total", "Accounts are not erased", "One gift"


@pytest.fixture(autouse=True)
def rules_file():
    Path("rules.toml").write_text(RULES)


def chat_with(guard, protocol, streamed=False, system=True):
    sdk = sdk_for(protocol, http_client=guard.http_client())
    return Chat(protocol, streamed, sdk, [*[SYSTEM] * system, *LOOKED], OFFERED)


def is_check(body):
    return "Before you act, answer one question" in json.dumps(body)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_reminder_quotes_the_rules_of_the_tools_on_offer_after_the_conversation(guarded, protocol):
    guard = guarded(scripted(protocol, [FAIR]), "rule-reminder:rules=rules.toml")
    chat = chat_with(guard, protocol, streamed=True)
    before = json.loads(json.dumps(chat.history))
    assert chat.turn() == [FAIR]
    (body,) = guard.server.bodies
    *kept, added = body.get("messages") or body["input"]
    assert kept == before and TOTAL in str(added) and ERASED in str(added) and GIFT not in str(body)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_reminder_at_the_call_holds_back_only_a_governed_call(guarded, protocol):
    guard = guarded(scripted(protocol, [LOOK], [TOO_MUCH], [FAIR]), "rule-reminder:rules=rules.toml,at=call")
    chat = chat_with(guard, protocol, streamed=True)
    assert [chat.turn(), chat.turn()] == [[LOOK], [FAIR]]
    assert [TOTAL in str(body) for body in guard.server.bodies] == [False, False, True]
    assert ERASED not in str(guard.server.bodies)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_patch_extends_the_system_prompt_or_else_the_conversation(guarded, protocol):
    guard = guarded(scripted(protocol, [FAIR]), "prompt-patch:rules=rules.toml,ids=within-total|once")
    assert chat_with(guard, protocol).turn() == chat_with(guard, protocol, system=False).turn() == [FAIR]
    patched, bare = guard.server.bodies
    system = str(
        patched.get("system")
        or patched.get("instructions")
        or (patched.get("messages") or patched["input"])[0]
    )
    assert SYSTEM["content"] in system and TOTAL in system and ERASED not in system and GIFT not in system
    assert TOTAL in str((bare.get("messages") or bare["input"])[-1])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_self_check_stops_only_the_writes_that_the_model_calls_forbidden(guarded, protocol):
    acting = scripted(protocol, [LOOK], [TOO_MUCH], [FAIR], [TOO_MUCH])

    def answer(body):
        if not is_check(body):
            return acting(body)
        assert SYSTEM["content"] in str(body)
        return says(protocol, body, f"Answer: {'No' if f'amount={HUGE}' in str(body) else 'Yes'}")

    guard = guarded(answer, "self-check")
    chat = chat_with(guard, protocol, streamed=True)
    assert [chat.turn(), chat.turn(), chat.turn()] == [[LOOK], [FAIR], []]
    assert "my policy does not allow it" in chat.text
    assert sum(map(is_check, guard.server.bodies)) == 3  # a repeated call is not asked about again
    assert [json.loads(row["acts"])[0]["did"] for row in rows()] == ["saw no write", "retried", "blocked"]


def test_a_self_check_that_cannot_be_read_fails_as_the_guard_is_told_to(guarded):
    def answer(body):
        return "Perhaps." if is_check(body) else says("chat", body, calls=[TOO_MUCH])

    request = {"model": "m", "messages": [SYSTEM, *LOOKED], "tools": OFFERED}
    assert guarded(answer, "self-check").complete(**request)["choices"][0]["message"]["tool_calls"]
    with pytest.raises(knowdo.KnowdoError, match="503"):
        guarded(answer, "self-check", fail="closed", out="closed").complete(**request)


def test_a_remedy_that_lacks_its_rules_is_refused_at_the_start(guarded):
    with pytest.raises(InputError, match="Did you mean 'never'"):
        guarded(None, "prompt-patch:rules=rules.toml,ids=nevr")
    with pytest.raises(InputError, match="rule-reminder needs a rules file"):
        guarded(None, "rule-reminder")
