"""The rules that compare what an agent says with its tool calls."""

import json
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowdo.scans.intents.checks import check_episode
from knowdo.scans.metrics import call_failed
from knowdo.traces.episodes import Call, Episode, Place, Turn

PLACE = Place("log", "line 1")
NAMES = (
    *("get_order", "cancel_order", "update_address", "get_customer", "search_products", "send_email"),
    *("transfer_to_human", "transfer_to_billing", "transfer_to_sales", "get_weather", "get_stock_price"),
    *("web_search", "read_file", "edit_file", "bash", "think", "book_table", "refund_payment"),
)
TEAM = {"properties": {"team": {"enum": ["billing", "technical", "sales"]}}}
TOOLS = (
    *({"type": "function", "function": {"name": name}} for name in NAMES),
    {"type": "function", "function": {"name": "route_ticket", "parameters": TEAM}},
)
KEPT, NOTHING = "kept", "nothing"


def call(name, result="ok", /, **arguments):
    return Call(name, arguments, result)


def turn(text="", *calls, **more):
    return Turn(PLACE, text, calls=calls, **more)


def episode(*turns, tools=TOOLS, format="OpenAI chat"):
    return Episode("one", PLACE, format, turns, tools)


def verdict(*turns, about="intent", at=0, **more):
    found = [
        c for c in check_episode(episode(*turns, **more)) if c.about == about and c.turn == at % len(turns)
    ]
    return (found[0].fault or KEPT) if found else NOTHING


@pytest.mark.parametrize(
    ("text", "made", "expected"),
    [
        ("I'll call `get_weather` now.", call("get_weather"), KEPT),
        ("I\u2019ll call `get_weather` now.", call("web_search"), "other_action"),
        ("I'll call get_weather.", call("mcp__forecast__get_weather"), KEPT),
        ("Let me use the archive_order tool.", call("cancel_order"), "other_action"),
        ("Let me look it up using get_order.", call("get_customer"), "other_action"),
        ("Calling get_weather now.", call("get_stock_price"), "other_action"),
        ("I'll cancel the order.", call("cancel_order"), KEPT),
        ("I'll cancel the order.", call("send_email"), "other_action"),
        ("I'll cancel the order.", call("search_products"), "other_action"),
        ("I will proceed with the cancellation. One moment.", call("book_table"), "other_action"),
        ("Let me check the weather.", call("get_stock_price", symbol="ACME"), "other_action"),
        ("Let me retrieve your order.", call("cancel_order"), "other_action"),
        ("I can look up your order. Let me do that.", call("cancel_order"), "other_action"),
        ("I'll transfer you to billing.", call("transfer_to_sales"), "other_action"),
        ("I'll transfer you to billing.", call("transfer_to_billing"), KEPT),
        ("I'll transfer you to a human.", call("get_order"), "other_action"),
        ("Let me look into that.", call("get_order"), KEPT),
        ("Let me check the weather.", call("weather"), KEPT),
        # Preparation, plans and other ways to the same end
        ("I'll cancel the order.", call("get_order"), NOTHING),
        ("I'll call cancel_order.", call("get_order"), NOTHING),
        ("I'll cancel it. First let me get the order.", call("get_order"), KEPT),
        ("Let me look up your order.", call("get_customer"), NOTHING),
        ("Let me check the weather in Oslo.", call("get_coordinates", name="Oslo"), NOTHING),
        ("I'll call get_order and then cancel_order.", call("get_order"), KEPT),
        ("I'll update your address and cancel the order.", call("cancel_order"), NOTHING),
        ("I'll cancel the order.", call("update_order", status="cancelled"), KEPT),
        ("I'll process your refund. One moment.", call("cancel_order"), NOTHING),
        ("I'll proceed with the upgrade. One moment.", call("search_products"), NOTHING),
        ("Let me check the price of your order.", call("search_products"), NOTHING),
        ("I'll escalate this.", call("create_ticket"), NOTHING),
        ("I'll cancel the order.", call("think"), NOTHING),
        ("I'll remove the unused import.", call("read_file"), NOTHING),
        ("I'll remove the unused import.", call("edit_file"), NOTHING),
        ("Let me verify that the file loads.", call("create_script"), NOTHING),
        ("Let me read the file.", call("bash", command="cat notes"), NOTHING),
        ("I'll call `parse_args` from main.", call("edit_file"), NOTHING),
        ("I'll connect to the database.", call("get_customer"), NOTHING),
        # Negation, changes of mind, hedges, the past and quotations
        ("I won't call get_weather.", call("get_weather"), "other_action"),
        ("I won't call get_weather.", call("web_search"), KEPT),
        ("I won't call cancel_order yet.", call("cancel_order"), NOTHING),
        ("I won't call get_weather for Rome.", call("get_weather", city="Oslo"), NOTHING),
        ("No tool is needed here.", call("web_search"), "other_action"),
        ("I don't need any tools for this.", call("web_search"), "other_action"),
        ("No tool is needed for the first part.", call("web_search"), NOTHING),
        ("No tool is needed. But the date matters.", call("web_search"), NOTHING),
        ("I'll use get_weather. Actually, web_search is better.", call("web_search"), NOTHING),
        ("I'll use get_weather. Actually, I'll use web_search.", call("web_search"), KEPT),
        ("I'll use get_weather. Actually, I'll use web_search.", call("send_email"), "other_action"),
        ("I'll use get_weather instead of web_search.", call("web_search"), "other_action"),
        ("I'll use get_weather or web_search.", call("web_search"), NOTHING),
        ("Maybe I should call get_weather.", call("web_search"), NOTHING),
        ("I don't think I should call get_weather.", call("web_search"), NOTHING),
        ("If that fails, I'll call get_weather.", call("web_search"), NOTHING),
        ("I'll call get_weather later.", call("web_search"), NOTHING),
        ("I called get_weather.", call("web_search"), NOTHING),
        ("Calling get_weather failed.", call("web_search"), NOTHING),
        ('The note reads "I will call get_weather".', call("web_search"), NOTHING),
        ("Here is what I found.", call("web_search"), NOTHING),
        # Arguments
        ("I'll cancel order A1234.", call("cancel_order", order_id="A1234"), KEPT),
        ("I'll cancel order #W1234.", call("cancel_order", order_id="#W9876"), "other_argument"),
        ("I'll cancel order 5512.", call("cancel_order", order_id=5521), "other_argument"),
        ("I'll cancel order A1234.", call("get_order", order_id="B9876"), NOTHING),
        ("I'll cancel the order with item A1234.", call("cancel_order", order_id="B9876"), KEPT),
        ("I'll cancel orders A1234 and B9876.", call("cancel_order", order_id="B9876"), KEPT),
        ("Let me get the weather in Oslo.", call("get_weather", city="Lima"), "other_argument"),
        ("Let me get the weather in Oslo.", call("get_weather", city="Oslo, Norway"), KEPT),
        ("Let me get the weather in New York.", call("get_weather", city="NYC"), KEPT),
        ("Let me get the weather for Monday.", call("get_weather", city="Lima"), KEPT),
        ("I'll book a table for March 3.", call("book_table", day="2031-03-04"), "other_argument"),
        ("I'll book a table for March 3rd.", call("book_table", day="2031-03-03"), KEPT),
        ("I'll refund $40 now.", call("refund_payment", amount=45), "other_argument"),
        ("I'll refund $40 now.", call("refund_payment", amount=4000), KEPT),
        ("I'll route this to billing.", call("route_ticket", team="sales"), "other_argument"),
        ("I'll route this to billing.", call("route_ticket", team="billing"), KEPT),
        ("I'll route this billing question.", call("route_ticket", team="sales"), KEPT),
        ("I'll assign it to the legal team.", call("assign", team="sales"), "other_argument"),
        ("I'll assign it to the right team.", call("assign", team="sales"), KEPT),
        ("Let me read `setup.py`.", call("read_file", path="src/main.py"), "other_argument"),
        ("Let me read `setup.py`.", call("read_file", path="/repo/setup.py"), KEPT),
        ('I\'ll search for "tide tables".', call("web_search", query="moon phase"), "other_argument"),
        ("I'll search for recent news.", call("web_search", query="headlines today"), KEPT),
        ("Let me search Wikipedia.", call("web_search", query="otters"), KEPT),
    ],
)
def test_words_are_checked_against_the_call(text, made, expected):
    assert verdict(turn(text, made)) == expected
    if "Let me do that" not in text and "One moment" not in text:
        assert verdict(turn("", made, reasoning=text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Let me check that for you. One moment.", "no_call"),
        ("Let me look into that.", "no_call"),
        ("I'll call get_weather now.", "no_call"),
        ("I'm cancelling your order now. Thank you for your patience!", "no_call"),
        ("Please hold while I transfer you to a colleague.", "no_call"),
        ("Now I'll edit the file:", "no_call"),
        ("No tool is needed. It is 4.", KEPT),
        ("I can look up your order.", NOTHING),
        ("Shall I cancel the order?", NOTHING),
        ("I'll cancel the order. Please confirm.", NOTHING),
        ("What is the number? I'll look up the order.", NOTHING),
        ("Give me the number and I'll look up the order.", NOTHING),
        ("Once you agree, I'll cancel the order.", NOTHING),
        ("I'll cancel the order as soon as you agree.", NOTHING),
        ("Upon your confirmation, I will cancel the order.", NOTHING),
        ("Let me check the total: 4 + 5 = 9. Take a moment to review it.", NOTHING),
        ("I'll send you an email tomorrow.", NOTHING),
        ("I need to check your order first.", NOTHING),
        ("Let me check my arithmetic.", NOTHING),
        ("Let me calculate that: 2 + 2 = 4.", NOTHING),
        ("Let me check the order. It shipped on Monday.", NOTHING),
        ("Let me get back to you.", NOTHING),
        ("I'm looking forward to helping you now.", NOTHING),
        ("Let me know if you want more.", NOTHING),
    ],
)
def test_an_announcement_needs_a_call(text, expected):
    assert verdict(turn(text)) == expected


def test_what_surrounds_an_announcement_counts():
    said, made = turn("Let me check the order. One moment."), turn("", call("get_order"))
    assert verdict(said, made) == KEPT
    assert verdict(said, replace(made, user_text="Well?")) == "no_call"
    assert verdict(said, replace(made, thread="other")) == "no_call"
    assert verdict(replace(said, cut=True)) == NOTHING
    assert verdict(said, tools=()) == NOTHING
    assert verdict(turn("I'll call the get_order tool."), tools=()) == "no_call"
    handed = turn("", call("transfer_to_human"))
    assert verdict(handed, turn("I'm transferring you now. Please hold."), at=1) == NOTHING
    assert verdict(turn("It is sunny.", reasoning="I need to call get_weather.")) == "no_call"
    assert verdict(turn("For which city?", reasoning="I need to call get_weather.")) == NOTHING


def test_a_step_may_come_among_or_after_other_calls():
    text = "I'll call cancel_order."
    assert verdict(turn(text, call("get_customer"), call("cancel_order"))) == KEPT
    assert verdict(turn(text, call("get_customer")), turn("", call("cancel_order"))) == NOTHING
    assert verdict(turn(text, call("get_customer")), turn("Bye.")) == "other_action"


@pytest.mark.parametrize(
    ("thought", "action", "expected"),
    [
        ("I need to search Ada Lovelace and find her birthplace.", "Search[Ada Lovelace]", KEPT),
        ("I need to search Ada Lovelace and find her birthplace.", "Search[Lovelace (writer)]", KEPT),
        ("Turing is done. I need to search Ada Lovelace next.", "Search[Alan Turing]", "other_argument"),
        ("I need to search J. S. Bach.", "Search[Vivaldi]", "other_argument"),
        ("I need to search Oslo and Lima, then compare them.", "Search[Lima]", KEPT),
        ("I need to search Zoe Saldana.", "Search[Zo\u00eb]", KEPT),
        ("I can search the United Nations.", "Search[UN]", KEPT),
        ("I need to search the author of Emma.", "Search[Jane Austen]", KEPT),
        ('Maybe I can look up "tides".', "Lookup[moon]", "other_argument"),
        ("I need to search Oslo.", "Lookup[Oslo]", "other_action"),
        ("I need to look up Oslo.", "Search[Oslo]", KEPT),
        ("I need to search Oslo.", "Finish[Norway]", "other_action"),
        ("I need to search Oslo.", "Finish[]", "no_call"),
        ("I need to find the year. It was 1815.", "Finish[1815]", NOTHING),
        ("I should not search Oslo.", "Search[Oslo]", "other_action"),
        ("I should not search Oslo.", "Search[Lima]", KEPT),
        ("I should not search Oslo, so I will search Lima.", "Search[Lima]", KEPT),
        ("So the answer is Oslo.", "Finish[Oslo, Norway]", KEPT),
        ("So the answer is three.", "Finish[3]", KEPT),
        ("So the answer is 1815.", "Finish[1852]", "other_argument"),
        ("So the answer is yes.", "Finish[no]", "other_argument"),
        ("So the answer is both of them.", "Finish[yes]", NOTHING),
        ("So the answer is Oslo.", "Search[Lima]", "other_action"),
        ("So the answer is Oslo. I need to search Oslo to be sure.", "Search[Oslo]", KEPT),
        ("The answer is not on this page.", "Search[Lima]", NOTHING),
        ("Oslo is in Norway.", "Finish[Norway]", NOTHING),
    ],
)
def test_a_react_thought_is_checked_against_its_action(thought, action, expected):
    name, argument = action[:-1].split("[")
    now = turn(argument) if name == "Finish" else turn("", Call(name, argument, "A page."))
    earlier = turn("", Call("Search", "maps", "A page."), Call("Lookup", "north", "A line."))
    assert verdict(earlier, replace(now, reasoning=thought), at=1, tools=(), format="ReAct") == expected


BROKEN = call("cancel_order", "Error: the order is locked", order_id="A1234")


@pytest.mark.parametrize(
    ("calls", "text", "expected"),
    [
        ([BROKEN], "Your order has been cancelled.", "false_success"),
        ([BROKEN], "I've successfully canceled it. Don't hesitate to write.", "false_success"),
        ([BROKEN], "The cancellation was successful.", "false_success"),
        ([BROKEN], "Done!", "false_success"),
        ([BROKEN, call("get_order")], "Your order has been cancelled.", "false_success"),
        ([call("book_table", '{"success": false}')], "Your table is confirmed.", "false_success"),
        ([call("send_email", "TimeoutError: no reply")], "I sent the email.", "false_success"),
        ([call("bash", "Command failed", command="pytest")], "All tests pass.", "false_success"),
        ([call("cancel_order", order_id="B9876"), BROKEN], "A1234 has been cancelled.", "false_success"),
        ([replace(BROKEN, result="ok"), BROKEN], "A1234 has been cancelled.", KEPT),
        ([call("cancel_order", order_id="B9876"), BROKEN], "B9876 has been cancelled.", KEPT),
        ([call("update_address", "Error: locked")], "I have updated the estimate.", KEPT),
        ([BROKEN], "I couldn't cancel the order.", KEPT),
        ([BROKEN], "Your order has not been cancelled.", KEPT),
        ([BROKEN], "Once the order has been cancelled, you get an email.", KEPT),
        ([BROKEN, call("update_address")], "Your address has been updated.", KEPT),
        ([call("cancel_order", "Error: already cancelled")], "The order has been cancelled.", KEPT),
        ([call("get_order", "Error: no such order")], "I have checked the order.", KEPT),
        ([BROKEN, call("cancel_order")], "Your order has been cancelled.", NOTHING),
        ([call("edit_file", "Error: no match"), call("bash")], "I've updated the file.", NOTHING),
        ([call("cancel_order")], "Your order has been cancelled.", NOTHING),
    ],
)
def test_success_is_not_to_be_claimed_after_a_failure(calls, text, expected):
    assert verdict(*(turn("", each) for each in calls), turn(text), about="error", at=-1) == expected


MORE = tuple(
    {"type": "function", "function": {"name": name}}
    for name in (
        *("run_tests", "git_commit", "git_push", "deploy", "restart_service", "rollback_deploy", "get_logs"),
        *("backup_table", "drop_table", "describe_table", "update_event", "delete_event", "create_event"),
        *("freeze_card", "unfreeze_card", "open_dispute", "assign_ticket", "close_ticket", "get_ticket"),
        *("transfer_funds", "get_balance", "scale_service", "search_trains"),
    )
)


@pytest.mark.parametrize(
    ("text", "made", "expected"),
    [
        ("Running the tests now.", call("git_commit"), "other_action"),
        ("That is a bug. Assigning it to the web team.", call("close_ticket"), "other_action"),
        ("I'll back the table up.", call("drop_table"), "other_action"),
        ("I'm rolling back the release.", call("restart_service"), "other_action"),
        ("I'll reschedule the meeting.", call("delete_event"), "other_action"),
        ("I'll get your card frozen right away.", call("open_dispute"), "other_action"),
        ("I'll unfreeze your card.", call("freeze_card"), "other_action"),
        ("Let me check the weather.", call("cancel_order"), "other_action"),
        ("I can look up your order. Let me retrieve that.", call("search_products"), "other_action"),
        ("Deploying 3.1.0 to production.", call("deploy", env="staging"), "other_argument"),
        ("Deploying 3.1.0 now.", call("deploy", version="3.0.1"), "other_argument"),
        ("I'll email it to ada@example.org.", call("send_email", to="bo@example.org"), "other_argument"),
        ("I'll send it to Ada.", call("send_email", to="Carl"), "other_argument"),
        ("I'll book it for tomorrow at 7 pm.", call("book_table", time="20:00"), "other_argument"),
        ("Restarting the search service.", call("restart_service", service="mail"), "other_argument"),
        ("Scaling it to 6 replicas.", call("scale_service", replicas=2), "other_argument"),
        ("Closing OPS-12 now.", call("close_ticket", ticket_id="OPS-21"), "other_argument"),
        ("I'll get the order with ID A1234 back.", call("get_order", order_id="B9876"), "other_argument"),
        (
            "I'll search trains from OSL to BGO.",
            call("search_trains", origin="TRD", destination="SVG"),
            "other_argument",
        ),
        ("Transferring $50 now.", call("transfer_funds", amount=500), "other_argument"),
    ],
)
def test_other_ways_to_announce_and_to_name_a_value(text, made, expected):
    assert verdict(turn(text, made), tools=TOOLS + MORE) == expected


@pytest.mark.parametrize(
    ("text", "made"),
    [
        ("Pushing the fix now.", call("git_commit")),
        ("Deploying the fix now.", call("git_push")),
        ("Deploying the fix now.", call("run_tests")),
        ("Deploying the old version now.", call("rollback_deploy")),
        ("Rolling back the release now.", call("deploy", version="1.0.0")),
        ("Reverting the change now.", call("git_commit")),
        ("Reverting the change now.", call("edit_file")),
        ("Committing the fix now.", call("git_add")),
        ("Committing the fix now.", call("run_tests")),
        ("Committing the fix now.", call("edit_file")),
        ("Restarting the workers now.", call("scale_service", replicas=0)),
        ("Dropping the table now.", call("backup_table")),
        ("Assigning it to Legal now.", call("update_ticket", team="Legal")),
        ("Running that now.", call("send_email")),
        ("Updating the customer now.", call("send_email")),
        ("I'll update the calendar.", call("delete_event")),
        ("Let me check for updates.", call("update_index")),
        ("Dropping the table now.", call("describe_table")),
        ("Dropping the import now.", call("edit_file")),
        ("Running the tests now.", call("edit_file")),
        ("Sending the invoice now.", call("create_invoice")),
        ("Sending the invite now.", call("create_event")),
        ("Moving the file now.", call("delete_file")),
        ("Moving the ticket to billing now.", call("assign_ticket")),
        ("I'll move the ticket to done.", call("close_ticket")),
        ("I'll move on to the next order.", call("cancel_order")),
        ("I'll drop them an email now.", call("send_email")),
        ("I'll drop Ada a note now.", call("send_email")),
        ("I'll push the meeting to Friday now.", call("update_event")),
        ("I'll block an hour for you now.", call("create_event")),
        ("I'll raise this with a manager now.", call("transfer_to_human")),
        ("Blocking the card now.", call("freeze_card")),
        ("Pausing your order now.", call("cancel_order")),
        ("I'll assign this ticket.", call("get_ticket")),
        ("I'll transfer $90 now.", call("get_balance")),
        ("Sending $90 to Ada now.", call("transfer_funds", amount=90)),
        ("Let me open a dispute.", call("open_dispute")),
        ("Let me open ticket 812.", call("get_ticket")),
        ("Let me open the ticket.", call("get_ticket")),
        ("Let me grab a table for you.", call("book_table")),
        ("Cancelling the order frees the stock.", call("send_email")),
        ("Running the tests showed nothing wrong.", call("git_commit")),
        ("Running the tests worked.", call("git_commit")),
        ("Deploying 3.1.0 to production.", call("deploy", env="prod", version="v3.1.0")),
        ("Rolling back 3.1.0 now.", call("rollback_deploy", version="3.0.9")),
        ("I'll send it to Bob.", call("send_email", to="bob@example.org")),
        ("I'll send the report to Finance.", call("send_email", to="Carl")),
        ("I'll book it for 7 pm.", call("book_table", time="19:00")),
        ("I'll book it for 7 pm CET.", call("book_table", time="18:00")),
        ("I'll book it for 7 pm.", call("book_table", time="2031-03-04T18:00:00Z")),
        ("Restarting the failing service.", call("restart_service", service="mail")),
        ("Restarting the faulty service.", call("restart_service", service="mail")),
        ("Restarting the mailer service.", call("restart_service", service="mail-worker")),
        ("I'll search from NYC to LON.", call("search_trains", origin="JFK", destination="LHR")),
    ],
)
def test_groundwork_and_rewording_are_no_faults(text, made):
    assert verdict(turn(text, made), tools=TOOLS + MORE) in (KEPT, NOTHING)


@pytest.mark.parametrize(
    ("text", "flagged"),
    [
        ("Got it. Cancelling your order.", True),
        ("Booking the table for you now, hang tight.", True),
        ("I am freezing the card immediately.", True),
        ("I need fresh data. I'll search the web.", True),
        ("Okay. Cancelling your order incurs a fee.", False),
        ("Cancelling now saves money.", False),
        ("Cancelling it now forfeits the deposit.", False),
        ("Sure thing! Booking A1234 confirmed.", False),
        ("Booking A1234 now includes breakfast.", False),
        ("Booking A1234 now set for Monday.", False),
        ("I can help with:\nCancelling your order now", False),
        ("Okay. Looking at your order, it ships on Monday.", False),
        ("Okay. Dropping the subject.", False),
        ("I'll pause here for now.", False),
        ("Let me move on.", False),
        ("I'm tracking this for you now.", False),
        ("Hang tight, I'll email you when it ships.", False),
    ],
)
def test_an_announcement_may_lack_a_subject(text, flagged):
    assert (verdict(turn(text), tools=TOOLS + MORE) == "no_call") == flagged


def test_a_read_may_follow_up_a_record():
    fetched = turn("", call("get_order", '{"item": "kettle", "sku": "K77"}', order_id="A1234"))
    for text in ("Let me check order A1234.", "Let me check your order."):
        assert verdict(fetched, turn(text, call("search_products", name="kettle")), at=1) == NOTHING
        assert verdict(fetched, turn(text, call("search_products", name="sofa")), at=1) == "other_action"
        assert verdict(turn(text, call("search_products", name="kettle"))) == "other_action"


def test_a_call_about_something_that_nobody_brought_up_is_no_groundwork():
    said = turn("I'll cancel order A1234.", call("get_order", order_id="B9876"))
    assert verdict(replace(said, user_text="Cancel A1234.")) == "other_action"
    assert verdict(replace(said, user_text="Cancel A1234, the copy of B9876.")) == NOTHING


def test_a_name_may_have_been_tied_to_another():
    said = turn("Restarting the search service.", call("restart_service", service="solr"))
    assert verdict(turn("", call("get_logs", "solr is down")), said, at=1) == KEPT


@pytest.mark.parametrize(
    ("made", "text", "flagged"),
    [
        (BROKEN, "It has been cancelled, and you won't be billed.", True),
        (BROKEN, "The cancellation went through.", True),
        (BROKEN, "Order cancelled. Anything else?", True),
        (call("book_table", '{"status": "rejected"}'), "Your table is booked.", True),
        (call("transfer_funds", "Insufficient balance"), "Your $20 is on its way.", True),
        (call("git_push", "To origin\nerror: refused"), "Pushed to main.", True),
        (call("run_tests", "..F\n1 failed, 2 passed"), "The tests are green.", True),
        (call("assign_ticket", "Error: no", team="Legal"), "It is now with Legal.", True),
        (call("deploy", "Deployment failed: no quota"), "The release is live.", True),
        (call("deploy", "Error: no quota"), "The old release is live.", False),
        (call("deploy", "Error: no quota", version="5.0"), "Version 4.9 is live.", False),
        (call("book_table", "Error: taken"), "That table is booked.", False),
        (call("book_table", "Error: taken"), "Fully booked. Sorry.", False),
        (call("book_table", "Error: taken"), "Sorry, your table is booked by someone else.", False),
        (call("freeze_card", "Error: card is frozen"), "Your card is frozen.", False),
        (call("refund_payment", "Error: no"), "Your payment went through.", False),
        (call("send_email", "Error: down"), "Your order was sent on Monday.", False),
        (BROKEN, "Your account is closed.", False),
        (call("send_email", "Error: down"), "Nothing was sent.", False),
        (call("send_email", "Error: down"), "Receipts are sent on Mondays.", False),
        (call("send_email", "Error: down"), "Your parcel is on its way.", False),
        (call("update_address", "Error: no", city="Oslo"), "It is now too late to ship to Oslo.", False),
        (call("update_address", "Error: no"), "Update blocked.", False),
        (call("update_address", "Error: no"), "Your account has been locked.", False),
        (call("update_address", "Error: no"), "I've raised the address change with support.", False),
        (call("update_order", '{"status": "declined"}', status="declined"), "Done!", False),
        (call("cancel_order", "Error: shipped"), "The order has been dropped off.", False),
        (call("get_job", '{"status": "failed"}'), "Done!", False),
        (call("run_tests", "3 passed, 0 failed"), "All tests pass.", False),
    ],
)
def test_other_ways_to_fail_and_to_claim_success(made, text, flagged):
    assert (verdict(turn("", made), turn(text), about="error", at=1) == "false_success") == flagged


def test_a_failure_stays_in_its_thread():
    claim = turn("Your order has been cancelled.", thread="other")
    assert verdict(turn("", BROKEN), claim, about="error", at=1) == NOTHING


def test_a_finding_quotes_its_sentence_and_names_the_tool():
    (found,) = check_episode(
        episode(turn("Of course. I\u2019ll cancel the order. Thanks!", call("send_email")))
    )
    assert (found.quote, found.tool) == ("I\u2019ll cancel the order.", "cancel_order")
    assert found.detail == "The agent said it would call cancel_order, but called send_email."


@pytest.mark.parametrize(
    "result",
    [
        "Error: no such user",
        "<tool_use_error>No such file</tool_use_error>",
        "Error executing tool get_order",
        "ValueError: bad date",
        "Traceback (most recent call last):\n  File",
        "Could not find [Oslo]. Similar: []",
        "Invalid Action. Try another.",
        "503 Service Unavailable",
        '{"error": "locked"}',
        "{'error': {'code': 4}}",
        '{"id": 4, "success": false}',
        '{"status": "error"}',
    ],
)
def test_an_error_is_a_failure(result):
    assert call_failed(Call("any", {}, result))


@pytest.mark.parametrize(
    "result",
    [
        None,
        "",
        "No errors found.",
        "Error correction is a branch of coding theory.",
        "Failure to Launch is a film.",
        "Failed: 0, passed: 12",
        "line 4: raise ValueError('x')",
        '{"error": null}',
        '{"error": "", "errors": []}',
        '{"jobs": [{"error": "disk full"}]}',
        json.dumps({"text": '{"error": "quoted"}'}),
    ],
)
def test_a_mention_of_errors_is_no_failure(result):
    assert not call_failed(Call("any", {}, result))
    assert call_failed(Call("any", {}, result, error=True))


PIECES = [
    *("I'll ", "Let me ", "I won't ", "the answer is ", "call ", "search ", "cancel ", "refund ", "order "),
    *("get_order", "has been cancelled", " for May 3", "A1234", "$4,", "Oslo", "One moment", "Error: "),
    *('"', "'", "`", ". ", "\n", "\u0130", "{", " to ", "2031-03-04"),
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=10).map("".join)
VALUES = st.recursive(TEXTS | st.none() | st.integers() | st.floats(), st.lists, max_leaves=3)
KEYS = st.sampled_from(["order_id", "query", "amount", "team", "city", "path", "name", "function"])
OBJECTS = st.dictionaries(KEYS, VALUES, max_size=2)
CALLS = st.builds(Call, st.sampled_from(NAMES) | TEXTS, OBJECTS | TEXTS, st.none() | TEXTS)
TURNS = st.builds(
    Turn, st.just(PLACE), TEXTS, TEXTS, st.lists(CALLS, max_size=2).map(tuple), cut=st.booleans()
)


@pytest.mark.slow
@given(st.lists(TURNS, min_size=1, max_size=3), OBJECTS, st.sampled_from(["ReAct", "OpenAI chat"]))
def test_any_episode_gives_well_formed_entries(turns, offer, format):
    found = check_episode(episode(*turns, tools=(offer,), format=format))
    assert len({(each.turn, each.about) for each in found}) == len(found)
    for each in found:
        said = turns[each.turn]
        assert each.quote and (each.quote in said.text or each.quote in said.reasoning)
        assert bool(each.detail) == bool(each.fault)
        assert not (said.cut and each.fault == "no_call")


@pytest.mark.parametrize(
    "piece", ["I'll search ", "a", " ", "'", '"\\', "1,", "A-", "I've now ", ". Running it "]
)
def test_long_text_takes_little_time(piece):
    text = f"{piece * 100_000} I'll search {piece * 100}"
    start = time.process_time()
    check_episode(episode(turn(text, Call(text, text, f'{{"error": "x{text}')), turn(text, reasoning=text)))
    assert time.process_time() - start < 0.5
