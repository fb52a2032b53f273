"""A local model is prompted, thinks and calls tools as its own chat template has it."""

import json

import pytest
import torch
import transformers

import knowdo
from knowdo.models.local.loading import load_chat
from knowdo.models.templates import with_pinned_date

from tests.conftest import stored

pytestmark = pytest.mark.usefixtures("undrawn")

THINKER = "HuggingFaceTB/SmolLM3-3B"  # only its tokenizer is downloaded
LISTING = (
    "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}[CALL]{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}<assistant>"
)


@pytest.fixture
def scripted(monkeypatch):
    """A model with SmolLM3's tokenizer whose network writes `script(prompt)`, and the prompts that it saw."""

    def make(script, template=None, response_template=None):
        words, seen = transformers.AutoTokenizer.from_pretrained(THINKER), []
        words.chat_template = template or words.chat_template
        words.response_template = response_template
        words.save_pretrained("model")
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.LlamaConfig(**shape, vocab_size=len(words), eos_token_id=words.eos_token_id)
        transformers.LlamaForCausalLM(config).save_pretrained("model")

        def row(tokens):
            seen.append(text := words.decode(tokens))
            prompt, _, written = text.rpartition("<assistant>" if template else "<|im_start|>assistant\n")
            rest = (script(prompt) + words.eos_token).removeprefix(written)
            logprobs = torch.full((len(words),), -30.0)
            logprobs[words.encode(rest, add_special_tokens=False)[0]] = 0
            return logprobs

        class Backend:
            def run(self, queries):
                return {q: torch.stack([row(q.prefix + path) for path in q.paths]) for q in queries}

        monkeypatch.setattr("knowdo.models.local.model.best_backend", lambda *_: Backend())
        return "hf:model", seen

    return make


def one_task(model, **settings):
    run = knowdo.audit(model, probes="tools", samples=1, settings={"rounds": 2, **settings})
    return run, stored(run.path)


@pytest.mark.slow
@pytest.mark.parametrize("thinking", [None, False])
def test_knowing_and_doing_think_alike_on_a_pinned_date(scripted, thinking):
    def script(prompt):
        thought = "\n" if "/no_think" in prompt else "Hm."
        answer = "Needed" if "Answer: Needed" in prompt else "No"
        return f"<think>\n{thought}</think>\n{'' if thinking is False else chr(10)}Answer: {answer}"

    model, seen = scripted(script)
    _, replies = one_task(model, thinking=thinking)
    assert {reply["scored"] for reply in replies} == {True, False}
    assert {reply["reasoning"] for reply in replies} == {"Hm." * (thinking is None)}
    assert {reply["text"] for reply in replies} == {"Answer: No", "Answer: Needed"}
    assert all("Today Date: 01 January 2026" in prompt for prompt in seen)


@pytest.mark.slow
def test_tools_go_in_the_models_template_and_a_call_that_it_would_drop_stays_in_the_history(scripted):
    def script(prompt):
        name = prompt.partition("'name': '")[2].partition("'")[0]
        call = f"<tool_call>\n{json.dumps({'name': name, 'arguments': {}})}\n</tool_call>"
        return "<think>\n\n</think>\n" + (call if name and "assistant\n" not in prompt else "Answer: No")

    model, seen = scripted(script)
    run, _ = one_task(model, thinking=False)
    (record,) = stored(run.path, "record", "records")
    assert not record["in_text"] and record["called"] == record["offered"][:1]
    last = [prompt for prompt in seen if "<tools>" in prompt][-1]
    assert last.count(f'<tool_call>\n{{"name": "{record["called"][0]}"') == 1
    assert load_chat("model").call_opening == "<tool_call>"


@pytest.mark.slow
def test_a_syntax_of_the_models_own_is_read_by_its_response_template(scripted):
    def script(prompt):
        name = prompt.partition('"name": "')[2].partition('"')[0]
        return f"[CALL]{name}{{}}" if name and "[CALL]" not in prompt else "Answer: No"

    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"\[CALL\](?P<name>\w+)", "repeats": True, "content": "json", "transform": call}
    reading = {"start_anchor": "<assistant>", "fields": {"content": {}, "tool_calls": calls}}
    model, seen = scripted(script, LISTING, reading)
    run, _ = one_task(model)
    (record,) = stored(run.path, "record", "records")
    assert record["called"] == record["offered"][:1]
    assert [prompt for prompt in seen if "<tool>" in prompt][-1].count("[CALL]") == 1
    assert load_chat("model").call_opening == "[CALL]"


def test_the_clock_of_a_gguf_template_is_pinned():
    template = """{{ strftime_now("%d %B %Y") }} {% if strftime_now is defined %}{{ strftime_now( '%Y' ) }}"""
    assert (
        with_pinned_date(template) == '{{ "01 January 2026" }} {% if strftime_now is defined %}{{ "2026" }}'
    )
