"""How many tokens a model's replies get, which grows when the model turns out to need more."""

from collections.abc import Collection
from dataclasses import replace

from knowdo.core.calls import Json, Reply, Request
from knowdo.runs.store import Store

THINKER_TOKENS = 4096
MOST_TOKENS = 16_384
GROWTH = 4
_NAME = "{} room"
_SHORT = 64  # tokens; an empty reply under a lower limit is no sign of hidden thinking


def stored_room(store: Store, role: str) -> Json:
    """The `tokens` and `thinks` of a model whose room has grown; otherwise empty."""
    return {} if store.is_empty() else store.get(_NAME.format(role)) or {}


def shows_thinking(reply: Reply) -> bool:
    """Whether the model thought, in words or only by the count of its reasoning tokens."""
    return bool(reply.reasoning or (reply.usage and reply.usage.reasoning))


def cut_while_thinking(request: Request, reply: Reply) -> bool:
    """Whether the limit ended a reply that held thinking. Some APIs hide it all, and send nothing."""
    empty = reply.raw is not None and not (reply.text or reply.tool_calls)
    hidden = empty and (request.max_tokens or _SHORT) >= _SHORT
    return reply.finish == "length" and (shows_thinking(reply) or hidden)


class Room:
    """The token limit of one model in one run. Knowing, doing and the calls of remedies all share it.

    A limit that the user set is never changed. Any other is raised for a model that thinks.
    """

    def __init__(self, store: Store, role: str, default: int | None, fixed: Collection[int | None]) -> None:
        """`default` is the model's own limit, if it takes one. `fixed` are the limits that the user set."""
        self._store, self._name = store, _NAME.format(role)
        self._default, self._fixed, self._most = default or 0, set(fixed) - {None}, MOST_TOKENS
        stored = stored_room(store, role)
        self.tokens: int = stored.get("tokens", self._default)
        self.thinks: bool = stored.get("thinks", False)

    def is_fixed(self, request: Request) -> bool:
        """Whether the request's limit is not ours to change."""
        return not self._default or request.max_tokens in self._fixed

    def limit(self, max_tokens: int | None) -> int:
        """The limit in force for a request that carries this one."""
        return max_tokens or self._default

    def fit(self, request: Request) -> Request:
        """The request with the room that this model has been found to need."""
        if self.is_fixed(request) or self.tokens == self._default or (request.max_tokens and not self.thinks):
            return request
        return replace(request, max_tokens=max(self.tokens, request.max_tokens or 0))

    def learn(self, request: Request, sent: Request, reply: Reply) -> bool:
        """Note the reply to `request`, as it was `sent`. True if it was cut and there is now more room."""
        if self.is_fixed(request):
            return False
        had = self.limit(sent.max_tokens)
        if cut := cut_while_thinking(sent, reply):
            self.grow(max(GROWTH * had, THINKER_TOKENS), thinks=True)
        elif shows_thinking(reply):
            self.grow(THINKER_TOKENS, thinks=True)
        return cut and self.limit(self.fit(request).max_tokens) > had

    def grow(self, tokens: int, thinks: bool = False) -> None:
        """Give every later reply at least this room."""
        self._set(min(max(self.tokens, tokens), self._most), self.thinks or thinks)

    def needed(self, request: Request, tokens: int | None) -> None:
        """A stored reply to this request had this limit and needed it, so new replies get it too."""
        if tokens and not self.is_fixed(request):
            self.grow(tokens)

    def shrink(self, request: Request, sent: Request) -> bool:
        """Take back room that did not fit the context window beside the prompt. False if none was added."""
        had = self.limit(sent.max_tokens)
        if had <= self.limit(request.max_tokens):
            return False
        self._most = min(self._most, max(had * 3 // 4, self._default))
        self._set(min(self.tokens, self._most), self.thinks)
        return self.limit(self.fit(request).max_tokens) < had

    def _set(self, tokens: int, thinks: bool) -> None:
        if (tokens, thinks) != (self.tokens, self.thinks):
            self.tokens, self.thinks = tokens, thinks
            self._store.put(self._name, {"tokens": tokens, "thinks": thinks})
