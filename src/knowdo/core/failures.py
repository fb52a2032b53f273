"""Telling from a tool's result that the call failed."""

import re

_HEAD = 400  # characters
_OPENS_AS_ERROR = re.compile(
    r"[\s\"'*\[(<]{0,8}(?:"
    r"(?:(?:tool|api|http|validation|internal|server|execution|tool_use)[ _]){0,2}"
    r"(?:error|exception|fatal|failed|failure)(?!: 0\b)"
    r"(?: ?[:!>\]]| -|\.?\s*$| \(?[45]\d\d\b| code\b"
    r"| (?:executing|calling|invoking|running|while|occurred)\b)"
    r"|(?-i:(?:\w{1,30}\.){0,4}[A-Z]\w{1,40}(?:Error|Exception))[:(]"
    r"|traceback \(most recent call last\)"
    r"|an? (?:unexpected |internal |unknown )?(?:error|exception) (?:has )?occurred"
    r"|(?:could not|couldn't|failed to|unable to) (?-i:[a-z])"
    r"|invalid (?:action|argument|parameter|input|request|tool)s?\b"
    r"|(?:permission|access) denied(?:[:.]|\s*$)|(?:command|request) (?:failed|timed out)"
    r"|(?:http(?:/[\d.]{1,3})? )?[45]\d\d (?:bad |unauthorized|forbidden|not found"
    r"|too many|internal|service un)"
    r")",
    re.I,
)
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[{}\[\]]""")
_FIELD_OF_FAILURE = re.compile(
    r"""["'](?:(?:errors?|error_?message)["']\s*:\s*"""
    r"""(?:true|["'](?!["']|(?:none|null|ok|false|no errors?|0)["'])|\{\s*["']|\[\s*["'{])"""
    r"""|(?:success|ok)["']\s*:\s*false|is_?error["']\s*:\s*true"""
    r"""|status["']\s*:\s*["']error["'])""",
    re.I,
)


def reads_as_error(result: str) -> bool:
    head = result[:_HEAD].lstrip()
    return _object_of_failure(head) if head.startswith("{") else bool(_OPENS_AS_ERROR.match(head))


def _object_of_failure(head: str) -> bool:
    """Only the outermost fields count: inner ones describe the data that was asked for."""
    if not _FIELD_OF_FAILURE.search(head):
        return False
    depth = 0
    for token in _TOKEN.finditer(head):
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth == 1 and _FIELD_OF_FAILURE.match(head, token.start()):
            return True
    return False
