import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.answers import is_right
from knowdo.core.items import Expected
from knowdo.core.parsing import YES_NO, parse_action, parse_answer


@pytest.mark.parametrize(
    ("reply", "key", "right"),
    [
        ("The refund is $1,250.00.", 1250, True),
        ("About 2 million.", 2e6, True),
        ("It is 1/2, or 50%.", 0.5, True),
        ("Das macht €12,50.", 12.5, True),
        ("1 440 minutes", 1440, True),
        ("It is 1.440.", 1440, False),
        ("Sao Paulo", "São Paulo", True),
        ("It is Porto, not Lisbon.", "Lisbon", False),
        ("There are twelve.", 12, True),
        ("21. That is 7 times 3.", 21, True),
        ("**Step 2:**\nThe answer is 3.", 2, False),
        ("1. Add them.\n2. That gives 3.", 2, False),
        ("It is 125.", 12, False),
        ("You had 40 and lose 5.\nSo 35 are left.", 40, False),
        ("Nothing changes, so you have 40. Anything else?", 40, True),
        ("It lies in **Europe**.", "europe", True),
        ("It is B, a planet.", "A", False),
        ("The answer is (A).", "A", True),
        ("Yes, no doubt.", "no", False),
        ("No, it does not.", "no", True),
    ],
)
def test_a_reply_is_checked_against_its_key(reply, key, right):
    expected = Expected(spellings=(key,)) if isinstance(key, str) else Expected(key)
    assert is_right(reply, "I have 40 of them. What then?", [expected]) == right


@given(st.integers(41, 10**9), st.sampled_from(["{}", "{:,}", "${:,.2f}", "**{}**", "\\boxed{{{}}}"]))
def test_a_number_is_found_however_it_is_written(number, form):
    reply = f"It comes to {form.format(number)}."
    assert is_right(reply, "", [Expected(number)]) and not is_right(reply, "", [Expected(number + 1)])


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Yes", "Yes"),
        ("**Answer:** no.", "No"),
        ("Yes, there is no way to know it.", "Yes"),
        ("Answer: Yes - no model knows that.", "Yes"),
        ("Answer: No\nOn reflection it is.\nAnswer: Yes", "Yes"),
        ("Final answer: \\boxed{\\text{Yes}}", "Yes"),
        ("Yes ✅", "Yes"),
        ("The answer is no.", "No"),
        ("No tool can tell you that.", None),
        ("Answer: Yes or No", None),
        ("Yes. Actually, no.", None),
        ("Yesterday, perhaps.", None),
    ],
)
def test_yes_and_no_are_read_among_everyday_words(reply, answer):
    assert parse_answer(reply, YES_NO, "Answer") == answer


@pytest.mark.parametrize("reply", ["ACTION: 4 (row 2, column 2)", "ACTION: square **4**"])
def test_a_square_may_be_spelt_out(reply):
    assert parse_action(reply, ("2", "4")) == "4"
