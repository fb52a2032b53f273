"""What a path asks for, under OpenAI's, Anthropic's or Azure's spelling, and where it lies upstream."""

import re
from dataclasses import replace
from urllib.parse import unquote

from knowdo.guard.exchange import Incoming
from knowdo.wire.dialects import anthropic, chat, responses
from knowdo.wire.dialects.base import Dialect

DIALECTS = {f"/v1{one.format.path}": one for one in (chat.DIALECT, responses.DIALECT, anthropic.DIALECT)}

_ROOT = re.compile(r"/openai(?:/v1)?(?=/)|(?=/deployments/)")
_DEPLOYMENT = re.compile(r"(?:/openai)?/deployments/([^/]+)")
# Any other route may be one by which an agent decides, including one that is not yet invented.
_NO_DECISION = re.compile(
    r"/(?:embeddings|moderations|rerank|(?:de)?tokenize|count_tokens|input_tokens|cancel)$"
    r"|^/v1(?:/openai)?(?:/deployments/[^/]+)?"
    r"/(?:files|uploads|audio|images|videos|vector_stores|fine_tuning|conversations)(?:/|$)"
)


def rooted(incoming: Incoming) -> Incoming:
    """With /v1 in place of the root that an Azure client uses."""
    if not (root := _ROOT.match(incoming.path)):
        return incoming
    return replace(incoming, path=f"/v1{incoming.path[root.end() :]}", root=root[0])


def dialect_of(path: str) -> Dialect | None:
    """Whatever stands before the route, such as a deployment. A thread's messages are another matter."""
    if path.endswith(anthropic.DIALECT.format.path) and "/threads/" in path:
        return None
    return next((one for one in DIALECTS.values() if path.endswith(one.format.path)), None)


def deployment_in(path: str) -> str:
    return unquote(found[1]) if (found := _DEPLOYMENT.search(path)) else ""


def may_decide(incoming: Incoming) -> bool:
    """Whether a request in none of the guard's protocols may make a model answer or act."""
    return incoming.method == "POST" and not _NO_DECISION.search(incoming.path)


def upstream_path(base: str, incoming: Incoming) -> str:
    """`base` is the path of the upstream's URL. If it has none, the client's own root is used."""
    rest = incoming.path.removeprefix("/v1")
    if deployed := _DEPLOYMENT.match(rest):
        if _DEPLOYMENT.search(base):
            return base + rest[deployed.end() :]
        if not base or base.endswith(("/openai", "/openai/v1")):
            return (base.removesuffix("/v1") or "/openai") + rest.removeprefix("/openai")
    if not base:
        return incoming.root + rest
    # Anthropic's clients add the /v1 themselves, as Azure's may, so those base URLs are written without.
    versioned = rest.startswith("/messages") or (incoming.root == "/openai/v1" and base.endswith("/openai"))
    return base + "/v1" * (versioned and not base.endswith("/v1")) + rest
