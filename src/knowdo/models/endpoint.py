"""Works out the URL of a model's API, and which API key may be sent to it."""

import os
import re
from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from yarl import URL

from knowdo.core.errors import InputError
from knowdo.providers import anthropic, chat, ollama, responses
from knowdo.providers.common import WireFormat

_FORMATS = {
    "openai": chat.FORMAT,
    "responses": responses.FORMAT,
    "anthropic": anthropic.FORMAT,
    "ollama": ollama.FORMAT,
}
_DEFAULT_URLS = {"OPENAI": "https://api.openai.com/v1", "ANTHROPIC": "https://api.anthropic.com"}
_KEY_VARIABLES = {
    "api.openai.com": "OPENAI_API_KEY",
    "api.anthropic.com": "ANTHROPIC_API_KEY",
    "ollama.com": "OLLAMA_API_KEY",
    "openrouter.ai": "OPENROUTER_API_KEY",
    "generativelanguage.googleapis.com": "GEMINI_API_KEY",
}
NO_KEY_ADVICE = (
    "No key was sent. Name the variable that holds this server's key with --set key_variable=NAME_API_KEY, "
    "or with judge.key_variable for a judge"
)


@dataclass(frozen=True)
class Endpoint:
    """A server's address, its wire format and its API key."""

    wire: WireFormat
    host: str
    shown: str
    """The URL without any password or query, for messages and for the run."""
    key_name: str | None
    url: str = field(repr=False)
    key: str | None = field(repr=False)
    direct: bool = False
    """knowdo started this server itself, so no proxy is used."""

    @property
    def is_hosted(self) -> bool:
        """Whether it is a provider's own API."""
        return _provider_key_variable(self.host) is not None


def resolve_endpoint(kind: str, base_url: str | None, key_variable: str | None = None) -> Endpoint:
    """Return the endpoint for a kind of model, at `base_url` or else at the provider's default address."""
    vendor, wire = "OPENAI" if kind == "responses" else kind.upper(), _FORMATS[kind]
    given = (base_url or _default_url(vendor)).strip()
    try:
        parts = urlsplit(given)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in given:
            raise ValueError
        URL(given)
    except ValueError:
        raise InputError("--base-url is not a URL. Write it like http://localhost:8000/v1.") from None
    path = parts.path.rstrip("/").removesuffix(wire.path)
    if kind == "anthropic" and not path.endswith("/v1"):
        path += "/v1"
    if kind == "ollama":
        path = path.removesuffix("/v1").removesuffix("/api")
    parts = parts._replace(path=path + wire.path, fragment="")
    host = parts.hostname or ""

    name, key = key_for(given, key_variable)
    return Endpoint(wire, host, without_secrets(parts.geturl()), name, parts.geturl(), key)


def key_for(url: str, key_variable: str | None) -> tuple[str | None, str | None]:
    """Return the name of the environment variable that holds the key for this URL, and the key.

    A provider's key is sent only to that provider's host, over TLS. Any other host gets a key only if
    `key_variable` names one.
    """
    parts = urlsplit(url)
    name = key_variable or (_provider_key_variable(parts.hostname or "") if parts.scheme == "https" else None)
    if name is None or name == "none":
        return None, None
    if not (key := os.environ.get(name, "").strip()):
        other = "drop the setting key_variable" if key_variable else "name a local server with --base-url"
        raise InputError(f"{name} is not set. Export it, or {other}.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{name} holds a character that no key has. Paste it again.")
    return name, key


def _provider_key_variable(host: str) -> str | None:
    """The key variable of a provider's own host. Regional hosts, such as eu.api.openai.com, count too."""
    return _KEY_VARIABLES.get("api.openai.com" if host.endswith(".api.openai.com") else host)


def _default_url(vendor: str) -> str:
    if vendor != "OLLAMA":
        return os.environ.get(f"{vendor}_BASE_URL") or _DEFAULT_URLS[vendor]
    # As Ollama reads it: the scheme and the port may be left out.
    host = os.environ.get("OLLAMA_HOST", "").strip()
    if "://" in host:
        return host
    name, port = re.fullmatch(r"(.*?)(?::(\d+))?/?", host, re.S).groups()  # type: ignore[union-attr]
    return f"http://{'127.0.0.1' if name in ('', '0.0.0.0') else name}:{port or 11434}"


def basic_auth_header(url: str) -> str | None:
    """The authorization header for a URL that holds a user and a password."""
    parts = urlsplit(url)
    password = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()
    return f"Basic {b64encode(password).decode()}" if "@" in parts.netloc else None


def secrets_in(url: str) -> list[str]:
    """Return a URL's password and query values, as written and decoded, since errors may quote them."""
    parts = urlsplit(url)
    written = [parts.password or "", *(pair.partition("=")[2] for pair in parts.query.split("&"))]
    return [*written, *map(unquote, written)]


def without_secrets(url: str) -> str:
    """Return the URL without its login and its query."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
