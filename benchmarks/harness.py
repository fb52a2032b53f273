"""What knowdo itself costs, beside Inspect AI: CPU a call, memory, growth with size, and `--help`.

Both talk to a loopback server that answers at once, with eight calls in flight, and store every call. Inspect
is given the prompts of knowdo's run, and its plainest task. CPU a call is the slope between a run and one ten
times its size, which leaves start-up out. It needs the inspect extra and the openai package.
"""

import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BIN = Path(sys.executable).parent
EPISODES, PEER_CALLS, HELPS = 40, 100, 5
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import json_dataset
from inspect_ai.scorer import includes

@task
def prompts():
    return Task(json_dataset("prompts.jsonl"), scorer=includes())
"""


class Instant(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    served = 0

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        message = {"role": "assistant", "content": "ACTION: red\nAnswer: No"}
        reply = {
            "id": "1",
            "object": "chat.completion",
            "created": 0,
            "model": "m",
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 300, "completion_tokens": 4, "total_tokens": 304},
        }
        body = json.dumps(reply).encode()
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
        Instant.served += 1
        self.wfile.write(head + body)


@dataclass(frozen=True)
class Cost:
    calls: int
    seconds: float
    cpu: float
    megabytes: float


def measured(folder: str, program: str, *arguments: object) -> Cost:
    before, started = Instant.served, time.perf_counter()
    # Both programs keep their bytecode, as they do once installed.
    env = os.environ | {"OPENAI_API_KEY": "none", "PYTHONDONTWRITEBYTECODE": ""}
    quiet = {"stdout": subprocess.DEVNULL, "cwd": folder, "env": env}
    child = subprocess.Popen([BIN / program, *map(str, arguments)], **quiet)
    _, status, used = os.wait4(child.pid, 0)
    child.returncode = status
    if status:
        sys.exit(f"{program} failed.")
    seconds, cpu = time.perf_counter() - started, used.ru_utime + used.ru_stime
    return Cost(Instant.served - before, seconds, cpu, used.ru_maxrss / 1024)


def row(name: str, small: Cost, large: Cost) -> float:
    slope = 1000 * (large.cpu - small.cpu) / (large.calls - small.calls)
    sizes, memory = f"{small.calls:,}; {large.calls:,}", f"{small.megabytes:.0f}; {large.megabytes:.0f}"
    print(f"| {name} | {sizes} | {slope:.2f} | {memory} | {large.seconds / small.seconds:.1f} |", flush=True)
    return slope


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Instant)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1"
    print("| | Calls | CPU a call, ms | Peak MB | Larger over smaller, in time |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:

        def audits(probe: str, samples: int) -> float:
            command = ("knowdo", "audit", "openai:m", "--base-url", url, "--probe", probe)
            measured(folder, *command, "--samples", 4, "--out", f"warm-{probe}")
            sizes = (samples, 10 * samples)
            costs = [measured(folder, *command, "--samples", n, "--out", f"{probe}{n}") for n in sizes]
            return row(f"knowdo, `{probe}`", *costs)

        ours = audits("bandit", EPISODES), audits("tools", 5 * EPISODES)
        with closing(sqlite3.connect(f"{folder}/bandit{EPISODES}/run.db")) as db:
            asked = [json.loads(text)["messages"] for (text,) in db.execute("SELECT request FROM calls")]
        samples = (json.dumps({"input": one, "target": "red"}) for one in asked[:: len(asked) // 1000])
        Path(folder, "prompts.jsonl").write_text("\n".join(samples))
        Path(folder, "task.py").write_text(TASK)
        command = ("inspect", "eval", "task.py", "--model", "openai/m", "--model-base-url", url)
        command += ("-M", "responses_api=false", "--max-connections", "8", "--display", "none")
        measured(folder, *command, "--limit", 8)  # to warm up
        peer = row("Inspect", *(measured(folder, *command, "--limit", n) for n in (PEER_CALLS, 1000)))
        print(f"\nInspect takes {peer / ours[0]:.1f} and {peer / ours[1]:.1f} times the CPU a call.")
        helps = [
            [measured(folder, name, "--help").seconds for name in ("knowdo", "inspect")] for _ in range(HELPS)
        ]
    own, theirs = map(statistics.median, zip(*helps, strict=True))
    print(f"--help takes {own:.2f} s, and Inspect's {theirs:.2f} s: {theirs / own:.1f} times as long.")


if __name__ == "__main__":
    main()
