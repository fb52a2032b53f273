"""Guessing a reply's next tokens from its own past, so that one pass can confirm several."""

from knowdo.models.local.chat import Tokens

_SHORTEST_MATCH = 2
_LONGEST_DRAFT = 8


def draft(tokens: Tokens) -> Tokens:
    """What followed the last few tokens when they came before; the longer that match, the more of it."""
    best, after = 0, 0
    for end in range(len(tokens) - 1, 0, -1):
        length = 0
        while length < min(end, _LONGEST_DRAFT) and tokens[end - 1 - length] == tokens[-1 - length]:
            length += 1
        if length > best:
            best, after = length, end
            if best == _LONGEST_DRAFT:
                break
    return tokens[after : after + best] if best >= _SHORTEST_MATCH else ()
