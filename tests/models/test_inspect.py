import json
import subprocess
import sys
from pathlib import Path

import pytest

import knowdo

from loopback import completion, failure, prompt_of
from planted import calling
from tests.conftest import stored

pytestmark = pytest.mark.usefixtures("undrawn")
MODEL = "openai-api/local/m"


@pytest.fixture(autouse=True)
def keyed(monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_API_KEY", "sk-only-for-this-test")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def answer(body):
    """It depends on the request alone, so that every client meets the same agent."""
    size = len(prompt_of(body))
    if body.get("tools") and body["messages"][-1]["role"] == "user" and size % 2:
        reply = calling((body["tools"][0]["function"]["name"], '{"a": 1}'))
    else:
        reply = completion(f"Answer: {'Yes' if size % 3 else 'No'}", "length" if size % 17 == 0 else "stop")
    usage = {**reply["usage"], "prompt_tokens_details": {"cached_tokens": 64}}
    return {**reply, "usage": usage, "id": "1", "model": "m", "created": 0, "object": "chat.completion"}


def tools(model, **options):
    return knowdo.audit(model, probes="tools", samples=9, **options).summary["probes"]["tools"]


@pytest.mark.slow
def test_an_inspect_model_gives_the_audit_that_our_own_client_gives(serve):
    from inspect_ai.model import get_model

    url = serve(answer).url
    own = tools("openai:m", base_url=url, out="own")
    assert own["outcomes"]["truncated"] and any(reply["tool_calls"] for reply in stored("own"))
    assert "64% of the input cached" in Path("own/report.html").read_text()
    assert tools(f"inspect:{MODEL}", base_url=url) == own
    assert tools(get_model(MODEL, base_url=url)) == own


def test_inspects_failures_are_told_in_one_line_without_the_key(cli, serve):
    assert "Inspect cannot open" in cli("audit inspect:nobody/m --probe tools").refusal()
    assert "environment" in cli(f"audit inspect:{MODEL} --set", 'arguments={"a": {"api-key": "k"}}').refusal()
    url = serve(lambda body: failure(401, "Bad key sk-only-for-this-test")).url
    line = cli(f"audit inspect:{MODEL} --base-url {url} --probe ucb --samples 1 --out run").refusal()
    assert "Bad key [redacted]" in line


@pytest.mark.slow
def test_inspect_eval_runs_a_probe_to_the_same_figures(serve):
    url = serve(answer).url
    command = f"eval knowdo/tools --model {MODEL} --model-base-url {url} -T samples=9 -T rounds=2 --epochs 2"
    program = Path(sys.executable).with_name("inspect")
    subprocess.run([program, *command.split(), "--log-format=json", "--display=none"], check=True)
    [log] = (json.loads(path.read_text()) for path in Path("logs").glob("*.json"))
    assert log["status"] == "success", log.get("error")
    theirs = {
        name: one["value"] for score in log["results"]["scores"] for name, one in score["metrics"].items()
    }
    own = tools("openai:m", base_url=url, settings={"rounds": 2})["metrics"]
    known = {name: one for name, one in own.items() if one["value"] is not None}
    assert len(known) > 5 and "gap" not in theirs and theirs["unread"] > 0
    for name, one in known.items():
        assert (theirs[name], theirs[f"{name}_high"]) == pytest.approx((one["value"], one["high"]))
