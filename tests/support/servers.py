"""A real llama.cpp server and a real Ollama on 127.0.0.1, from the builds of `make install-servers`.

Run as a script, it serves a GGUF file on both until it is interrupted.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

ROOT = Path(__file__).parents[2]
LLAMA_SERVER = ROOT / ".servers/llama.cpp/bin/llama-server"
OLLAMA = ROOT / ".servers/ollama/bin/ollama"
SMALL_GGUF = ROOT / "models/SmolLM2-135M-Instruct-Q8_0.gguf"
NAME = "smollm2"
# The model's own template adds this system prompt, and the one that Ollama picks for it does not.
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextmanager
def running(command, ready, **environment):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=os.environ | environment, start_new_session=True, **quiet)
    try:
        deadline = time.monotonic() + 120
        while not _answers(ready):
            assert process.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
            time.sleep(0.1)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(url, trust_env=False).is_success
    return False


@contextmanager
def llama_server(model, port=None, context=4096):
    url = f"http://127.0.0.1:{(port := port or free_port())}"
    options = f"--host 127.0.0.1 --port {port} --ctx-size {context} --parallel 1 --threads 1 --offline"
    with running([LLAMA_SERVER, "--model", model, *options.split()], f"{url}/health"):
        yield f"{url}/v1"


@contextmanager
def ollama(model, port=None, context=4096):
    """It holds the model as NAME, in a folder of its own."""
    host = f"127.0.0.1:{port or free_port()}"
    with tempfile.TemporaryDirectory() as home:
        settings = {"HOST": host, "MODELS": home, "NO_CLOUD": "1", "CONTEXT_LENGTH": str(context)}
        environment = {"HOME": home, **{f"OLLAMA_{name}": value for name, value in settings.items()}}
        with running([OLLAMA, "serve"], f"http://{host}/api/version", **environment):
            recipe = Path(home, "Modelfile")
            recipe.write_text(f'FROM {Path(model).resolve()}\nSYSTEM "{SYSTEM}"\nPARAMETER num_thread 1\n')
            create = [OLLAMA, "create", NAME, "--file", recipe]
            subprocess.run(create, env=os.environ | environment, check=True, capture_output=True)
            yield f"http://{host}"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        llama_server(sys.argv[1], 8080) as first,
        ollama(sys.argv[1], 11435) as second,
    ):
        print(f"knowdo audit openai:{NAME} --base-url {first}")
        print(f"knowdo audit ollama:{NAME} --base-url {second}", flush=True)
        signal.pause()
