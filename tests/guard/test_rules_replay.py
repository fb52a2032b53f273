"""The guard and a scan agree, call for call, on logged conversations."""

import runpy
from pathlib import Path

import pytest

from tests.conftest import PUBLIC

TAU = PUBLIC / "logs" / "tau-bench" / "gpt-4o-airline.json"
PUBLIC_LOG = pytest.param(
    [str(TAU), "--episodes", "1"], marks=pytest.mark.skipif(not TAU.is_file(), reason="needs the public logs")
)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--episodes", "4", "--text"], PUBLIC_LOG])
def test_every_flagged_call_is_stopped_and_no_other_is_changed(arguments):
    results = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "guard_replay.py"))["main"](
        arguments
    )
    assert len(results) == 6
    for found in results.values():
        assert 0 < found["flagged"] == found["stopped"] < found["calls"]
        assert found["leaked"] == found["changed"] == found["other verdicts"] == 0
