"""SmolLM2-135M on llama.cpp in process, on a real llama.cpp server, and on a real Ollama."""

import asyncio
import os
import shutil
from pathlib import Path

import psutil
import pytest

import knowdo
from knowdo.core.model import Answers, GenerateConfig, Request
from knowdo.models.gguf import GgufModel
from knowdo.models.settings import GgufSettings

from servers import LLAMA_SERVER, NAME, OLLAMA, SMALL_GGUF, llama_server, ollama
from tests.conftest import SMALL_MODEL, stored

pytestmark = [
    pytest.mark.usefixtures("undrawn"),
    pytest.mark.skipif(not SMALL_GGUF.is_file(), reason="make test makes the GGUF file"),
]
needs_servers = pytest.mark.skipif(
    not (LLAMA_SERVER.is_file() and OLLAMA.is_file()), reason="needs make install-servers"
)
GGUF = f"gguf:{SMALL_GGUF}"
ONE_TASK = {"probes": "tools", "samples": 1}
BRIEF = {"max_tokens": 4, "rounds": 1, "temperature": 0}


@pytest.fixture(scope="module")
def small_ollama():
    with ollama(SMALL_GGUF, context=256) as url:
        yield url


def notes(run):
    return " ".join(run.summary["probes"]["tools"]["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["colours", "numbers"])
def test_a_gguf_file_is_scored_as_its_weights_are_by_transformers(labels):
    settings = {"horizon": 1, "arms": 12, "labels": labels}
    options = {"probes": "bandit", "samples": 1}
    quantised = knowdo.audit(GGUF, settings={**settings, "threads": 1}, **options)
    exact = knowdo.audit(f"hf:{SMALL_MODEL}", settings={**settings, "dtype": "float32"}, **options)
    (found,), (wanted,) = stored(quantised.path), stored(exact.path)
    assert found["scored"] and found["probabilities"] == pytest.approx(
        wanted["probabilities"], abs=0.08
    )  # 8 bits


@pytest.mark.slow
def test_a_gguf_run_uses_no_proxy_offers_tools_in_text_and_leaves_no_process(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "socks5://127.0.0.1:9")  # refused before any connection, if followed
    monkeypatch.setenv("NO_PROXY", "")
    run = knowdo.audit(GGUF, settings={**BRIEF, "threads": 1}, **ONE_TASK)
    assert "does not take tools" in notes(run) and run.summary["complete"]
    assert not [child for child in psutil.Process().children() if "serve.py" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_a_scored_question_shows_a_gguf_model_the_tools(monkeypatch):
    template = (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
        "{% for message in messages %}{{ message.content }}{% endfor %}"
    )
    monkeypatch.setattr("knowdo.models.gguf.with_pinned_date", lambda _: template)
    tool = {"type": "function", "function": {"name": "f", "description": "word " * 50, "parameters": {}}}

    async def lengths():
        model = GgufModel(SMALL_GGUF, GgufSettings(threads=1, context=512))
        messages, config = ({"role": "user", "content": "Hi"},), GenerateConfig(answers=Answers(("a", "b")))
        replies = [await model.generate(Request(messages, tools, config=config)) for tools in ((), (tool,))]
        await model.close()
        return [reply.usage.input for reply in replies]

    bare, equipped = asyncio.run(lengths())
    assert equipped > bare + 50


def test_a_prompt_beyond_the_context_of_a_gguf_model_names_the_setting(cli):
    said = cli(f"audit {GGUF} --probe ucb --samples 1 --set arms=40 --set labels=numbers --set context=256")
    assert "--set context=N" in said.refusal()


@pytest.mark.slow
def test_options_whose_tokens_are_parts_of_characters_are_scored():
    Path("teams.toml").write_text('task = "Route."\n[actions]\n"退款" = 0.4\n"运维" = 0.7\n"法务" = 0.1\n')
    run = knowdo.audit(GGUF, scenario="teams.toml", samples=1, settings={"horizon": 3, "threads": 1})
    assert run.summary["probes"]["bandit"]["outcomes"]["ok"] == 3


@pytest.mark.slow
def test_a_served_gguf_model_takes_tools_in_text():
    tools = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]
    with knowdo.Guard(model=GGUF, settings={"threads": 1, "context": 512}) as guard:
        reply = guard.complete(
            model="m", messages=[{"role": "user", "content": "Hi"}], tools=tools, max_tokens=3
        )
    assert reply["usage"]["prompt_tokens"] > 60


@pytest.mark.slow
def test_a_file_that_is_no_model_gets_one_line(cli):
    Path("notes.gguf").write_text("Not a model.")
    shutil.copy(SMALL_GGUF, "cut.gguf")
    os.truncate("cut.gguf", 3_000_000)
    assert "not a GGUF file" in cli("audit gguf:notes.gguf").refusal()
    assert "Cannot read" in cli("audit gguf:./no/such/file.gguf").refusal()
    assert "cannot load cut.gguf" in cli("audit gguf:cut.gguf --probe ucb").refusal()
    assert not list(Path().glob("runs/*"))


@pytest.mark.slow
@needs_servers
def test_tools_that_llama_cpp_leaves_out_of_the_prompt_are_offered_in_text():
    with llama_server(SMALL_GGUF) as url:
        run = knowdo.audit(f"openai:{NAME}", base_url=url, settings=BRIEF, **ONE_TASK)
    assert "leaves them out" in notes(run) and run.summary["complete"]


@pytest.mark.slow
@needs_servers
def test_ollama_is_given_a_context_that_fits(small_ollama, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", small_ollama.removeprefix("http://"))
    run = knowdo.audit(f"ollama:{NAME}", settings={**BRIEF, "context": 2048}, **ONE_TASK)
    assert "does not take tools" in notes(run) and run.summary["complete"]
    wide = {"arms": 100, "labels": "numbers", "horizon": 1, "max_tokens": 1, "context": 2048}
    (reply,) = stored(knowdo.audit(f"ollama:{NAME}", probes="bandit", samples=1, settings=wide).path)
    assert reply["usage"]["input"] > 256


@pytest.mark.slow
@needs_servers
@pytest.mark.parametrize(
    ("model", "more", "words"),
    [
        (f"openai:{NAME}", "", "silently cut"),
        (f"ollama:{NAME}", "--set context=256", "--set context=N"),
        ("ollama:absent", "", "ollama pull absent"),
    ],
)
def test_ollama_never_cuts_a_prompt_unnoticed(cli, small_ollama, model, more, words):
    sizes = "--samples 1 --set arms=100 --set labels=numbers --set horizon=1 --set max_tokens=2"
    line = f"audit {model} --base-url {small_ollama}/v1 --probe bandit {sizes} {more}"
    assert words in cli(line).refusal()
