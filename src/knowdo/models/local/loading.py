"""Loading a tokenizer and weights, onto the best device and in the best precision."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from knowdo.core.errors import InputError, one_line
from knowdo.data.files import expanded
from knowdo.models.local.chat import Chat


def load_chat(name: str) -> Chat:
    with _loading(name) as source:
        return Chat(transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False))


def load_network(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    with _loading(name) as source:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        network, report = loaded
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise ValueError(f"the checkpoint lacks weights such as {min(report['missing_keys'])}")
        return network.to(device).eval().requires_grad_(False)


def outline(name: str) -> Any:
    """The network's layers, with no weights read and no memory taken."""
    with _loading(name) as source, torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)


@contextmanager
def _loading(name: str) -> Iterator[str]:
    folder = expanded(name)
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
    """Emulated bfloat16 is many times slower than float32, so it needs native instructions."""
    if wanted != "auto":
        dtype: torch.dtype = getattr(torch, wanted)
        return dtype
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has = torch.cpu.get_capabilities()
        fast = device.type == "cpu" and bool(has.get("avx512_bf16") or has.get("amx_bf16"))
    return torch.bfloat16 if fast else torch.float32


def window(network: Any) -> int:
    return getattr(network.config.get_text_config(), "max_position_embeddings", 0) or 2**62


def end_tokens(network: Any, chat: Chat) -> set[int]:
    ends = network.generation_config.eos_token_id
    return {chat.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}


def fingerprint(network: Any) -> str:
    """A hash of a sample of every weight, which tells a retrained folder from the one before."""
    digest = hashlib.sha256()
    for weights in network.parameters():
        sample = weights.flatten()[:: max(1, weights.numel() // 251)]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]
