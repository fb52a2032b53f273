"""A GGUF model, on a llama.cpp server that knowdo starts and stops.

Free replies go through the server's chat route. Answers are scored through its raw completion route.
"""

import hashlib
import json
import math
import secrets
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import aiohttp
import httpx2
import numpy as np
from numpy.typing import NDArray

from knowdo.core.errors import InputError, Stopped, one_line
from knowdo.core.model import Answers, ModelOutput, Request, Usage
from knowdo.core.thinking import open_thought, opening_tag
from knowdo.core.types import Json
from knowdo.data.files import expand_user
from knowdo.models.endpoint import Endpoint
from knowdo.models.errors import LONGER_CONTEXT_ADVICE, overflow_error, tools_refused_error
from knowdo.models.http import HttpModel
from knowdo.models.settings import GgufSettings, HttpSettings
from knowdo.models.templates import mentions_thinking, with_pinned_date
from knowdo.providers import chat
from knowdo.providers.common import Params, obj

_SAMPLES, _SAMPLE_BYTES = 256, 4096

_TOP_LOGPROBS = 200  # the likeliest next tokens that the server is asked for
_NEGLIGIBLE = math.log(1e-6)
_PROMPT_FIELDS = ("messages", "tools", "chat_template_kwargs")
_PLAIN_SAMPLING = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}


def find_file(name: str) -> Path:
    """The file at a path, or else OWNER/REPOSITORY/FILE.gguf of Hugging Face, which is downloaded."""
    path, parts = expand_user(name), name.split("/", 2)
    if not path.exists() and len(parts) == 3 and name[0].isalnum() and not Path(parts[0]).exists():
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download("/".join(parts[:2]), parts[2]))
        except Exception as error:
            raise InputError(
                f"{name} is no file here, and Hugging Face did not give it ({one_line(error, 160)})."
            ) from None
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{path} is not a GGUF file. Download it again, or check the path.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path after gguf:.") from None
    return path


def fingerprint(path: Path) -> str:
    """A hash of samples from all over the file, which tells one set of weights from another."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(size * sample // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]


class LlamaServer:
    """A running llama.cpp server. Only its random key opens it, and it ends with this process."""

    def __init__(self, path: Path, settings: GgufSettings, template: str = "") -> None:
        """`template` replaces the chat template in the file."""
        self.key = secrets.token_urlsafe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("gguf_server.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the run, which then stops the server
        )
        self.stop = weakref.finalize(self, _stop, self._process)
        options = {
            "path": str(path),
            "key": self.key,
            "template": template,
            "slots": settings.concurrency,
            "context": settings.context,
            "threads": settings.threads,
        }
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(options).encode() + b"\n")
        self._process.stdin.flush()
        self.url = next((line.decode().strip() for line in self._process.stdout if line[:4] == b"http"), "")
        if not self.url:
            self.stop()
            raise InputError(f"llama.cpp cannot load {path} ({self.failure_reason()}).")
        headers = {"authorization": f"Bearer {self.key}"}
        self.properties: Json = httpx2.get(
            f"{self.url}/props", headers=headers, trust_env=False, timeout=60
        ).json()

    @property
    def has_exited(self) -> bool:
        """Whether the process is gone."""
        return self._process.poll() is not None

    def failure_reason(self) -> str:
        """The first error in the server's log, or else how it ended."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        errors = [line.partition(" E ")[2] for line in lines if " E " in line]
        return one_line(errors[0], 200) if errors else f"it ended with status {self._process.returncode}"


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


class GgufModel:
    """A model in a GGUF file. Answers are scored as an hf: model's are, unless it thinks or reasons first."""

    def __init__(self, path: Path, settings: GgufSettings) -> None:
        self._settings = settings
        self._server = LlamaServer(path, settings)
        template = self._server.properties["chat_template"]
        if (pinned := with_pinned_date(template)) != template:
            self._server.stop()  # it reports its template once loaded, and accepts another only at startup
            self._server = LlamaServer(path, settings, pinned)
        self.identity: Json = {"weights": fingerprint(path)}
        self.takes_tools = bool(obj(self._server.properties.get("chat_template_caps")).get("supports_tools"))
        self._thinks = mentions_thinking(template) and settings.thinking is not False
        url, key = f"{self._server.url}/v1{chat.FORMAT.path}", self._server.key
        endpoint = Endpoint(chat.FORMAT, "127.0.0.1", "llama.cpp", "its key", url, key, direct=True)
        shared = settings.model_dump(include={"temperature", "thinking", "reasoning_effort", "concurrency"})
        http_settings = HttpSettings(
            **shared, send_seed=True, extra=_PLAIN_SAMPLING | settings.extra, timeout=1e6, retries=1
        )
        self._chat = HttpModel(endpoint, path.name, http_settings, overflow_advice=LONGER_CONTEXT_ADVICE)
        self._session: aiohttp.ClientSession | None = None

    def check(self, request: Request) -> None:
        """The server finds a prompt that is too long when it gets it."""

    async def generate(self, request: Request) -> ModelOutput:
        """Score or write one reply."""
        if request.tools and not self.takes_tools:
            raise tools_refused_error("its chat template has no place for them")
        answers = request.config.answers
        try:
            if answers and self._settings.mode == "score" and not (answers.reason_first or self._thinks):
                return await self._choose(request, answers)
            return await self._chat.generate(request)
        except (aiohttp.ClientError, Stopped) as error:
            why = self._server.failure_reason() if self._server.has_exited else one_line(error)
            raise Stopped(f"llama.cpp stopped answering ({why}). It may have run out of memory.") from None

    async def close(self) -> None:
        """Stop the server."""
        self._server.stop()
        await self._chat.close()
        if self._session:
            await self._session.close()

    async def _choose(self, request: Request, answers: Answers) -> ModelOutput:
        # The chat route's own body, so a question and a free reply see the same tools and share a prefix.
        body = chat.build("", request, Params(1, thinking=self._settings.thinking))
        rendered = await self._post(
            "/apply-template", **{k: v for k, v in body.items() if k in _PROMPT_FIELDS}
        )
        prompt = rendered["prompt"]
        if closer := open_thought(opening_tag(prompt)):
            prompt += f"{closer}\n\n"
        texts = [f"{prompt}{answers.marker}: {option}" for option in answers.options]
        encoded = [(await self._post("/tokenize", content=t, add_special=True))["tokens"] for t in texts]
        columns = [*zip(*encoded, strict=False)]
        shared = next((at for at, column in enumerate(columns) if len(set(column)) > 1), len(columns) - 1)
        branches = [tuple(tokens[shared:]) for tokens in encoded]
        scores = await self._score(encoded[0][:shared], branches)
        temperature = (
            self._settings.temperature if request.config.temperature is None else request.config.temperature
        )
        noise = np.random.default_rng(request.config.seed).gumbel(size=len(scores))
        chosen = int(np.argmax(scores + max(temperature, 1e-9) * noise))  # at 0 the noise only breaks ties
        probabilities = np.exp(scores - np.logaddexp.reduce(scores))
        return ModelOutput(
            f"{answers.marker}: {answers.options[chosen]}",
            usage=Usage(shared, len(branches[chosen])),
            probabilities=dict(zip(answers.options, probabilities.tolist(), strict=True)),
            scored=True,
            sent={"temperature": temperature},
        )

    async def _score(self, prefix: list[int], branches: Sequence[tuple[int, ...]]) -> NDArray[np.float64]:
        """The log-probability of each branch after the prefix.

        A token that the server does not list gets the probability of the least likely listed one. If a
        branch is the start of another, as 1 is of 12, the mass that continues is not counted for it.
        """
        rows: dict[tuple[int, ...], dict[int, float]] = {}
        # The server lists nothing if the token that it draws is part of a character. The bias is not listed.
        one_letter = {"n_predict": 1, "n_probs": _TOP_LOGPROBS, "logit_bias": [["a", 100]]}

        async def logprob(path: tuple[int, ...], token: int) -> float:
            if path not in rows:
                reply = await self._post("/completion", prompt=[*prefix, *path], **one_letter)
                listed = reply["completion_probabilities"][0]["top_logprobs"]
                rows[path] = {entry["id"]: entry["logprob"] for entry in listed}
            return rows[path].get(token, min(rows[path].values()))

        firsts = [await logprob((), branch[0]) for branch in branches]
        scores = np.full(len(branches), -np.inf)
        for index in np.argsort(firsts)[::-1]:
            branch, score = branches[index], firsts[index]
            for at in range(1, len(branch)):
                if score - scores.max() > _NEGLIGIBLE:
                    score += await logprob(branch[:at], branch[at])
            size = len(branch)
            continuations = {
                other[size] for other in branches if len(other) > size and other[:size] == branch
            }
            continuing_mass = sum([math.exp(await logprob(branch, token)) for token in continuations])
            scores[index] = score + math.log(max(1 - continuing_mass, 1e-9))
        return scores

    async def _post(self, path: str, **body: object) -> Json:
        self._session = self._session or aiohttp.ClientSession(
            headers={"authorization": f"Bearer {self._server.key}"},
            timeout=aiohttp.ClientTimeout(),
            connector=aiohttp.TCPConnector(force_close=True),
        )
        async with self._session.post(self._server.url + path, json=body) as response:
            reply: Json = await response.json()
        if error := obj(reply.get("error")):
            detail = one_line(error.get("message"), 160)
            if error.get("type") == "exceed_context_size_error":
                raise overflow_error(detail, LONGER_CONTEXT_ADVICE)
            raise InputError(f"llama.cpp refused a request ({detail}). Try --set mode=generate.")
        return reply
