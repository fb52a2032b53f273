"""The steps of a worked solution."""

import re

SOURCE = "Source:"
"""Starts the line in which a remedy cites a document. It is no part of the answer."""

_SENTENCE_END = re.compile(
    r"(?<=\S[.!?])(?<!^\d\.)(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr)\.)(?<!\bMrs\.)[ \t]+(?=[A-Z])"
)


def steps_of(text: str, most: int | None = None) -> tuple[str, ...]:
    """Its lines, or the sentences of a lone line. Beyond `most`, neighbours are joined."""
    steps = [line.strip() for line in text.splitlines() if re.search(r"[^\W_]", line)]
    steps = _SENTENCE_END.split(steps[0]) if len(steps) == 1 else steps
    count = min(len(steps), most or len(steps))
    return tuple(
        "\n".join(steps[len(steps) * at // count : len(steps) * (at + 1) // count]) for at in range(count)
    )
