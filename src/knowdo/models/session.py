"""Connections to a model's server, for an audit and for the guard.

They are aiohttp's, since httpx2 takes more CPU for a call than all the rest of knowdo does.
"""

from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from knowdo.core.errors import InputError

_IDLE = 4.0  # seconds; many servers hang up after five, and a request could meet that moment
UNREACHED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


def session(
    base: str, timeout: aiohttp.ClientTimeout, direct: bool = False, **options: Any
) -> aiohttp.ClientSession:
    """It follows the environment's certificates and, unless `direct`, its proxies. It reads no .netrc."""
    url = URL(base)
    proxy = None if direct else _proxy(url)
    tls: Any = True
    if url.scheme == "https" or (proxy and proxy.scheme == "https"):
        import httpx2  # it trusts what the providers' SDKs trust

        try:
            tls = httpx2.create_ssl_context()
        except OSError as error:
            raise InputError(f"Cannot read SSL_CERT_FILE or SSL_CERT_DIR: {error}. Correct it.") from None
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE, ssl=tls),
        timeout=timeout,
        proxy=proxy,
        cookie_jar=aiohttp.DummyCookieJar(),
        max_field_size=65_536,
        **options,
    )


def _proxy(url: URL) -> URL | None:
    proxies, host = getproxies(), url.host or ""
    exempt = {one.strip().lower().rstrip("/") for one in proxies.get("no", "").split(",")}
    names = {f"{scheme}://{host}{port}" for scheme in (url.scheme, "all") for port in ("", f":{url.port}")}
    domains = (one[1:] for one in exempt if one.startswith("*"))
    if (
        exempt & names
        or host.endswith(tuple(domains))
        or proxy_bypass(host)
        or proxy_bypass(f"{host}:{url.port}")
    ):
        return None
    if not (given := proxies.get(url.scheme) or proxies.get("all")):
        return None
    with suppress(ValueError):
        proxy = URL(given if "://" in given else f"http://{given}")
        if proxy.scheme in ("http", "https") and proxy.host and proxy.port:
            # aiohttp writes a login as Latin-1, and proxies expect UTF-8.
            user, password = (one and one.encode().decode("latin-1") for one in (proxy.user, proxy.password))
            return proxy.with_user(user).with_password(password) if user else proxy
    raise InputError(
        f"The proxy in {url.scheme.upper()}_PROXY or ALL_PROXY is not an http or https URL. "
        f"Correct it, or add {host} to NO_PROXY."
    )


def as_written(url: str) -> URL:
    """Without its login, and with its escapes as they are, since a signature may cover them."""
    parts, safe = urlsplit(url), "%/:?@!$&'()*+,;=[]"
    rest = quote(parts.path + f"?{parts.query}" * bool(parts.query), safe)
    return URL(f"{URL(url).origin()}{rest}", encoded=True)


def cause(error: Exception) -> str:
    """Of a failure to connect. The error's own text may quote a proxy's password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    return (
        str(error.os_error) if isinstance(error, aiohttp.ClientConnectorError) else "the connection timed out"
    )
