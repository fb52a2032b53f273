"""Finding a GGUF file, and starting and stopping the server that runs it."""

import hashlib
import json
import secrets
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import httpx2

from knowdo.core.calls import Json
from knowdo.core.errors import InputError, one_line
from knowdo.files.paths import expanded
from knowdo.models.settings import GgufSettings

_SAMPLES, _SAMPLE_BYTES = 256, 4096


def find_file(name: str) -> Path:
    """The file at a path, or else OWNER/REPOSITORY/FILE.gguf of Hugging Face, which is downloaded."""
    path, parts = expanded(name), name.split("/", 2)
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


class Server:
    """A running llama.cpp server. Only its random key opens it, and it ends with this process."""

    def __init__(self, path: Path, settings: GgufSettings, template: str = "") -> None:
        """`template` replaces the chat template in the file."""
        self.key = secrets.token_urlsafe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("serve.py"))],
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
            raise InputError(f"llama.cpp cannot load {path} ({self.complaint()}).")
        headers = {"authorization": f"Bearer {self.key}"}
        self.properties: Json = httpx2.get(
            f"{self.url}/props", headers=headers, trust_env=False, timeout=60
        ).json()

    @property
    def has_ended(self) -> bool:
        """Whether the process is gone."""
        return self._process.poll() is not None

    def complaint(self) -> str:
        """The first error in the server's log, or else how it ended."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        errors = [line.partition(" E ")[2] for line in lines if " E " in line]
        return one_line(errors[0], 200) if errors else f"it ended with status {self._process.returncode}"


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()
