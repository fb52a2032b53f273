"""The child process that holds llama.cpp's server, so that a crash in it cannot take a run down.

It reads its options from the first line of its input, prints its address, and ends when its input closes.
"""

import json
import os
import sys

import xllamacpp


def main() -> None:
    """Serve one model on a free loopback port."""
    options = json.loads(sys.stdin.readline())
    params = xllamacpp.CommonParams()
    params.model.path = options["path"]
    params.api_keys = [options["key"]]
    params.chat_template = options["template"]
    params.n_parallel = options["slots"]
    params.n_ctx = options["slots"] * options["context"]
    params.cache_ram_mib = 1024
    params.ui = params.endpoint_slots = params.warmup = False
    if options["threads"]:
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = options["threads"]
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    sys.stdin.read()
    os._exit(0)  # without waiting for replies that nobody will read


if __name__ == "__main__":
    main()
