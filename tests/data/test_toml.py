"""TOML files as people paste and type them."""

from pathlib import Path

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from knowdo import InputError
from knowdo.core.settings import validated
from knowdo.data.files import read_toml
from knowdo.data.scenario import read_scenario
from knowdo.guard.settings import GuardSettings
from knowdo.runs.options import merge_options

TEXT = st.text(st.sampled_from("a \u00a0\n\"'\\#`~"), max_size=12) | st.just("x\n```\ny\n```toml\n")


def saved(text):
    Path("f.toml").write_text(text, encoding="utf-8")
    return Path("f.toml")


@given(values=st.lists(TEXT, max_size=3), multiline=st.booleans(), fence=st.sampled_from(["```", "~~~~"]))
def test_a_fence_and_odd_spaces_change_nothing_and_strings_keep_theirs(values, multiline, fence):
    lines = (tomli_w.dumps({f"k{at}": one}, multiline_strings=multiline) for at, one in enumerate(values))
    body = "".join("\u00a0" + line.replace(" = ", "\u00a0=\u202f", 1) + "# it's\n" for line in lines)
    found = read_toml(saved(f"{fence}toml\n{body}z\u00a0= '''\n```\n\u00a0'''''\u00a0\n{fence}"))
    assert [*found.values()] == [*values, "```\n\u00a0''"]


def test_a_fenced_file_keeps_its_line_numbers_and_what_follows_the_fence():
    assert read_toml(saved("```\na = 1\n```\nb = 2\n")) == {"a": 1, "b": 2}
    with pytest.raises(InputError, match="line 3"):
        read_toml(saved("```toml\na = 1\nb = \n```\n"))


@pytest.mark.parametrize("opening", ['"""\\', "'''x", '"\\', " ", "`"])
def test_a_file_of_unclosed_strings_is_refused(opening):
    with pytest.raises(InputError, match="not valid TOML"):
        read_toml(saved(opening * 30_000 + "="))


def test_quoted_numbers_are_numbers():
    scenario = (
        'format = <1>\ntask = "7"\nnoise = <0.5>\n[actions]\na = <2>\nb = <-1e1>\n'
        '[[contexts]]\ntext = "1"\na = <0.25>\n[[contexts]]\ntext = "2"\nrewards = {b = <3>}\n'
    )
    config = "format = <1>\nsamples = <5>\nseed = <3>\n[guard]\nholdout = <0.1>\ndrain = <2>\n"

    def read(quote):
        marks = str.maketrans({"<": quote, ">": quote})
        options = merge_options({}, saved(config.translate(marks)))
        guard = validated(GuardSettings, options.guard, "guard")
        return read_scenario(saved(scenario.translate(marks))), options.samples, options.seed, guard

    assert read('"') == read("")
