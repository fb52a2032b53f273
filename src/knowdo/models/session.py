"""Connections to a model's server, for an audit and for the guard.

They are aiohttp's, since httpx2 takes more CPU for a call than all the rest of knowdo does.
"""

from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

_IDLE = 4.0  # seconds; many servers hang up after five, and a request could meet that moment
UNREACHED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


def session(base: str, timeout: aiohttp.ClientTimeout, **options: Any) -> aiohttp.ClientSession:
    """It follows the environment's proxies and certificates, and reads no .netrc."""
    url, proxies = URL(base), getproxies()
    proxy = None if proxy_bypass(url.host or "") else proxies.get(url.scheme) or proxies.get("all")
    tls: Any = True
    if url.scheme == "https" or proxy:
        import httpx2  # it trusts what the providers' SDKs trust

        tls = httpx2.create_ssl_context()
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE, ssl=tls),
        timeout=timeout,
        proxy=proxy and (proxy if "://" in proxy else f"http://{proxy}"),
        cookie_jar=aiohttp.DummyCookieJar(),
        max_field_size=65_536,
        **options,
    )


def cause(error: Exception) -> str:
    """Of a failure to connect. The error's own text may quote a proxy's password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    return (
        str(error.os_error) if isinstance(error, aiohttp.ClientConnectorError) else "the connection timed out"
    )
