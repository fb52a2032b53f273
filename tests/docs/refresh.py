"""Runs the examples of the named pages, and pastes their output into the `text` block after each.

    python -m tests.docs.refresh README.md docs/tutorial.md

Local models really run. A command that needs a hosted model is left out, along with its output.
If the pasted output ends with a line of three dots, the new one is cut to as many paragraphs.
"""

import io
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.docs.pages import GUARD, ROOT, blocks, commands

HOSTED = re.compile(r"\bMODEL\b|\b(openai|responses|anthropic|ollama|inspect):|--upstream")


def outputs(page: Path, stack: ExitStack) -> list[tuple[slice, str]]:
    """Runs the page up to its last pasted output, and returns each output with its place."""
    from guarding import Proxy

    examples = [block for block in blocks(page) if block.language in ("sh", "python", "toml")]
    while examples and not examples[-1].output:
        examples.pop()
    found, variables, names, guard = [], {}, {}, None
    for block in examples:
        said = None
        if block.file:
            Path(block.file).write_text(block.code, encoding="utf-8")
        elif block.language == "python":
            with redirect_stdout(io.StringIO()) as printed:
                exec(block.code.replace(GUARD, guard.root) if GUARD in block.code else block.code, names)
            said = printed.getvalue()
        elif block.language == "sh":
            for program, *words in commands(block.code, variables):
                said = None
                if program != "knowdo" or (needs_a_host(words) and "--dry-run" not in words):
                    continue
                if words[0] == "serve":
                    guard = stack.enter_context(Proxy(*words[1:]))
                else:
                    said = knowdo(words)
        if block.output and said is not None:
            found.append((block.output, said))
    return found


def needs_a_host(words: list[str]) -> bool:
    configs = [Path(words[at + 1]).read_text() for at, word in enumerate(words) if word == "--config"]
    return any(HOSTED.search(text) for text in (*words, *configs))


def knowdo(words: list[str]) -> str:
    env = os.environ | {"COLUMNS": "104"}
    done = subprocess.run([sys.executable, "-m", "knowdo", *words], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"knowdo {' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def trimmed(new: str, old: str) -> str:
    new = "\n".join(line.rstrip() for line in new.strip().splitlines())
    if not old.endswith("\n...\n"):
        return f"{new}\n"
    return "\n\n".join(new.split("\n\n")[: old.count("\n\n") + 1]) + "\n...\n"


def refresh(page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    with TemporaryDirectory() as folder, chdir(folder), ExitStack() as stack:
        shutil.copytree(ROOT / "examples", "examples")
        for place, said in reversed(outputs(page, stack)):
            text = text[: place.start] + trimmed(said, text[place]) + text[place.stop :]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    sys.path.append(str(ROOT / "tests" / "support"))
    for name in sys.argv[1:]:
        refresh(Path(name).resolve())
