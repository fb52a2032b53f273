"""HTTP to the upstream, bytes in and bytes out."""

from collections.abc import AsyncGenerator
from functools import partial

import aiohttp
from yarl import URL

from knowdo.guard.exchange import Answer, Headers, Refusal, Stream
from knowdo.models.secrets import redact
from knowdo.models.session import UNREACHED, cause, session

_HOP = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "upgrade"),
    *("transfer-encoding", "content-length"),
}
_NOT_SENT = frozenset({*_HOP, "host", "expect", "accept-encoding"})
_NOT_RETURNED = frozenset({*_HOP, "content-encoding", "alt-svc"})
_PLAIN = ("accept-encoding", "identity")  # a compressor would hold a stream's events back
_FAILURES = (aiohttp.ClientError, TimeoutError)


class Client:
    def __init__(self, base: str, timeout: float) -> None:
        self._session = session(
            base,
            aiohttp.ClientTimeout(sock_connect=min(timeout, 10), sock_read=timeout),
            skip_auto_headers=("accept", "content-type", "user-agent"),
        )

    async def send(self, method: str, url: str, headers: Headers, body: bytes) -> Answer:
        """The answer's body is a Stream."""
        # aiohttp writes headers as UTF-8.
        sent = [(n, v.encode("latin-1").decode(errors="replace")) for n, v in headers if n not in _NOT_SENT]
        try:
            response = await self._session.request(
                method,
                URL(url, encoded=True),
                headers=[*sent, _PLAIN],
                data=body or None,
                allow_redirects=False,
            )
        except _FAILURES as error:
            raise _refusal(error) from None
        except ValueError:  # its message would quote the header
            raise Refusal(400, "invalid_header", "A header of the request cannot be passed on.") from None
        returned = tuple(
            (name, value.decode("latin-1"))
            for raw, value in response.raw_headers
            if (name := raw.decode("latin-1").lower()) not in _NOT_RETURNED
        )
        return Answer(response.status, returned, Stream(_chunks(response), partial(_release, response)))

    async def close(self) -> None:
        await self._session.close()


async def _chunks(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    try:
        while chunk := await response.content.readany():
            yield chunk
    except _FAILURES as error:
        raise _refusal(error) from None


async def _release(response: aiohttp.ClientResponse) -> None:
    """A connection whose reply was read to its end has already gone back to the pool."""
    response.close()


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, UNREACHED):
        return Refusal(
            502, "upstream_unreachable", redact(f"The guard cannot reach its upstream: {cause(error)}.")
        )
    if isinstance(error, TimeoutError):
        return Refusal(504, "upstream_timeout", "The upstream was silent for longer than upstream_timeout.")
    return Refusal(502, "upstream_broke", "The upstream broke off before its reply was whole.")
