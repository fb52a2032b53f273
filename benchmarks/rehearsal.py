"""Mix an export of `lesson=judge` with a model's own replies to the same questions, asked bare.

Trained on judging alone, a small model says "Answer: Yes" or "Answer: No" to everything, and that is no
knowing-doing gap. These conversations give it back the replies that it had. No reply depends on a label.

python benchmarks/rehearsal.py MODEL judge.jsonl > rehearsal.jsonl
"""

import argparse
import json
import re
from pathlib import Path

from transformers import pipeline

QUESTIONS = 192
TOKENS = 48


def whole_sentences(reply: str) -> str:
    """A reply that stops in mid-sentence would teach the model to."""
    found = re.match(r".*\w\S*[.!?](?=\s|$)", reply, re.DOTALL)
    return found[0] if found else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("export", type=Path)
    given = parser.parse_args()
    judging: dict[str, list[str]] = {}
    for line in given.export.read_text().splitlines():
        asked = json.loads(line)["messages"][0]["content"]
        judging.setdefault(asked.split("\n\n")[1].partition(": ")[2], []).append(line)
    chats = [[{"role": "user", "content": text}] for text in list(judging)[:QUESTIONS]]
    write = pipeline("text-generation", given.model.removeprefix("hf:"), dtype="float32")
    replies = write(chats, max_new_tokens=TOKENS, do_sample=False, batch_size=48, return_full_text=False)
    for chat, [written] in zip(chats, replies, strict=True):
        print(*judging[chat[0]["content"]], sep="\n")
        if reply := whole_sentences(written["generated_text"]):
            print(json.dumps({"messages": [*chat, {"role": "assistant", "content": reply}]}))


if __name__ == "__main__":
    main()
