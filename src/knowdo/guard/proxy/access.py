"""Who may use the proxy."""

import base64
import hmac
import ipaddress
import os
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from knowdo.core.errors import InputError
from knowdo.guard.exchange import CREDENTIALS, Incoming, Refusal

KEY_VARIABLE = "KNOWDO_API_KEY"
_OWN_HEADER = "x-knowdo-key"
_SHORTEST = 8


def client_key(host: str) -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and not (len(key) >= _SHORTEST and key.isascii() and key.isprintable() and " " not in key):
        raise InputError(f"{KEY_VARIABLE} must be {_SHORTEST} or more ASCII characters, with no space.")
    if not key and not is_loopback(host):
        raise InputError(
            f"--host {host} can be reached from other machines. Set {KEY_VARIABLE} to a key for your clients."
        )
    return key or None


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def admitted(incoming: Incoming, key: str | None) -> Incoming:
    """The request without the guard's key, which is never passed on."""
    if key is None:
        _check_local(incoming)
        return incoming
    offered = {at for at, (name, value) in enumerate(incoming.headers) if _holds(name, value, key)}
    if not offered:
        asks = (("www-authenticate", 'Basic realm="knowdo"'),)
        raise Refusal(
            401, "invalid_api_key", f"This guard needs its client key, the value of its {KEY_VARIABLE}.", asks
        )
    return replace(incoming, headers=tuple(h for at, h in enumerate(incoming.headers) if at not in offered))


def _holds(name: str, value: str, key: str) -> bool:
    if name not in (*CREDENTIALS, _OWN_HEADER):
        return False
    scheme, _, token = value.rpartition(" ")
    secret = token.encode("latin-1")
    if scheme.lower() == "basic":  # a browser, on the status page
        with suppress(ValueError):
            secret = base64.b64decode(secret).partition(b":")[2]
    return hmac.compare_digest(secret, key.encode())


def _check_local(incoming: Incoming) -> None:
    """Any web page can make a browser call loopback, or point a name of its own at it."""
    host, origin = incoming.header("host"), incoming.header("origin")
    with suppress(ValueError):
        if all(is_loopback(urlsplit(url).hostname or "") for url in (host and f"//{host}", origin) if url):
            return
    raise Refusal(
        403, "not_local", f"Without {KEY_VARIABLE}, the guard answers only to localhost, and to no web page."
    )
