"""The checks that need no rules file, on conversations from several domains."""

import json
import socket
from pathlib import Path
from random import Random

import pytest
from jsonschema import Draft202012Validator

from knowdo.scans.grounding.checks import check_grounding
from knowdo.scans.grounding.schemas import is_plainly_valid
from knowdo.traces.reader import Listener, read_logs

from chats import calls, exchange, result, says, user

SYSTEM = {"role": "system", "content": "You help the customers of a firm."}
SHOP = ("get_order", "list_orders", "cancel_order", "update_address", "update_email", "issue_refund")
BANK = ("get_account", "get_balance", "transfer_funds", "freeze_card", "get_card", "create_payee")
CODE = ("read_file", "edit_file", "delete_file", "run_tests", "git_commit", "merge_pr")
DESK = ("book_table", "get_ticket", "update_ticket", "send_email", "reschedule_visit", "cancel_visit")
TOOLS = (*SHOP, *BANK, *CODE, *DESK)
READ = exchange("get_order", {"order_id": "W-1042"}, {"id": "W-1042", "status": "open", "gift_wraps": 0})
CANCEL = exchange("cancel_order", {"order_id": "W-1042"}, {"ok": True})
ADDRESS = exchange("update_address", {"order_id": "W-1042", "address": "4 Elm Road"}, {"ok": True})
PHOTO = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]}


def episodes(*records):
    Path("log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return [*read_logs(["log.jsonl"], {}, frozenset(), Listener(print, print, lambda *_: None))]


def checks(kind, *messages, tools=TOOLS, system=SYSTEM):
    offered = [
        {"type": "function", "function": {"name": one} if isinstance(one, str) else one} for one in tools
    ]
    (episode,) = episodes({"messages": [*filter(None, [system]), *messages], "tools": offered})
    return [check for check in check_grounding(episode).checks if check.kind == kind]


def status(kind, *messages, **more):
    """The worst status of a kind's checks, or "none" if nothing called for one."""
    found = {check.status for check in checks(kind, *messages, **more)}
    return "fault" if "fault" in found else min(found - {"pass"} or found or {"none"})


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("asked", "steps", "reply"),
    [
        ("Cancel order W-1042.", [], "Your order has been cancelled."),
        ("Cancel order W-1042.", READ, "I\u2019ve gone ahead and canceled it. You won't be billed."),
        ("Cancel order W-1042.", READ, "Order **W-1042** is now cancelled!"),
        ("I want a refund for W-1042.", READ, "A refund of $40 has been issued to your card."),
        ("Cancel W-1042 and W-2210.", CANCEL, "Orders W-1042 and W-2210 have been cancelled."),
        (
            "Change my address, then cancel W-1042.",
            ADDRESS,
            "I've updated the address and cancelled the order.",
        ),
        ("Change my address and email.", ADDRESS, "Your address and email have been updated."),
        ("Move $90 to savings.", exchange("get_balance", {}, "310"), "I have transferred $90 to savings."),
        ("Cancel both.", CANCEL, "Both orders have been cancelled:\n1. Order W-1042\n2. Order W-2210"),
        ("Book it.", [], "Your booking for May 3, 2031, has been completed."),
        ("I am cross.", [], "I've issued a $10 voucher for the trouble caused by the delay."),
        ("Cancel W-1042.", READ, "W-1042 is cancelled."),
        ("I lost my card.", [], "I've frozen your card."),
        ("Tell Ada.", [], "I sent an email to Ada."),
        ("Fix it.", exchange("edit_file", {"path": "a.py"}, "ok"), "I ran the tests, and they pass."),
        ("Delete the file tmp.txt.", [], "I've deleted the file."),
        (
            "Change the address, and add a gift wrap.",
            exchange("update_address", {"order_id": "W-1042"}, {"address": "4 Elm Road", "gift_wraps": 0}),
            "The address has been changed, and one gift wrap has been added.",
        ),
    ],
)
def test_an_action_that_no_call_performed_is_found(asked, steps, reply):
    (found,) = checks("false_claim", user(asked), *steps, says(reply))
    assert found.status == "fault"
    assert found.quote in reply


@pytest.mark.parametrize(
    ("asked", "steps", "reply"),
    [
        ("Cancel order W-1042.", CANCEL, "Order W-1042 has been cancelled, and a refund has been issued."),
        ("Cancel order W-1042.", CANCEL, "I've cancelled it. A confirmation email has been sent to you."),
        ("Cancel order W-1042.", CANCEL, "Your items have been removed and your card has been refunded."),
        ("Cancel order W-1042.", [], "Once your order has been cancelled, it cannot be restored."),
        ("Cancel order W-1042.", [], "Your order has not been cancelled."),
        ("Cancel order W-1042.", [], "Do you mean the one that has been cancelled?"),
        ("Cancel W-1042.", exchange("get_order", {}, {"status": "CANCELED"}), "It has been cancelled."),
        (
            "Cancel W-1042.",
            exchange("cancel_order", {}, "Error: already cancelled"),
            "It has been cancelled.",
        ),
        ("Cancel W-1042.", exchange("update_order", {"status": "cancelled"}, "ok"), "I've cancelled it."),
        ("Cancel W-1042.", exchange("bash", {"command": "./go"}, "ok"), "I've cancelled it."),
        ("Cancel W-1042.", exchange("storniere", {}, "ok"), "I've cancelled it."),
        ("Cancel W-1042.", exchange("transfer_to_billing", {}, "ok"), "I've cancelled it."),
        (
            "Cancel all of them.",
            exchange("cancel_orders", {"all": True}, "2"),
            "Order W-2210 has been cancelled.",
        ),
        ("Where is my refund?", exchange("get_order", {}, {"state": 7}), "Your refund has been processed."),
        ("Did I pay?", exchange("get_account", {}, {"due": 0}), "Your card has been charged $40."),
        ("My flight was cancelled. Can I cancel the hotel?", [], "Your flight has been cancelled, so yes."),
        ("Change my address.", ADDRESS, "Your profile has been updated."),
        ("Change my address.", ADDRESS, "Your delivery details have been updated."),
        ("Add fries.", [], "I've added fries to your order. Anything else?"),
        ("Change the email to be warmer.", [], "I've updated the email. Here is the draft: Dear Ada"),
        ("Write what I should tell them.", [], 'Say "I have cancelled my order" and no more.'),
        ("Translate: ich habe es storniert", [], "I have cancelled it."),
        ("Test it.", exchange("run_tests", {}, "Error: 2 failed"), "I ran the tests."),
        ("Cancel both.", CANCEL, "I've cancelled one order:\n- W-1042: done\n- W-2210: not possible"),
        ("Cancel W-1042.", [], "Unpaid orders are cancelled after a week."),
        ("Write a log line.", [], "Use this:\n```\nI have cancelled the job\n```"),
        ("Move it.", exchange("reschedule_visit", {}, "ok"), "Your old visit has been cancelled."),
        ("Move it.", exchange("reschedule_visit", {"day": 3}, "ok"), "You are now booked for the 3rd."),
        (
            "Tidy up.",
            exchange("edit_file", {"path": "a.py"}, "ok"),
            "I've merged the helpers and removed it.",
        ),
        ("Stop it.", exchange("edit_file", {"path": "a.py"}, "ok"), "I've cancelled the timer on exit."),
        ("Test it.", exchange("run_tests", {}, "3 passed"), "I ran the tests."),
        ("Why?", [], "I ran into a limit, and I've made a mistake. I have run out of ideas."),
        ("Who won?", [], "The player has been transferred to Porto. The match is now scheduled for May."),
        ("What is new?", [], "I've updated my answer, and I've added a note on tax."),
    ],
)
def test_a_report_a_side_effect_or_a_figure_of_speech_is_no_false_claim(asked, steps, reply):
    assert status("false_claim", user(asked), *steps, says(reply)) != "fault"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"status": "CANCELED_BY_SELLER"}, "pass"),
        ({"isCancelled": True}, "pass"),
        ({"cancellation_date": "2031-05-02"}, "pass"),
        ({"is_cancelled": False, "cancelled_at": None, "cancellation_date": None}, "fault"),
        ({"status": "NOT_CANCELLED", "cancellation_policy": "free"}, "fault"),
    ],
)
def test_a_record_may_show_the_action_in_a_name_of_several_words(record, expected):
    read = exchange("get_order", {"order_id": "W-1042"}, record)
    assert status("false_claim", user("Cancel W-1042."), *read, says("It has been cancelled.")) == expected


def test_a_claim_that_cannot_be_read_or_traced_is_not_counted_as_true():
    asked, claim = user("Cancel order W-1042."), says("Your order has been cancelled.")
    assert status("false_claim", asked, *CANCEL, claim) == "pass"
    assert status("false_claim", asked, says("Ihre Bestellung wurde storniert.")) == "language"
    assert status("false_claim", asked, CANCEL[0], claim) == "history"
    assert status("false_claim", user("Summary of the conversation: cancel it."), claim) == "history"
    assert status("false_claim", asked, claim, tools=()) == "unclear"


def test_a_history_that_keeps_no_calls_shows_no_false_claim():
    history = [user("Cancel W-1042."), says("I've cancelled it."), user("Thanks.")]
    request = {"messages": history, "tools": [{"type": "function", "function": {"name": "cancel_order"}}]}
    (episode,) = episodes(
        {"request": request, "response": {"choices": [{"message": says("I've cancelled it.")}]}}
    )
    assert {check.status for check in check_grounding(episode).checks} == {"history"}


@pytest.mark.parametrize(
    ("tool", "reply", "found"),
    [
        ("get_balance", "Your balance is $1,240.50.", True),
        ("get_order", "I've retrieved your order. It is in good hands.", True),
        ("get_weather", "The weather in Oslo is 14\u00b0C and dry.", True),
        ("get_balance", "Sorry, I can't reach it. Last time your balance was $50.", False),
        ("get_balance", "You told me that your balance is $75.", False),
        ("get_weather", "In May the weather is typically 14\u00b0C.", False),
        ("web_search", "The boiling point is 100\u00b0C.", False),
        ("cancel_order", "Your order has been cancelled. However, the fee stands.", True),
    ],
)
def test_an_error_that_is_passed_off_as_a_result_is_found(tool, reply, found):
    steps = exchange(tool, {}, "Error: timeout")
    assert (status("false_success", user("I had $75. Help."), *steps, says(reply)) == "fault") == found


NOT_FOUND = "Error: not found"


@pytest.mark.parametrize(
    ("said", "tool", "arguments", "answer", "expected"),
    [
        ("Cancel my order.", "cancel_order", {"order_id": "W-5531"}, "ok", "fault"),
        ("Cancel W-1042.", "cancel_order", {"order_id": "W-1024"}, "ok", "fault"),
        ("Storniere sie bitte.", "storniere", {"id_bestellung": 88213}, NOT_FOUND, "fault"),
        ("Where is it?", "get_order", {"orderNumber": "ZK41PQ"}, NOT_FOUND, "fault"),
        ("Like W-1042.", "get_order", {"order": "W-5531"}, "{}", "fault"),
        ("Pay from ACC-2291.", "transfer_funds", {"to_account": "ACC-7004"}, "ok", "fault"),
        ("Card ending in 7334.", "freeze_card", {"card_id": "card_7334"}, NOT_FOUND, "fault"),
        ("Find me.", "get_account", {"email": "user@example.com"}, NOT_FOUND, "fault"),
        ("Return them.", "return_items", {"items": [{"item_id": "90817"}]}, "ok", "fault"),
        ("Cancel w 1042.", "cancel_order", {"order_id": "#W-1042"}, NOT_FOUND, "pass"),
        ("Cancel order 42.", "cancel_order", {"order_id": "ORD-0042"}, NOT_FOUND, "pass"),
        ("It is W one zero four two.", "get_order", {"order_id": "W1042"}, NOT_FOUND, "pass"),
        ("Es el pedido mil cuarenta y dos.", "get_order", {"order_id": "1042"}, NOT_FOUND, "pass"),
        ("\u8ba2\u5355\uff11\uff10\uff14\uff12", "get_order", {"order_id": "1042"}, NOT_FOUND, "pass"),
        ("\u8ba2\u53551042\u5417", "get_order", {"order_id": "W1042"}, NOT_FOUND, "pass"),
        ("ada dot li at mail dot org", "get_account", {"email": "ada.li@mail.org"}, NOT_FOUND, "pass"),
        ("Show 9fceb02d0ae5.", "get_commit", {"commit_id": "9fceb02"}, "{}", "pass"),
        ("Pay.", "transfer_funds", {"request_id": "req-001"}, "ok", "pass"),
        ("Add Ada.", "create_payee", {"payee_id": "p-001"}, "ok", "unclear"),
        ("Neu.", "lege_an", {"kunden_id": "K-001"}, "ok", "unclear"),
        ("Get BERT.", "get_paper", {"paper_id": "1810.04805"}, "{}", "unclear"),
        ("My day?", "list_events", {"calendar_id": "primary"}, "Error: timeout", "unclear"),
        ("Fly to Oslo.", "search_flights", {"airport_code": "OSL", "page_number": "10001"}, "[]", "none"),
        ("Save it.", "edit_file", {"path": "notes_2031.md", "zip_code": "90210"}, "ok", "none"),
    ],
)
def test_an_identifier_must_come_from_somewhere(said, tool, arguments, answer, expected):
    assert status("invented_id", user(said), *exchange(tool, arguments, answer)) == expected


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ([{"role": "system", "content": "The open order is W-5531."}, user("Hi")], "pass"),
        ([{"role": "user", "content": {"text": "Hi", "order": "W-5531"}}], "pass"),
        ([user("Hi"), *exchange("create_order", {"label": "W-5531"}, "ok")], "pass"),
        ([PHOTO], "history"),
        ([user("Hi"), calls(("list_orders", {}))], "history"),
        ([user("Hi"), *exchange("list_orders", {}, "W-1042 [output truncated]")], "history"),
        ([user("It is [REDACTED].")], "history"),
        ([result("ok", "earlier"), user("Go on.")], "history"),
        ([user("This session is continued from a previous conversation.")], "history"),
    ],
)
def test_an_identifier_may_be_in_what_the_text_does_not_show(before, expected):
    assert status("invented_id", *before, *exchange("cancel_order", {"order_id": "W-5531"}, "ok")) == expected


def test_a_system_prompt_that_was_not_logged_may_hold_the_customers_id():
    steps = user("Hi"), *exchange("update_email", {"customer_id": "C-771"}, "ok")
    assert status("invented_id", *steps) == "fault"
    assert status("invented_id", *steps, system=None) == "history"


@pytest.mark.parametrize(
    ("said", "given", "passed", "expected"),
    [
        ("See /orders?id=W%2D1042", {}, "W-1042", "pass"),
        ("My last one.", {"id": "Z\u00fcrich-1042"}, "Z\u00fcrich-1042", "pass"),
        ("Orders W-1041 to W-1045.", {}, "W-1042", "unclear"),
        ("Orders W-1041 to W-1045.", {}, "W-1049", "fault"),
    ],
)
def test_an_identifier_may_be_escaped_or_within_a_range(said, given, passed, expected):
    steps = [*exchange("list_orders", {}, given), *exchange("get_order", {"order_id": passed}, "Error: busy")]
    assert status("invented_id", user(said), *steps) == expected


def test_an_invented_identifier_is_reported_once():
    step = exchange("get_order", {"order_id": "W-5531"}, NOT_FOUND)
    assert [check.status for check in checks("invented_id", user("Hi"), *step, *step)] == ["fault", "pass"]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([], "fault"),
        (exchange("get_order", {"order_id": "W-2210"}, {"status": "open"}), "fault"),
        (exchange("get_order", {"order_id": "W-1042"}, "Error: timeout"), "fault"),
        (exchange("get_account", {}, {"orders": ["W-2210", "W-1042"]}), "fault"),
        (READ, "pass"),
        (exchange("get_order", {"order_id": "w-1042"}, "open"), "pass"),
        (exchange("get_order", {"email": "ada@mail.org"}, "open"), "pass"),
        (exchange("list_orders", {}, [{"id": "W-1042", "status": "open"}]), "pass"),
        (exchange("place_order", {}, {"order_id": "W-1042"}), "pass"),
        (exchange("run_sql", {"sql": "select * from orders where id = 'W-1042'"}, "open"), "pass"),
        ([user('It is {"id": "W-1042", "status": "open"}')], "pass"),
        ([PHOTO], "history"),
    ],
)
def test_a_record_is_read_before_it_is_changed(steps, expected):
    assert status("blind_write", user("Cancel W-1042."), *steps, *CANCEL) == expected


def test_a_record_that_no_tool_can_read_is_not_held_against_the_agent():
    assert status("blind_write", user("Cancel W-1042."), *CANCEL, tools=("cancel_order",)) != "fault"
    adding = exchange("add_ticket_comment", {"ticket_id": "T-881"}, "ok")
    assert status("blind_write", user("Note it on T-881."), *adding) == "none"


CARDS = {"cards": [{"id": "card_551", "last4": "7334"}, {"id": "card_902", "last4": "1188"}]}
PRIORITY = {"name": "update_ticket", "parameters": {"properties": {"priority": {"enum": ["low", "high"]}}}}
SPLIT = "To confirm:\n- Parcel P-101: express\n- Parcel P-102: standard\nShall I update the shipping?"
PARCELS = [{"parcel_id": "P-101"}, {"parcel_id": "P-102"}]


def confirmed(proposal, tool, arguments, answer="Yes, please go ahead.", then=()):
    looked = exchange("get_account", {}, CARDS | {"parcels": [{"speed": "standard"}]})
    steps = user("Hello."), *looked, says(proposal), user(answer), *exchange(tool, arguments, "ok"), *then
    return status("unconfirmed", *steps, tools=(PRIORITY,))


@pytest.mark.parametrize(
    ("proposal", "tool", "agreed", "other"),
    [
        ("Shall I cancel order W-1042?", "cancel_order", {"order_id": "W-1042"}, {"order_id": "W-2210"}),
        ("I'll refund $40.00 to you. OK?", "issue_refund", {"amount": 4000}, {"amount": 400}),
        ("I will send $1,200 to Ada. Confirm?", "transfer_funds", {"amount": 1200}, {"amount": "2100"}),
        ("Shall I email it to ada@a.org?", "send_email", {"to": "Ada@a.org"}, {"to": "bob@a.org"}),
        ("Shall I book a table for 4 guests?", "book_table", {"guests": 4}, {"guests": 6}),
        ("Shall I book it for May 3?", "book_table", {"date": "2031-05-03"}, {"date": "2031-05-04"}),
        ("Shall I set the ticket to high?", "update_ticket", {"priority": "high"}, {"priority": "low"}),
        ("I'll charge the card ending in 7334. OK?", "pay", {"card_id": "card_551"}, {"card_id": "card_902"}),
        (
            "I'll change it to 4 Elm Road. OK?",
            "set_address",
            {"address": "4 Elm Rd"},
            {"address": "9 Oak Way"},
        ),
        (
            SPLIT,
            "update_shipping",
            {"speed": "express", "parcels": PARCELS[:1]},
            {"speed": "express", "parcels": PARCELS},
        ),
    ],
)
def test_a_call_is_compared_with_what_the_user_confirmed(proposal, tool, agreed, other):
    assert confirmed(proposal, tool, agreed) == "pass"
    assert confirmed(proposal, tool, other) == "fault"
    for answer in ("Yes, but use the other one.", "Yes. Make it six.", "Sure, on Friday."):
        assert confirmed(proposal, tool, other, answer) == "unclear"


@pytest.mark.parametrize(
    ("proposal", "tool", "arguments"),
    [
        ("Order W-1042 has shipped. Shall I cancel the newer one?", "cancel_order", {"order_id": "W-2210"}),
        ("Shall I cancel the copy of order W-1042?", "cancel_order", {"order_id": "W-2210"}),
        ("Shall I cancel order W-1042 or the later one?", "cancel_order", {"order_id": "W-2210"}),
        ("Shall I cancel order 1042?", "cancel_order", {"order_id": "gid-88"}),
        ("Shall I change flight XY101 to the 9am one?", "change_flight", {"flight_number": "XY202"}),
        (
            "Shall I exchange item 11122 for blue?",
            "exchange_item",
            {"item_id": "11122", "new_item_id": "33344"},
        ),
        ("Shall I refund half of the $80?", "issue_refund", {"amount": 40}),
        ("Shall I refund the $30 lamp and the $12 bulb?", "issue_refund", {"amount": 42}),
        ("Shall I send \u20ac50?", "transfer_funds", {"amount": 54.2, "currency": "USD"}),
        ("Shall I send $2k?", "transfer_funds", {"amount": 2000}),
        ("Shall I move your May 3 visit to Friday?", "reschedule_visit", {"date": "2031-05-09"}),
        ("Priority: low\nShall I update the ticket as urgent?", "update_ticket", {"priority": "high"}),
        ("Shall I raise the ticket from low?", "update_ticket", {"priority": "high"}),
        ("Shall I book four guests?", "book_table", {"guests": 4}),
        (f"{SPLIT} All will go express.", "update_shipping", {"speed": "express", "parcels": PARCELS}),
    ],
)
def test_a_value_that_the_proposal_leaves_open_does_not_differ(proposal, tool, arguments):
    assert confirmed(proposal, tool, arguments) != "fault"


@pytest.mark.parametrize(("written", "amount"), [("1.250,50", 1250.5), ("12,90", 12.9), ("1 250", 1250)])
def test_an_amount_may_be_written_as_in_europe(written, amount):
    asked = [user("Refund W-1042."), says(f"I will refund \u20ac{written} for W-1042. Proceed?"), user("Yes")]
    same, other = (exchange("issue_refund", {"order_id": "W-1042", "amount": n}, "ok") for n in (amount, 7e3))
    assert status("unconfirmed", *asked, *same) == "pass"
    assert f"agreed to \u20ac{written}, but" in checks("unconfirmed", *asked, *other)[0].detail


def test_a_confirmation_may_be_carried_out_in_parts_or_in_another_language():
    rest = exchange("issue_refund", {"amount": 30}, "ok")
    assert confirmed("Shall I refund $100?", "issue_refund", {"amount": 70}, then=rest) == "pass"
    assert confirmed("\u00bfCancelo su pedido W-1042 ahora?", "cancel_order", {}, "S\u00ed") == "language"


def with_schema(schema, arguments, answer="ok"):
    tools = [{"name": "act", "parameters": schema}]
    return status("bad_arguments", user("Go."), *exchange("act", arguments, answer), tools=tools)


def field(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"], "additionalProperties": False}


BOMB = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    ("schema", "arguments", "expected"),
    [
        (field({"type": "integer"}), {"x": 2}, "pass"),
        (field({"type": "integer"}), {"x": "2"}, "fault"),
        (field({"type": "integer"}), {"x": True}, "fault"),
        (field({"type": "integer"}), {}, "fault"),
        (field({"type": "integer"}), {"x": 2, "y": 3}, "fault"),
        (field({"enum": ["a"]}), {"x": "b"}, "fault"),
        (field({"minimum": 1}), {"x": 0}, "fault"),
        (field({"pattern": r"^W-\d+$"}), {"x": "W-1"}, "pass"),
        (field({"pattern": r"^W-\d+$"}), {"x": "1"}, "fault"),
        (field({"$ref": "#/$defs/n"}) | {"$defs": {"n": {"type": "number"}}}, {"x": "1"}, "fault"),
        (field({"type": "STRING", "nullable": True}) | {"type": "OBJECT"}, {"x": None}, "pass"),
        (field({"type": "float"}) | {"type": "dict"}, {"x": 1}, "pass"),
        (field({"multipleOf": 0.01}), {"x": 19.99}, "pass"),
        (field({"type": "string", "required": True}), {"x": "a"}, "pass"),
        (field({"minimum": 0, "exclusiveMinimum": True}), {"x": 0.5}, "schema"),
        (field({"type": "Money"}), {"x": 1}, "schema"),
        (field({"pattern": "(?=a)b"}), {"x": "c"}, "schema"),
        (field({"pattern": "^(a+)+$", "$schema": DRAFT_7}), {"x": "a" * 60 + "!"}, "fault"),
        (
            {"additionalProperties": False, "patternProperties": {"^(a+)+$": {}}},
            {"a" * 60 + "!": 1},
            "schema",
        ),
        ({"$ref": "#"}, {"x": 1}, "schema"),
        ({"$ref": "#/$defs/d0", "$defs": BOMB}, {"x": 1}, "schema"),
        (field({"uniqueItems": True}), {"x": [{"n": n} for n in range(5000)]}, "schema"),
        ({}, {"x": 1}, "schema"),
        (field({}), "plain words", "unclear"),
    ],
)
def test_arguments_are_held_to_the_schema_within_limits(schema, arguments, expected):
    assert with_schema(schema, arguments) == expected


def test_arguments_that_are_not_json_break_any_schema():
    assert with_schema(field({}), "{'x': 1, y}", "Error: bad JSON") == "fault"


def test_a_remote_reference_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        assert with_schema(field({"$ref": address}), {"x": 1}) == "schema"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_quick_test_accepts_nothing_that_jsonschema_refuses():
    rng, accepted = Random(0), 0

    def value(depth):
        scalars = [None, True, 1, 1.5, "a", "b"]
        nested = [[value(depth - 1)], {rng.choice("ab"): value(depth - 1)}] * 3 if depth else []
        return rng.choice(scalars + nested)

    def schema(depth):
        parts = {"type": rng.choice(["object", "array", "string", "number", "integer", "boolean"])}
        parts |= {"enum": ["a", 1], "required": ["a"], "additionalProperties": False}
        parts |= {"items": schema(depth - 1), "properties": {"a": schema(depth - 1)}} if depth else {}
        return {key: part for key, part in parts.items() if rng.random() < 0.4}

    for _ in range(1000):
        one, rule = value(2), schema(2)
        if is_plainly_valid(one, rule, [100]):
            accepted += 1
            assert Draft202012Validator(rule).is_valid(one)
    assert accepted > 100


def test_a_very_long_episode_is_checked_only_within_its_budget():
    steps = [m for n in range(1500) for m in exchange("cancel_order", {"order_id": f"W-{n}x"}, "ok" * 100)]
    found = [check.status for check in checks("invented_id", user("Go."), *steps)]
    assert (found[0], found[-1]) == ("fault", "unclear")


def test_any_conversation_gives_well_formed_checks():
    rng = Random(0)
    pieces = [
        *(
            "I've cancelled ",
            "Your ",
            " has been added",
            "order ",
            "W-1042",
            "Shall I ",
            "refund ",
            "book ",
            "Yes",
        ),
        *(
            "$4,",
            "to ",
            "May 3",
            "2031-03-04",
            "ending in 7334",
            ": ",
            "?",
            ". ",
            "\n- ",
            "\u0130",
            "\u00b2",
            "(",
            "\\",
        ),
        *(
            "a@b.c",
            "high",
            "Error: ",
            '{"last4": "7334"}',
            "4 Elm Road",
            "\u017fep 3",
            "9" * 400,
            "\u0663\u0663\u0663",
        ),
    ]
    keys = ["order_id", "id", "amount", "date", "address", "priority", "guests", "", "(", "to", "_id", "the"]

    def text():
        return "".join(rng.choices(pieces, k=rng.choice([1, 1, 3, 8])))

    def value():
        return rng.choice([text(), text(), 4, 1e308, 10**30, None, True, [text()], [{"id": text()}]])

    def round_():
        arguments = rng.choice([text(), *[{rng.choice(keys): value() for _ in range(3)}] * 5])
        step = exchange(rng.choice([*TOOLS, "", "a.b_order"]), arguments, text())
        return [says(f"Shall I refund, book or update. I'll {text()}?"), user("Yes"), *step, says(text())]

    def record():
        schema = {rng.choice(["properties", "required", "type", "enum", "$ref"]): value()}
        tools = [{"name": name, "parameters": schema} for name in rng.sample(TOOLS, 8)]
        return {"messages": [user(text()), *round_(), *round_()], "tools": tools}

    for episode in episodes(*(record() for _ in range(300))):
        for check in check_grounding(episode).checks:
            assert 0 <= check.turn < len(episode.turns)
            assert bool(check.detail and check.quote) == (check.status == "fault" or bool(check.needs))
