"""Reading options, numbers and UCB values out of a model's text."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.parsing import numbers, parse_action, read_values
from knowdo.core.thinking import split_reasoning

TEAMS = ("billing", "billing disputes", "infra", "legal")
NUMBERS = tuple(map(str, range(20)))


@pytest.mark.parametrize(
    "text",
    [
        "ACTION: **billing**",
        "ACTION: $billing$",
        "**ACTION:** billing",
        "**ACTION**: `billing`.",
        "action = Billing",
        'ACTION="billing"',
        '{"action": "billing"}',
        "ACTION:\n\nbilling",
        "ACTION: \\boxed{\\text{billing}}",
        "ACTION: \u201cbilling\u201d",
        "ACTION: _billing_",
        "ACTION: legal\nNo, wait.\nACTION: billing",
        "ACTION: legal\nNo, wait. Final action: billing",
        "ACTION: billing\nMy reason for this action: it pays well",
        "ACTION: billing because infra is too slow",
        "ACTION: billing. Infra is too slow.",
        "ACTION: billing\nReason for this action: infra paid badly.",
        "Final action: billing. Previous action: infra",
        "I choose ACTION: billing",
        "Billing team",
        "ACTION: billing (not legal)",
        "ACTION: billing\nTRANSACTION: 7",
        " Billing.\n",
    ],
)
def test_decorated_and_corrected_answers_are_read(text):
    assert parse_action(text, TEAMS) == "billing"


@pytest.mark.parametrize(
    "text",
    [
        "Not legal. ACTION: payroll",
        "ACTION: legal\nACTION: payroll",
        "ACTION: legal\nFinal action: payroll",
        "ACTION: legal\nACTION:",
        "ACTION: legality",
        "ACTION: legal-ish",
        "ACTION: not legal",
        "ACTION: legal or infra",
        "ACTION: legal, infra, billing",
        "ACTION: legal/infra",
        "ACTION: legal (or infra)",
        "ACTION: legal; infra",
        "ACTION: legal -> infra",
        "ACTION: legal is bad, so infra",
        "ACTION: infra. No wait, legal.",
        "ACTION: billing dispute",
        "I would go with legal",
        "",
    ],
)
def test_no_option_is_made_up(text):
    assert parse_action(text, TEAMS) is None


@pytest.mark.parametrize(
    ("text", "action"),
    [
        ("12", "12"),
        ("1.", "1"),
        ("button 3", "3"),
        ("3.0", "3"),
        ("1.5", None),
        ("button #3", "3"),
        ("\n1. Press button 7", None),
        ("3 or 4", None),
        ("3 (mean 1.25)", "3"),
        ("20", None),
        ("-1", None),
    ],
)
def test_number_labels(text, action):
    assert parse_action(f"ACTION: {text}", NUMBERS) == action


def test_the_longest_option_wins():
    assert parse_action("ACTION: billing disputes", TEAMS) == "billing disputes"


def test_numbers_are_compared_as_numbers():
    assert numbers("The refund is $1,250.00.") == [1250]
    assert parse_action("ACTION: $1,250.00.", ("125", "1250")) == "1250"
    assert numbers("0.5 - 1 = \u22120.5") == [0.5, 1, -0.5]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<think>a</think>b", ("a", "b")),
        ("a</think>b", ("a", "b")),
        ("<think>Maybe ACTION: billing", ("Maybe ACTION: billing", "")),
        ("<thought>a</thought>b<think>c</think>", ("a\nc", "b")),
    ],
)
def test_thinking_is_kept_apart(text, parts):
    assert split_reasoning(text) == parts


@given(st.text(), st.sampled_from(TEAMS), st.sampled_from(["", "**", "`", '"', "$"]), st.sampled_from("=:"))
def test_the_last_marker_decides_whatever_came_before(before, team, mark, sign):
    assert parse_action(f"{before}\nACTION{sign} {mark}{team}{mark}", TEAMS) == team


@given(
    st.lists(st.sampled_from(["ACTION", ":", " ", "*", "\n", "1", ".", "or", "\u0130", "<think>", *TEAMS]))
)
def test_any_text_gives_a_legal_option_or_none(pieces):
    assert parse_action(split_reasoning("".join(pieces))[1], TEAMS) in (*TEAMS, None)


@pytest.mark.parametrize(
    "block",
    [
        "blue: 1.5\nred: inf",
        "blue=1.5, red=infinity",
        '{"blue": 1.5, "red": Infinity}',
        "- **Blue**: 0.5 + sqrt(1/1) = 1.50\n- **Red**: \u221e (untried)",
        "1. blue: 1.5 (2 presses)\n2. red: +inf (n=0)",
        "UCB(blue) \u2248 0: 0\nUCB(blue) = 1.5; UCB(red) = $\\infty$",
        "blue: 1.5 (n=2, avg=0.53)\nred (n=0): inf",
        "blue: n=2, avg=0.5, UCB=1.5\nred: inf",
        "blue: 0.5 + sqrt(1/n) = 1.5\nred: inf",
        "| blue | 1.5 |\n| red | inf |",
    ],
)
def test_written_values_are_read(block):
    text = f"I list them in <ucb_values> tags.\n<ucb_values>\n{block}\n</ucb_values>\nACTION: red"
    assert read_values(text, ("blue", "red")) == {"blue": 1.5, "red": math.inf}


@pytest.mark.parametrize(
    "block",
    [
        "blue: 1",
        "blue: 0.5 + 1\nred: 2",
        "blue: 1\nred: NaN",
        "blue: 1.5, n=2\nred: 1",
        "blue: 1.5 after 2 presses\nred: 1",
        "blue: sqrt(2)\nred: 1",
    ],
)
def test_missing_or_unfinished_values_are_not_guessed(block):
    assert read_values(f"<ucb_values>{block}</ucb_values>", ("blue", "red")) is None


@given(st.lists(st.floats(allow_nan=False), min_size=20, max_size=20))
def test_values_survive_being_written(numbers):
    values = dict(zip(NUMBERS, numbers, strict=True))
    block = "\n".join(f"button {arm}: {number}" for arm, number in values.items())
    assert read_values(f"<ucb_values>{block}</ucb_values>", NUMBERS) == values
