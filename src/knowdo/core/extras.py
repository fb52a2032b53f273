"""The optional parts of an installation."""

from importlib.util import find_spec

from knowdo.core.errors import InputError

_MODULES = {
    "local": ("torch", "transformers"),
    "gguf": ("xllamacpp", "huggingface_hub"),
    "serve": ("uvicorn", "prometheus_client"),
    "ray": ("ray",),
    "inspect": ("inspect_ai",),
    "pandas": ("pandas",),
}


def installed(extra: str) -> bool:
    return all(map(find_spec, _MODULES[extra]))


def require(extra: str, what: str, *modules: str) -> None:
    """`modules` are the ones that `what` needs, if it is not all of the extra's."""
    if not all(map(find_spec, modules or _MODULES[extra])):
        raise InputError(f'{what} needs the {extra} extra. Run: pip install "knowdo[{extra}]"')
