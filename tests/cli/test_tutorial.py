"""The commands of the ticket router example, on a smaller model and with fewer samples."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from guarding import Proxy
from tests.conftest import SMALL_MODEL

ROOT = Path(__file__).parents[2]
SMALLER = {
    "$MODEL": f"hf:{SMALL_MODEL}",
    "examples/": shlex.quote(f"{ROOT}/examples/"),
    "horizon=60": "horizon=30",
    "--samples 8": "--samples 1",
    "--samples 16 --max-calls 4000": "--samples 8 --with follow-through:policy=linucb",
    "--port 8400": "--set seed=0",
    "--tickets 400": "--tickets 200",
}


def commands():
    text = (ROOT / "examples" / "ticket_router" / "README.md").read_text()
    for old, new in SMALLER.items():
        assert old in text
        text = text.replace(old, new)
    return [shlex.split(line) for line in re.findall(r"^(?:knowdo|python) (.*)", text, re.M)]


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_the_ticket_router_goes_from_audit_to_check(cli):
    audit, fix, serve, agent, scan, check = commands()
    assert [cli("", *command).status for command in (audit, fix)] == [0, 0]
    assert json.loads(Path("runs/fix/summary.json").read_text())["status"] == "confirmed"

    with Proxy(*serve[1:]) as proxy:
        said = subprocess.check_output([sys.executable, *agent, "--base-url", proxy.url], text=True)
        status = httpx2.get(f"{proxy.root}/status.json", timeout=60).json()
        assert [cli("", *command).status for command in (scan, check)] == [0, 0]

    assert "0 not routed" in said and status["verdict"] == "better" and status["remedy_failures"] == 0
    reward = json.loads(Path("runs/live/summary.json").read_text())["probes"]["scan"]["metrics"]["reward"]
    assert reward["value"] == int(re.search(r"(\d+) resolved", said)[1]) / 200
