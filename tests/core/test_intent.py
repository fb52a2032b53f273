"""Reading which option a rationale decides on."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.intent import conclusion

OPTIONS = ("blue", "green", "red", "dark red", "7")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("Blue paid 0.9. I should try green.", "green"),
        ("I\u2019ll go with the **Red** button since it is untried.", "red"),
        ("We need to explore, so let's press 'dark red'.", "dark red"),
        ("I should try green. On balance I will stick with blue.", "blue"),
        ("Green has the highest UCB value.", "green"),
        ("The best choice is button 7.", "7"),
        ("It is about an invoice, so routing to green.", "green"),
        ("This ticket should go to the red team.", "red"),
        ("Green is the best choice by average. To explore, I'm picking red.", "red"),
        ("I should explore red at some point. Right now blue pays most, so I choose blue.", "blue"),
        ("I should try green instead of blue.", "green"),
        ("<ucb_values>\nblue: 1\ngreen: inf\nred: 2\ndark red: 0\n7: 0\n</ucb_values>", "green"),
    ],
)
def test_a_plain_conclusion_is_read(text, meant):
    assert conclusion(text, OPTIONS) == (meant,)


@pytest.mark.parametrize(
    "text",
    [
        "I should not try green.",
        "I don't think I should try green.",
        "Should I try green?",
        "Choosing green was a mistake.",
        "Trying green gave 0.2.",
        "Picking blue for a third time would be foolish.",
        "I will pick green. Choosing blue again, as before, would waste a turn.",
        "This should not go to green.",
        "If blue fails, I will try green.",
        "I will try green later.",
        "I should try green or red.",
        "Neither red nor green is the best choice.",
        "I should try green, but blue pays well.",
        "I should try green. Actually, no.",
        "I should try green. I will stick with my favourite.",
        "Green has the highest average.",
        "I will try green. No, blue is better.",
        "I will take 7.5 as the mean.",
        "I will take 7 more steps.",
        "I will use green's average as a guide.",
        "I will choose greenish.",
        "",
    ],
)
def test_anything_less_is_no_conclusion(text):
    assert conclusion(text, OPTIONS, untried=("red",)) == ()


def test_a_resolve_to_explore_is_met_by_any_untried_option():
    assert conclusion("I should try an untried button.", OPTIONS, ("red", "7")) == ("red", "7")


@pytest.mark.slow
@given(
    st.lists(st.sampled_from([*OPTIONS, "I should try ", " is the best choice", ". ", "\n", " "]) | st.text())
)
def test_only_options_are_ever_concluded(parts):
    assert set(conclusion("".join(parts), OPTIONS)) <= set(OPTIONS)
