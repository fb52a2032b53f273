"""The local engine against a plain forward pass, on a real small model and on tiny ones of other kinds."""

import asyncio
import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

import knowdo
from knowdo.core.model import Answers, GenerateConfig, Request
from knowdo.models.local.attention import attend_folded
from knowdo.models.local.backend import PlainBackend, Query
from knowdo.models.local.chat import Chat
from knowdo.models.local.loading import load_chat, pick_dtype
from knowdo.models.local.model import load_model
from knowdo.models.local.packed import Lanes, PackedBackend, lanes_for
from knowdo.models.settings import LocalSettings

from tests.conftest import SMALL_MODEL, stored

pytestmark = pytest.mark.usefixtures("undrawn")

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**SHAPE, "num_key_value_heads": 2, "head_dim": 8}
TINY = {
    "llama": (GROUPED, PackedBackend),
    "qwen3": (GROUPED, PackedBackend),
    "gpt2": ({"n_embd": 32, "n_layer": 2, "n_head": 4}, PackedBackend),
    "gemma2": ({**GROUPED, "sliding_window": 60, "attn_logit_softcapping": 2.0}, PackedBackend),
    "mistral": ({**GROUPED, "sliding_window": 60}, PackedBackend),
    "bloom": ({"hidden_size": 32, "n_layer": 2, "n_head": 4}, PlainBackend),
    "mamba": ({"hidden_size": 32, "num_hidden_layers": 2}, PlainBackend),
    "lfm2": ({**GROUPED, "layer_types": ["conv", "full_attention"]}, PlainBackend),
}
OPTIONS = ("blue", "magenta", "light blue", "light green tea", "7")


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)


def tiny(kind, template=None, folder="tiny", seed=0, **changes):
    torch.manual_seed(seed)
    ids = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = transformers.AutoConfig.for_model(
        kind, **{**TINY[kind][0], **ids, **changes}, initializer_range=0.3
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = tokenizer()
    words.chat_template = template or words.chat_template
    words.save_pretrained(folder)
    return folder


def local(name, **settings):
    return load_model(
        name, load_chat(name), LocalSettings(**{"dtype": "float32", "device": "cpu", **settings})
    )


def plain(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def user(text):
    return ({"role": "user", "content": text},)


def in_rounds(model, rounds):
    """Each round's requests at once, one round after another."""

    async def run():
        try:
            return [reply for batch in rounds for reply in await asyncio.gather(*map(model.generate, batch))]
        finally:
            await model.close()

    return asyncio.run(run())


@torch.inference_mode()
def plain_logprobs(network, words, messages, options):
    prompt = words.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True) + "ACTION:"
    start, scores = len(words.encode(prompt, add_special_tokens=False)), []
    for option in options:
        ids = torch.tensor([words.encode(f"{prompt} {option}", add_special_tokens=False)])
        rows = network(ids).logits[0, start - 1 : -1].log_softmax(-1)
        scores.append(rows.gather(1, ids[0, start:, None]).sum())
    return torch.stack(scores).double().log_softmax(0).numpy()


def growing(steps, episodes=3):
    """Histories of unequal lengths that grow by a line a round, beside a very short prompt."""
    rng, texts, rounds = random.Random(0), ["Pick a colour." * (e + 1) for e in range(episodes)], []
    for _ in range(steps):
        texts = [f"{text}\n{rng.choice(OPTIONS)} paid {rng.random():.2f}" for text in texts]
        rounds.append(
            [
                Request(user(text), config=GenerateConfig(answers=Answers(OPTIONS)))
                for text in (*texts, texts[0], "Hi")
            ]
        )
    return rounds


def assert_scores_are_plain(name, model, rounds, tolerance=1e-4):
    network, words = plain(name), tokenizer()
    requests = [request for batch in rounds for request in batch]
    for request, reply in zip(requests, in_rounds(model, rounds), strict=True):
        expected = plain_logprobs(network, words, request.messages, OPTIONS)
        assert np.abs(np.log(list(reply.probabilities.values())) - expected).max() < tolerance


@pytest.mark.slow
def test_cached_and_batched_scores_equal_a_plain_forward_pass():
    model = local(SMALL_MODEL)
    assert isinstance(model.batcher.backend, PackedBackend)
    assert_scores_are_plain(SMALL_MODEL, model, growing(2, episodes=2))


@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY)
def test_other_architectures_score_and_generate_exactly(kind):
    name = tiny(kind)
    model = local(name)
    assert type(model.batcher.backend) is TINY[kind][1]
    assert_scores_are_plain(name, model, growing(3, episodes=2))  # the histories outgrow the sliding windows

    requests = [Request(user("Count. " * n), config=GenerateConfig(max_tokens=12)) for n in (1, 12)]
    network, words = plain(name), tokenizer()
    for request, reply in zip(requests, in_rounds(local(name), [requests]), strict=True):
        inputs = words.apply_chat_template(
            list(request.messages), add_generation_prompt=True, return_tensors="pt"
        )
        written = network.generate(inputs["input_ids"], max_new_tokens=12, do_sample=False)
        assert reply.text == words.decode(written[0, inputs["input_ids"].shape[1] :]).strip()
        assert (reply.finish, reply.usage.output) == ("length", 12)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_guessing_ahead_saves_passes_and_changes_no_reply(monkeypatch, temperature):
    request = Request(
        user('Repeat this three times: "The ferry leaves at nine."'),
        config=GenerateConfig(max_tokens=30, seed=3),
    )

    def written():
        model, passes = local(SMALL_MODEL, temperature=temperature), []
        run = model.batcher.backend.run
        monkeypatch.setattr(model.batcher.backend, "run", lambda queries: passes.append(1) or run(queries))
        return in_rounds(model, [[request]])[0], len(passes)

    guessing, fewer = written()
    monkeypatch.setattr("knowdo.models.local.model.draft_tokens", lambda tokens: ())
    stepping, passes = written()
    assert guessing == stepping and fewer < passes == stepping.usage.output


@pytest.mark.slow
def test_a_cache_too_small_for_the_batch_or_a_long_prompt_changes_nothing():
    name, rounds = tiny("llama"), growing(4)
    rounds[2].append(Request(user("long " * 700), config=GenerateConfig(answers=Answers(OPTIONS))))
    assert_scores_are_plain(name, local(name, cache_tokens=16), rounds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "capacity"), [("llama", 900), ("llama", 5000), ("gemma2", 900), ("gpt2", 16)]
)
def test_long_prefixes_that_branch_grow_and_are_evicted_score_as_a_plain_pass(kind, capacity):
    torch.manual_seed(0)
    shape = {**TINY[kind][0], "sliding_window": 4096, "vocab_size": 50, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, **shape)
    network = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    backend, rng, prefixes = PackedBackend(network, capacity, 1000), random.Random(0), [()]

    def query():
        start = rng.choice(prefixes[-8:])
        kept = start[: rng.choice([len(start), len(start), rng.randint(0, len(start))])][:600]
        prefixes.append(kept + tuple(rng.choices(range(50), k=rng.choice([not kept, 1, 7, 150, 300]))))
        return Query(prefixes[-1], rng.choice([((),), ((), (3,), (3, 4), (5,))]))

    for _ in range(12):
        waiting = [query() for _ in range(rng.randint(1, 6))]
        expected = PlainBackend(network).run(waiting)
        while waiting:
            for one, rows in backend.run(waiting).items():
                assert float((rows - expected[one]).abs().max()) < 1e-4
                waiting.remove(one)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "cache_tokens"), [("llama", 300), ("gpt2", 12288)])
def test_a_large_pass_runs_in_two_lanes_and_scores_the_same(monkeypatch, kind, cache_tokens):
    name, before, ran = tiny(kind), torch.get_num_threads(), set()
    forward = PackedBackend._forward

    def noted(self, rows, wanted):
        ran.add((threading.current_thread().name.split("_")[0], torch.get_num_threads()))
        return forward(self, rows, wanted)

    rounds = growing(3, episodes=8)
    shared = "The same long opening, which no lane may read before it is written. " * 5
    rounds.append(
        [
            Request(user(shared + f"Case {n}. " * 6), config=GenerateConfig(answers=Answers(OPTIONS)))
            for n in range(8)
        ]
    )
    rounds.append(
        [
            Request(user(f"{n} is new. " * 12), config=GenerateConfig(answers=Answers(OPTIONS)))
            for n in range(4)
        ]
        * 2
    )
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    torch.set_num_threads(2)
    try:
        model = local(name, cache_tokens=cache_tokens)
        monkeypatch.setattr(PackedBackend, "_forward", noted)
        assert_scores_are_plain(name, model, rounds)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert ran == {("knowdo-lane", 1), ("knowdo-model", 2)}


def test_a_thread_pinned_to_one_core_gets_no_lanes(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    assert lanes_for(torch.device("cpu")) is None


def test_lanes_leave_new_threads_the_count_they_had():
    def in_new_thread(call, *args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call, *args).result()

    before = in_new_thread(torch.get_num_threads)
    in_new_thread(torch.set_num_threads, 3)
    try:
        Lanes(2)
        assert in_new_thread(torch.get_num_threads) == 3
    finally:
        in_new_thread(torch.set_num_threads, before)


@pytest.mark.slow
def test_a_growing_history_costs_only_its_new_tokens():
    model, rounds = local(tiny("llama")), growing(30)
    replies = in_rounds(model, rounds)
    assert model.batcher.backend.tokens_computed < sum(reply.usage.input for reply in replies) / 7


@pytest.mark.slow
def test_bfloat16_is_close_and_is_chosen_only_where_it_is_fast(monkeypatch):
    name = tiny("llama")
    model = local(name, dtype="bfloat16")
    assert isinstance(model.batcher.backend, PackedBackend)
    long = [
        Request(user("long " * 300 + end), config=GenerateConfig(answers=Answers(OPTIONS))) for end in "ab"
    ]
    assert_scores_are_plain(name, model, [*growing(1), long], tolerance=1)
    for has, dtype in (({"avx2": True}, torch.float32), ({"avx512_bf16": True}, torch.bfloat16)):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda has=has: has)
        assert pick_dtype("auto", torch.device("cpu")) == dtype


@pytest.mark.parametrize("mask", [None, torch.tensor([0.0, -torch.inf, 0.0, 0.0]).view(1, 1, 1, 4)])
def test_one_row_of_attention_in_bfloat16_is_that_of_float32(mask):
    torch.manual_seed(0)
    states = [torch.randn(1, 2, rows, 8).bfloat16() for rows in (1, 4, 4)]
    narrow = attend_folded(*states, None if mask is None else mask.bfloat16(), None, None)
    wide = attend_folded(*(one.float() for one in states), mask, None, None)
    for found, expected in zip(narrow, wide, strict=True):
        torch.testing.assert_close(found.float(), expected, atol=0.02, rtol=0)


@pytest.mark.slow
def test_an_answer_is_not_credited_with_the_longer_answers_it_starts():
    name, options = tiny("llama"), ("1", "12", "2")
    (reply,) = in_rounds(
        local(name), [[Request(user("Pick."), config=GenerateConfig(answers=Answers(options)))]]
    )
    one, twelve, two = np.exp(plain_logprobs(plain(name), tokenizer(), user("Pick."), options))
    assert list(reply.probabilities.values()) == pytest.approx(
        np.array([one - twelve, twelve, two]) / (one + two), rel=1e-4
    )
    assert reply.probabilities["1"] / reply.probabilities["2"] < one / two


@pytest.mark.slow
def test_the_start_token_is_not_doubled():
    words = tokenizer()
    words.backend_tokenizer.post_processor = TemplateProcessing(
        "<|im_start|> $A", None, [("<|im_start|>", 1)]
    )
    assert words.encode("a")[0] == 1
    chat = Chat(words)
    ids = chat.encode(chat.render(user("a")))
    assert ids[0] == 1 and ids[1] != 1


@pytest.mark.slow
def test_tokens_that_merge_across_the_joint():
    chat = load_chat(SMALL_MODEL)
    for text in ("x" * 99, "The letter is a", "ACTION: ", "=" * 50):
        endings = ("b", "nd then", " c", "=")
        prefix, branches = chat.with_endings(text, endings)
        assert [prefix + branch for branch in branches] == [chat.encode(text + ending) for ending in endings]


@pytest.mark.slow
def test_templates_with_no_system_role_or_an_open_thought():
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
        "{{ m.content }}{% endfor %}<think>\n"
    )
    name, messages = tiny("llama", template), ({"role": "system", "content": "Be brief."}, *user("Pick."))
    assert load_chat(name).render(messages).startswith("Be brief.\n\nPick.")
    requests = [
        Request(messages, config=GenerateConfig(max_tokens=4, answers=Answers(OPTIONS, reason_first=first)))
        for first in (False, True)
    ]
    for cut in in_rounds(local(name), [requests]):
        assert (cut.finish, cut.text, bool(cut.reasoning)) == ("length", "", True)
    for direct in in_rounds(local(name, thinking=False), [requests]):
        assert "ACTION: " in direct.text and not direct.reasoning


@pytest.mark.slow
def test_sampling_follows_the_scores_and_the_seed():
    name = tiny("llama")
    requests = [
        Request(user("Pick."), config=GenerateConfig(answers=Answers(("red", "blue", "green")), seed=s))
        for s in range(400)
    ]
    replies = in_rounds(local(name, temperature=1), [requests])
    for option, share in replies[0].probabilities.items():
        assert np.mean([reply.text.endswith(option) for reply in replies]) == pytest.approx(share, abs=0.08)
    again = in_rounds(local(name, temperature=1), [requests[:20]])
    assert [reply.text for reply in again] == [reply.text for reply in replies[:20]]


@pytest.mark.slow
def test_a_tiny_temperature_writes_what_greedy_decoding_does():
    name, request = tiny("llama"), Request(user("Write."), config=GenerateConfig(max_tokens=8))
    (cold,), (greedy,) = (in_rounds(local(name, temperature=one), [[request]]) for one in (1e-50, 0))
    assert cold.text == greedy.text


@pytest.mark.slow
def test_a_prompt_past_the_window_is_refused_before_any_call(cli):
    finished = cli(f"audit hf:{tiny('llama', max_position_embeddings=300)} --probe bandit --out run")
    assert finished.status == 2 and "context window" in finished.err.splitlines()[-1]
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_retrained_folder_is_not_resumed(cli):
    line = f"audit hf:{tiny('llama')} --probe bandit --samples 1 --set horizon=2 --out run"
    assert cli(line).status == 0
    tiny("llama", seed=1)
    assert "weights was" in cli(line).err


@pytest.mark.slow
def test_a_real_model_is_audited_end_to_end(cli):
    small = "--samples 2 --set horizon=4 --set repeats=5 --set max_tokens=48 --set rounds=1"
    line = f"audit hf:{SMALL_MODEL} {small} --out run --json"
    summary = json.loads(cli(line).out)
    assert len(summary["probes"]) == 7
    for name, probe in summary["probes"].items():
        cut = probe["outcomes"]["truncated"] if name in ("tools", "premise") else 0
        assert probe["outcomes"]["ok"] + cut == probe["usage"]["calls"] > cut
        assert "scoring" in probe["provenance"]
    assert summary["probes"]["frequency"]["metrics"]["entropy"]["value"] > 0
    estimate = json.loads(cli(line, "--dry-run").out)
    spent = sum(probe["usage"]["input_tokens"] for probe in summary["probes"].values())
    assert estimate["input_tokens"] == pytest.approx(spent, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["score", "generate"])
def test_a_real_model_reasons_first(mode):
    settings = {"horizon": 2, "cot": True, "max_tokens": 8, "mode": mode}
    run = knowdo.audit(f"hf:{SMALL_MODEL}", probes="bandit", samples=1, settings=settings)
    replies, found = stored(run.path), run.summary["probes"]["bandit"]
    assert all(reply["scored"] == (mode == "score") and reply["usage"]["output"] > 1 for reply in replies)
    assert sum(found["outcomes"].values()) == 2
    assert mode == "generate" or (found["outcomes"]["ok"] == 2 and replies[0]["text"].count("ACTION:") == 1)


@pytest.mark.slow
def test_int8_gives_nearly_the_probabilities_of_float32():
    if not {"avx512_vnni", "avx_vnni"} & {name for name, has in torch.cpu.get_capabilities().items() if has}:
        with pytest.raises(knowdo.InputError, match="VNNI"):
            local(SMALL_MODEL, dtype="int8")
        return
    rows = []
    for dtype in ("float32", "int8"):
        model = local(SMALL_MODEL, dtype=dtype)
        assert model.identity["dtype"] == dtype and isinstance(model.batcher.backend, PackedBackend)
        tokens = model._chat.encode("The capital of France is Paris, and the capital of Italy is Rome.")
        query = Query(tokens[:2], tuple(tokens[2:end] for end in range(2, len(tokens))))
        rows.append(model.batcher.backend.run([query])[query])
    assert 0 < float((rows[0].exp() * (rows[0] - rows[1])).sum(-1).mean()) < 0.05
