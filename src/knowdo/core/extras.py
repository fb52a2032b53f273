"""Checking that the optional dependencies of a feature are installed."""

from importlib.util import find_spec

from knowdo.core.errors import InputError

_MODULES = {
    "local": ("torch", "transformers"),
    "gguf": ("xllamacpp", "huggingface_hub"),
    "serve": ("uvicorn", "prometheus_client"),
    "postgres": ("psycopg", "greenlet"),
    "otel": ("opentelemetry",),
    "ray": ("ray",),
    "inspect": ("inspect_ai",),
    "pandas": ("pandas",),
    "parquet": ("pyarrow",),
}


def installed(extra: str) -> bool:
    """Whether every module of this extra can be imported."""
    return all(map(find_spec, _MODULES[extra]))


def require(extra: str, what: str, *modules: str) -> None:
    """Raise an InputError that names the extra to install, unless the feature `what` can run.

    Pass `modules` if the feature needs only some of the extra's.
    """
    if not all(map(find_spec, modules or _MODULES[extra])):
        raise InputError(f'{what} needs the {extra} extra. Run: pip install "knowdo[{extra}]"')
