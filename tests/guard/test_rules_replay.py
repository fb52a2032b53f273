"""The guard and a scan agree, call for call, on logged conversations and recorded replies."""

import runpy
from pathlib import Path

import pytest
from sdk_chat import WIRES

from knowdo.core.model import ModelOutput
from knowdo.providers import errors, sse

from guarding import EVENTS, HELLO, PATHS
from loopback import Response
from tests.conftest import PUBLIC, RECORDINGS
from tests.providers.test_dialects import recordings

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


@pytest.mark.slow
@pytest.mark.skipif(not RECORDINGS.is_dir(), reason="no recordings; set KNOWDO_TEST_DATA")
def test_real_replies_pass_unchanged_or_lose_exactly_their_calls(guarded):
    played = [
        (protocol, text, reply)
        for protocol, _, text in recordings()
        if isinstance(reply := errors.read(WIRES[protocol], 200, {}, text), ModelOutput)
    ]
    names = sorted({call.name for *_, reply in played for call in reply.tool_calls})
    rule = f'id = "r"\ntext = "No."\ntools = {names}\nrequire = "context.allowed"\non_violation = "block"\n'
    Path("rules.toml").write_text(f"[[rule]]\n{rule}")
    guard = guarded(None, config='rules = "rules.toml"')
    for protocol, text, reply in played:
        pieces = [text[at : at + 997] for at in range(0, len(text), 997)]
        guard.server.answer = lambda body, pieces=pieces, text=text: Response(
            iter(pieces), headers=EVENTS if sse.is_stream(text) else {}
        )
        passed, blocked = (
            guard.http_client()
            .post(
                f"http://guard/v1{PATHS[protocol]}",
                json={"messages": HELLO},
                headers={"x-knowdo-facts": facts},
            )
            .text
            for facts in ('{"allowed": true}', '{"allowed": false}')
        )
        left = errors.read(WIRES[protocol], 200, {}, blocked)
        assert passed == text and not left.tool_calls
        assert left.text.endswith("I cannot do that. No.") if reply.tool_calls else blocked == text
    assert len(played) > 40 and len(names) > 5
