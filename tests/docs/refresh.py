"""Runs the examples of the named pages, and pastes their output into the `text` block after each.

    python -m tests.docs.refresh README.md docs/tutorial.md

Local models really run, unless you pass `--quick`. A command that needs a hosted model never runs. A command
that reads the run of one that was left out is left out too, and their pasted outputs stay as they are.
If the pasted output ends with a line of three dots, the new one is cut to as many paragraphs.
"""

import argparse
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
LOCAL = re.compile(r"\b(hf|gguf):|^train gate")


def outputs(page: Path, stack: ExitStack, quick: bool) -> list[tuple[slice, str]]:
    """Runs the page up to its last pasted output, and returns each output with its place."""
    from guarding import Proxy

    examples = [block for block in blocks(page) if block.language in ("sh", "python", "toml")]
    while examples and not examples[-1].output:
        examples.pop()
    found, variables, names, guard = [], {}, {}, None
    missing: set[str] = set()
    for block in examples:
        said = ""
        if block.file:
            Path(block.file).write_text(block.code, encoding="utf-8")
        elif block.language == "python":
            with redirect_stdout(io.StringIO()) as printed:
                exec(block.code.replace(GUARD, guard.root) if GUARD in block.code else block.code, names)
            said = printed.getvalue()
        elif block.language == "sh":
            for program, *words in commands(block.code, variables):
                if program not in ("knowdo", "python"):
                    continue
                if missing & set(words) or left_out(words, quick):
                    missing.update(values_of("--out", words))
                elif program == "python":
                    arguments = (word.replace(GUARD, guard.root) if guard else word for word in words[1:])
                    said += python(str(ROOT / words[0]), *arguments)
                elif words[0] == "serve":
                    guard = stack.enter_context(Proxy(*words[1:]))
                else:
                    said += python("-m", "knowdo", *words, status=block.status)
        if block.output and said:
            found.append((block.output, said))
    return found


def values_of(option: str, words: list[str]) -> list[str]:
    return [words[at + 1] for at, word in enumerate(words) if word == option]


def left_out(words: list[str], quick: bool) -> bool:
    """Whether the command needs a hosted model, or a local one when `quick` is set."""
    text = " ".join([*words, *(Path(name).read_text() for name in values_of("--config", words))])
    return "--dry-run" not in words and bool(HOSTED.search(text) or (quick and LOCAL.search(text)))


def python(*words: str, status: int = 0) -> str:
    env = os.environ | {"COLUMNS": "104"}
    done = subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"python {' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def trimmed(new: str, old: str) -> str:
    new = "\n".join(line.rstrip() for line in new.strip().splitlines())
    if not old.endswith("\n...\n"):
        return f"{new}\n"
    return "\n\n".join(new.split("\n\n")[: old.count("\n\n") + 1]) + "\n...\n"


def refresh(page: Path, quick: bool) -> None:
    text = page.read_text(encoding="utf-8")
    with TemporaryDirectory() as folder, chdir(folder), ExitStack() as stack:
        shutil.copytree(ROOT / "examples", "examples")
        for place, said in reversed(outputs(page, stack, quick)):
            text = text[: place.start] + trimmed(said, text[place]) + text[place.stop :]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    sys.path.append(str(ROOT / "tests" / "support"))
    parser = argparse.ArgumentParser(description="Pastes fresh output into pages of the manual.")
    parser.add_argument("pages", nargs="+", type=Path)
    parser.add_argument("--quick", action="store_true", help="leave out commands that load a local model")
    options = parser.parse_args()
    for page in options.pages:
        refresh(page.resolve(), options.quick)
