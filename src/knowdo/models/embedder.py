"""A sentence encoder on the CPU. torch is imported when one is first loaded."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knowdo.core.errors import InputError, one_line
from knowdo.core.extras import require
from knowdo.data.files import expand_user
from knowdo.stats.intervals import Floats

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

_MAX_TOKENS = 256
_CHECK_TEXT = "What is 17% of today's price of a ticket from Zürich to Oslo?"
_CHECK_SIZE = 16
_CHECK_TOLERANCE = 1e-3  # CPUs and library versions differ by about 1e-6
_LOADING = threading.Lock()


class Embedder:
    """A text encoder, with a check value by which a stored gate recognises it."""

    def __init__(self, tokenizer: Any, network: Any) -> None:
        self._tokenizer, self._network = tokenizer, network
        self._lock = threading.Lock()  # a fast tokenizer cannot be shared between threads
        positions = getattr(network.config, "max_position_embeddings", _MAX_TOKENS)
        self._half_window = min(_MAX_TOKENS, tokenizer.model_max_length, positions) // 2
        pooled = self.states(_CHECK_TEXT)[0].mean(axis=0)
        self.width = len(pooled)
        self.check = tuple(round(float(x), 5) for x in normalize(pooled)[:_CHECK_SIZE])
        """The start of one fixed sentence's embedding, which other weights or another tokenizer change."""

    def matches(self, width: int, check: tuple[float, ...]) -> bool:
        """Whether this is the encoder that has this width and check value."""
        if (width, len(check)) != (self.width, len(self.check)):
            return False
        return bool(np.allclose(check, self.check, rtol=0, atol=_CHECK_TOLERANCE))

    def states(self, text: str) -> tuple[Floats, NDArray[np.bool_]]:
        """Return each token's vector, and a mask that is False for special tokens.

        A text that is too long loses its middle.
        """
        import torch

        text = text.encode(errors="replace").decode()
        with self._lock, torch.inference_mode():
            encoded = self._tokenizer(text, return_special_tokens_mask=True, verbose=False)
            ids, special = (self._truncate(encoded[key]) for key in ("input_ids", "special_tokens_mask"))
            if not ids:
                return np.zeros((1, self.width)), np.zeros(1, dtype=bool)
            states = self._network(input_ids=torch.tensor([ids])).last_hidden_state[0]
        return states.numpy().astype(float), np.array(special) == 0

    def _truncate(self, row: list[int]) -> list[int]:
        return (
            row if len(row) <= 2 * self._half_window else row[: self._half_window] + row[-self._half_window :]
        )


def normalize(vectors: Floats) -> Floats:
    """Return the vectors scaled to length 1."""
    scaled: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled


def resolve_name(name: str) -> str:
    """Return a folder's absolute path, or a Hugging Face name unchanged."""
    folder = expand_user(name)
    try:
        if name and folder.is_dir():
            return str(folder.resolve())
    except OSError:
        pass
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"There is no folder {one_line(folder)} for the embedder. Check the path.")
    return name


def load_embedder(name: str) -> Embedder:
    """Return the encoder with this name. It is loaded once for each process."""
    with _LOADING:
        return _load(name)


@cache
def _load(name: str) -> Embedder:
    require("local", "An embedder")
    source = resolve_name(name)
    import torch
    import transformers

    try:
        with quiet_transformers(transformers.logging):
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            loaded: Any = transformers.AutoModel.from_pretrained(
                source,
                dtype=torch.float32,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
        network, report = loaded
        # transformers would fill them with random numbers. The pooler is never used.
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise ValueError(f"the checkpoint lacks weights such as {min(missing)}")
        return Embedder(tokenizer, network.eval())
    except Exception as error:
        raise InputError(
            f"Cannot load the embedder {name!r} ({one_line(error, 160)}). "
            "Check that the name is a text encoder with safetensors weights."
        ) from None


@contextmanager
def quiet_transformers(logging: Any) -> Iterator[None]:
    """Silence the warnings and progress bars of `transformers.logging` within the block."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
