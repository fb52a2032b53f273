"""The quick way of parsing JSON gives what the standard decoder does, in values and in errors."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowdo.traces.values import MAX_DEPTH, leading_value, value_at

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)
ODD = [
    *(str(sign * (2**bits + more)) for sign in (1, -1) for bits in (63, 64, 200) for more in (-1, 0, 1)),
    *("NaN", "-Infinity", "1e999", "-0", "01", "9" * 5000, '"\\ud800"', '"\ud800"', '"\\ud83d\\ude00"'),
    *('"\t"', '{"a": 1, "a": 2}', "1,", "{} {}", "\ufeff1", ""),
    *("[" * depth + "]" * depth for depth in (MAX_DEPTH - 1, MAX_DEPTH, MAX_DEPTH + 1, 2000)),
]


def assert_same(text):
    def outcome(parse, *args):
        try:
            return repr(parse(*args))
        except ValueError as error:
            return str(error)

    assert outcome(leading_value, text) == outcome(value_at, text, 0)


@pytest.mark.parametrize("text", ODD, ids=lambda text: ascii(text[:25]))
def test_what_orjson_refuses_or_rounds_is_read_as_ever(text):
    assert_same(text)
    assert_same(f"[{text}]")


@given(VALUES, st.booleans(), st.none() | st.integers(0, 50))
def test_any_value_whole_or_cut_is_read_as_ever(value, escapes, cut):
    assert_same(json.dumps(value, ensure_ascii=escapes)[:cut].strip())
