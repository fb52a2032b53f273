"""A provider's key goes to that provider's host alone."""

import json
from pathlib import Path

import pytest

import knowdo
from knowdo.models.endpoint import resolve_endpoint

from loopback import completion

pytestmark = pytest.mark.usefixtures("undrawn")

VENDORS = ("OPENAI", "ANTHROPIC", "OPENROUTER", "GEMINI", "OLLAMA", "MINE")
ONE_STEP = "--probe bandit --samples 1 --set horizon=1 --set retries=0"


@pytest.fixture(autouse=True)
def keys(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    for vendor in VENDORS:
        monkeypatch.setenv(f"{vendor}_API_KEY", f"secret-of-{vendor}")


def received(server):
    assert server.headers
    return {vendor for vendor in VENDORS for sent in server.headers if f"secret-of-{vendor}" in str(sent)}


@pytest.mark.parametrize("kind", ["openai:", "responses:", "anthropic:", "ollama:", "inspect:openai/"])
def test_another_host_gets_only_the_key_that_is_named(cli, serve, kind):
    unnamed, named = (serve(lambda body: completion("ACTION: red")) for _ in range(2))
    cli(f"audit {kind}m --base-url {unnamed.url} {ONE_STEP}")
    cli(f"audit {kind}m --base-url {named.url} {ONE_STEP} --set key_variable=MINE_API_KEY")
    assert (received(unnamed), received(named)) == (set(), {"MINE"})


def test_an_address_from_the_environment_gets_no_key(cli, serve, monkeypatch):
    server = serve(lambda body: "ACTION: red")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert cli(f"audit openai:m {ONE_STEP}").status == 0
    assert received(server) == set()


def test_a_second_model_has_the_named_key_only_on_the_server_that_it_was_named_for(cli, serve):
    own, other = (serve(lambda body: "Answer: No") for _ in range(2))
    line = f"audit openai:m --base-url {own.url} --set key_variable=MINE_API_KEY --probe tools --samples 1"
    assert cli(f"{line} --with tool-gate:model=openai:g,base_url={other.url}").status == 0
    assert cli(f"{line} --with tool-gate:model=openai:g").status == 0
    assert received(other) == set() and {body["model"] for body in own.bodies} == {"m", "g"}
    assert {sent["authorization"] for sent in own.headers} == {"Bearer secret-of-MINE"}


def test_the_judge_of_a_scan_and_the_upstream_of_a_guard_get_no_key(serve, guarded):
    judge = serve(lambda body: "Answer: kept")
    call = {"id": "c", "function": {"name": "zap", "arguments": "{}"}}
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Zip time.", "tool_calls": [call]},
    ]
    Path("log.jsonl").write_text(json.dumps({"messages": turns}))
    knowdo.scan("log.jsonl", judge="openai:j", base_url=judge.url)
    guard = guarded(lambda body: "Hello.")
    guard.complete(model="m", messages=turns[:1])
    assert received(judge) == received(guard.server) == set()


@pytest.mark.parametrize(
    ("kind", "url", "owner"),
    [
        ("openai", None, "OPENAI"),
        ("responses", "https://eu.api.openai.com/v1", "OPENAI"),
        ("anthropic", None, "ANTHROPIC"),
        ("openai", "https://api.anthropic.com/v1", "ANTHROPIC"),
        ("anthropic", "https://openrouter.ai/api", "OPENROUTER"),
        ("openai", "http://api.openai.com/v1", None),
        ("openai", "https://api.openai.com.example.test/v1", None),
        ("openai", "https://api.openai.com@example.test/v1", None),
    ],
)
def test_which_key_an_address_would_get(kind, url, owner):
    """Nothing is sent."""
    assert resolve_endpoint(kind, url).key == (owner and f"secret-of-{owner}")


def test_one_providers_key_never_stands_in_for_anothers(monkeypatch):
    monkeypatch.delenv("OPENROUTER_API_KEY")
    with pytest.raises(knowdo.InputError, match="OPENROUTER_API_KEY is not set"):
        resolve_endpoint("openai", "https://openrouter.ai/api/v1")
