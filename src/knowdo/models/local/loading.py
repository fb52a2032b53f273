"""Loads a tokenizer and weights, and picks the device, the precision and the fastest correct backend."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from knowdo.core.errors import InputError, one_line
from knowdo.data.files import expand_user
from knowdo.models.local.backend import Backend, PlainBackend, Query
from knowdo.models.local.chat import Chat, Tokens
from knowdo.models.local.int8 import is_quantised
from knowdo.models.local.linear import prepack_linear_layers, use_float32_head
from knowdo.models.local.packed import PackedBackend, lanes_for

# Past these lengths a model masks or rotates by rules that the packed backend does not apply.
_WINDOW_FIELDS = ("sliding_window", "attention_chunk_size", "original_max_position_embeddings", "floor_scale")
_ATTENTION_ONLY = {"full_attention", "sliding_attention", "chunked_attention"}


def load_chat(name: str) -> Chat:
    """Load the model's tokenizer and chat template."""
    with _loading(name) as source:
        return Chat(transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False))


def load_network(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Load the model's weights, frozen and in evaluation mode."""
    with _loading(name) as source:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        network, report = loaded
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise ValueError(f"the checkpoint lacks weights such as {min(report['missing_keys'])}")
        return network.to(device).eval().requires_grad_(False)


def load_skeleton(name: str) -> Any:
    """Build the network on the meta device, so that no weights are read and no memory is taken."""
    with _loading(name) as source, torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)


@contextmanager
def _loading(name: str) -> Iterator[str]:
    """Yield the folder or name to load from, and turn any failure to load into an InputError."""
    folder = expand_user(name)
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise InputError(f"{folder} holds no config.json. Give the folder that save_pretrained wrote.")
    if not folder.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(f"There is no folder {folder}. Check the path after hf:.")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield str(folder) if folder.is_dir() else name
    except Exception as error:
        raise InputError(
            f"Cannot load hf:{name} ({one_line(error, 160)}). "
            "Check that the name is a causal language model; a gated one needs HF_TOKEN."
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def pick_device(wanted: str) -> torch.device:
    """Return the device that the `device` setting names. Raise InputError if it is not available."""
    if wanted == "auto":
        wanted = (
            "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        )
    try:
        device = torch.device(wanted)
        torch.zeros(1, device=device).cpu()
    except Exception:
        raise InputError(f"Device {wanted!r} is not available here. Use --set device=auto.") from None
    return device


def pick_dtype(wanted: str, device: torch.device) -> torch.dtype:
    """Resolve the `dtype` setting. `auto` is bfloat16 only on hardware for it, since emulation is slow."""
    if wanted == "int8":
        raise InputError("dtype=int8 can run a model but not train it. Use --set dtype=auto.")
    if wanted != "auto":
        dtype: torch.dtype = getattr(torch, wanted)
        return dtype
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        fast = device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.bfloat16 if fast else torch.float32


def context_length(network: Any) -> int:
    """Return the model's context length, which is practically unlimited if its configuration gives none."""
    return getattr(network.config.get_text_config(), "max_position_embeddings", 0) or 2**62


def end_tokens(network: Any, chat: Chat) -> set[int]:
    """Return the ids of all tokens that end a reply."""
    ends = network.generation_config.eos_token_id
    return {chat.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}


def fingerprint(network: Any) -> str:
    """A hash of a sample of every weight, which tells a retrained folder from the one before."""
    digest = hashlib.sha256()
    for weights in network.parameters():
        sample = weights.flatten()[:: max(1, weights.numel() // 251)]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]


def sample_tokens(chat: Chat) -> Tokens:
    """Return a short text's tokens, on which the two backends are compared."""
    return chat.encode("Two roads lead to the harbour, and one is much shorter than the other.")[:24]


def best_backend(network: Any, sample: Tokens, capacity: int) -> Backend:
    """The packed backend if it reproduces the plain one on `sample`, otherwise the plain one."""
    if network.dtype != torch.float32:
        use_float32_head(network)
    if not (max_length := _max_packed_length(network)):
        return PlainBackend(network)
    agrees = _agreement_test(network, sample, max_length)
    swapped = prepack_linear_layers(network)
    if agrees():
        return PackedBackend(network, capacity, max_length, lanes_for(network.device))
    for parent, name, layer in swapped:
        setattr(parent, name, layer.unpacked())
    return PackedBackend(network, capacity, max_length) if swapped and agrees() else PlainBackend(network)


def packing_limit(network: Any, sample: Tokens) -> int:
    """Return the longest sequence that may share a forward pass, or 0 if packing does not work.

    Unlike `best_backend`, this leaves the network unchanged.
    """
    max_length = _max_packed_length(network)
    return max_length if max_length and _agreement_test(network, sample, max_length)() else 0


def _max_packed_length(network: Any) -> int:
    config = network.config.get_text_config()
    if (
        not network.is_backend_compatible()
        or set(getattr(config, "layer_types", None) or ()) - _ATTENTION_ONLY
    ):
        return 0
    rope = getattr(config, "rope_parameters", None) or {}
    windows = [getattr(config, name, None) or rope.get(name) for name in _WINDOW_FIELDS]
    return min((int(window) for window in windows if window), default=2**62)


def _agreement_test(network: Any, sample: Tokens, max_length: int) -> Callable[[], bool]:
    """A test of whether the packed backend gives what the plain one gives now."""
    plain, half = PlainBackend(network), len(sample) // 2
    paths = tuple(sorted({(), sample[:1], sample[:2], sample[-1:]}))
    rounds = [Query(sample[:half]), Query(sample[::-1], paths)], [Query(sample, paths)]
    expected = {query: rows for queries in rounds for query, rows in plain.run(queries).items()}

    def agrees() -> bool:
        packed = PackedBackend(network, 4 * len(sample), max_length)
        try:
            found = {query: rows for queries in rounds for query, rows in packed.run(queries).items()}
        except Exception:
            return False
        rounds_little = network.dtype == torch.float32 and not is_quantised(network)
        tolerance = 1e-3 if rounds_little else 0.25
        return all(
            float((rows.exp() * (rows - found[query]).abs().nan_to_num(torch.inf)).sum(-1).max()) < tolerance
            for query, rows in expected.items()
        )

    return agrees
