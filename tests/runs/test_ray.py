"""`--ray` gives the results of a single process, even when workers and nodes die."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

import knowdo

from tests.conftest import stored

pytestmark = pytest.mark.usefixtures("undrawn")
AGENT = """
import os, signal, zlib
from pathlib import Path

def act(messages):
    with open("calls.txt", "a") as file:
        print(os.getpid(), os.getppid(), file=file)
    for name, victim in (("kill-worker", os.getpid()), ("kill-node", os.getppid())):
        if len(Path("calls.txt").read_text().splitlines()) > 20 and Path(name).exists():
            try:
                os.remove(name)
            except FileNotFoundError:
                continue
            if name == "kill-node" and not Path(f"node-{victim}").exists():
                Path(name).touch()
                continue
            os.kill(victim, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
    return "ACTION: " + ("red", "blue", "green")[zlib.crc32(messages[-1]["content"].encode()) % 3]
"""
SIZE = {"probes": "bandit", "samples": 6, "settings": {"horizon": 10}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """Two nodes of one core. The file in their home keeps Ray from asking cloud metadata servers."""
    Path("ray_bootstrap_config.yaml").write_text("{}")
    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        monkeypatch.setenv(name, "0")
    monkeypatch.setenv("HOME", str(tmp_path))
    import ray
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    shape = {"num_cpus": 1, "object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
    try:
        nodes.add_node(include_dashboard=False, **shape)
        second = nodes.add_node(**shape)
        Path(f"node-{second.all_processes['raylet'][0].process.pid}").touch()
        yield nodes.address
    finally:
        ray.shutdown()
        nodes.shutdown()


def calls_made():
    lines = Path("calls.txt").read_text().splitlines()
    Path("calls.txt").unlink()
    return Counter(tuple(line.split()) for line in lines)


@pytest.mark.slow
def test_a_cluster_gives_one_processes_results_though_workers_and_nodes_die(cluster):
    Path("agent.py").write_text(AGENT)
    alone = knowdo.audit("py:agent.py:act", out="alone", **SIZE)
    assert calls_made().total() == 60

    log = Path(__file__).parents[2] / "examples" / "support.jsonl"
    Path("choices.csv").write_text("action,reward\n" + "a,1\nb,0\n" * 20)
    scans = [
        knowdo.scan(log, "choices.csv", log.parent / "support.jsonl", ray=ray) for ray in (None, cluster)
    ]
    assert scans[0].summary == scans[1].summary

    Path("kill-worker").touch()
    spread = knowdo.audit("py:agent.py:act", ray=cluster, out="spread", **SIZE)
    calls = calls_made()
    assert not Path("kill-worker").exists() and len({node for _, node in calls}) == 2
    assert spread.summary == alone.summary and len(stored("spread")) == 60
    assert calls.total() == 61  # the call that was in flight is made again, and no other

    with pytest.raises(knowdo.InputError, match="room for 2"):
        knowdo.audit("py:agent.py:act", ray=cluster, probes="bandit", settings={"workers": 3})

    Path("kill-node").touch()
    with pytest.raises(knowdo.Stopped, match="max-calls"):
        knowdo.audit("py:agent.py:act", ray=cluster, out="halved", max_calls=50, **SIZE)
    assert not Path("kill-node").exists() and len(stored("halved")) == 50
    Path("kill-node").touch()  # as it was when the run began; outside the cluster it kills nothing
    assert knowdo.audit("py:agent.py:act", out="halved", **SIZE).summary == alone.summary


@pytest.mark.slow
def test_ray_local_sweeps_an_api_model_and_leaves_no_process(serve):
    url = serve(lambda body: f"ACTION: {('blue', 'green')[len(body['messages'][0]['content']) % 2]}").url
    line = (
        f"audit openai:m --base-url {url} --probe bandit --samples 2 --set horizon=3 --sweep arms=2,3 --json"
    )
    child = subprocess.Popen(
        [sys.executable, "-m", "knowdo", *line.split(), "--ray", "local"], stdout=subprocess.PIPE
    )
    family = set()
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):
            family.update(psutil.Process(child.pid).children(recursive=True))
        time.sleep(0.3)
    given = {"base_url": url, "probes": "bandit", "samples": 2, "settings": {"horizon": 3}}
    assert json.loads(child.communicate()[0]) == knowdo.audit("openai:m", sweep="arms=2,3", **given).summary
    left = [one for one in psutil.wait_procs(family, 10)[1] if one.status() != psutil.STATUS_ZOMBIE]
    assert len(family) > 3 and not left


def test_a_cluster_that_is_not_there_is_refused_at_once(cli):
    assert "Cannot use Ray" in cli(f"audit baseline:ucb --ray 127.0.0.1:{free_port()}").refusal()
    assert "HOST:PORT" in cli("audit baseline:ucb --ray nowhere").refusal()
    assert "needs --ray" in cli("audit baseline:ucb --set workers=2").refusal()
