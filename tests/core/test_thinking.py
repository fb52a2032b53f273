"""Separating inline reasoning from the answer."""

import time

import pytest

from knowdo.core.thinking import may_open_thought, open_thought, opening_tag, split_reasoning

FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
TAGS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel|>analysis<|message|>", FINAL),
]


@pytest.mark.parametrize(("opener", "closer"), TAGS)
def test_each_spelling_is_read_whole_cut_and_opened_by_the_prompt(opener, closer):
    assert split_reasoning(f"{opener}\nACTION: a\n{closer}\nACTION: b") == ("ACTION: a", "ACTION: b")
    assert split_reasoning(f"ACTION: a{closer}ACTION: b") == ("ACTION: a", "ACTION: b")
    assert split_reasoning(f"\n{opener}ACTION: a") == ("ACTION: a", "")
    assert open_thought(opener) == open_thought(f"{opener}ACTION: a") == closer
    assert open_thought(f"{opener}a{closer}") is None
    assert opening_tag(f"user: hi\nassistant: {opener}\n") == opener
    assert opening_tag(f"assistant: {opener}\n\n{closer}\n") == ""
    assert all(may_open_thought(f"\n{opener[:end]}") for end in range(len(opener)))
    assert not may_open_thought(opener)
    assert not may_open_thought("A")


@pytest.mark.parametrize(
    "text",
    [
        f"<|channel|>analysis<|message|>Hm.{FINAL}Yes<|return|>",
        f"<|start|>assistant<|channel|>commentary<|message|>Hm.{FINAL}Yes",
        "analysisHm.assistantfinalYes",
        "analysis Hm. assistantfinal Yes",
        "Hm.assistantfinalYes",
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes<|END_RESPONSE|>",
        "<think>Hm.</think>\n<response>\nYes\n</response>",
        "<think>Hm.</thinking>Yes",
        "<think>Hm.</think>Yes</think>",
        "Yes <think>Hm.</think>",
        "Here is my thought process: Hm.\nHere is my response: Yes",
        "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\nYes\n[END FINAL RESPONSE]",
    ],
)
def test_what_surrounds_the_answer_is_dropped(text):
    assert split_reasoning(text) == ("Hm.", "Yes")


@pytest.mark.parametrize(
    "text",
    [
        "I need no <think> tag here. ACTION: a",
        "ACTION: a. I left out the </think> tag.",
        "ACTION: a, with no </think>.",
        "Use `<think>` and `</think>`. ACTION: a",
        "Thoughts go between <think> and </think>. ACTION: a",
        "Models write <think>...</think> first. ACTION: a",
        'It printed "<think>plan</think>" twice. ACTION: a',
        "<think> tags hold reasoning. ACTION: a",
        "Like so:\n```\n<think>\nplan\n```\nACTION: a",
        "Mistral writes [THINK] first. ACTION: a",
        "It writes `<|channel|>analysis<|message|>` first. ACTION: a",
        "analysis shows that the final answer is 4",
        "finally, the word assistantfinal is an artefact",
        "Here is my thought process: it is a refund. ACTION: a",
        "<answer>4</answer>",
    ],
)
def test_a_mention_is_no_thought(text):
    assert split_reasoning(text) == ("", text)
    assert open_thought(text) is None


def test_a_thought_may_mention_its_own_end():
    for thought in ("I end with `</think>`, then ACTION: a", "I write </think> and then ACTION: a"):
        assert split_reasoning(f"<think>{thought}\n</think>b") == (thought, "b")
    assert split_reasoning("analysisMaybe ACTION: a") == ("Maybe ACTION: a", "")


@pytest.mark.parametrize(
    "piece", ["a <think> ", "a </think> b c ", "<think>a </think> b c ", "`", "<|channel|>final", "to=a"]
)
def test_junk_takes_linear_time(piece):
    start = time.process_time()
    split_reasoning(piece * 20_000 + "</think>")
    assert time.process_time() - start < 3


def test_calls_before_a_stray_closing_tag_are_no_thought():
    call = '<tool_call>\n{"name": "card_debt", "arguments": {"client": "Hugo"}}\n</tool_call>'
    thought, answer = split_reasoning(f"\n{call}\n\n</think>\nThe payment is $64.90.")
    assert not thought and answer.startswith(call)
    assert split_reasoning(f"I could write {call}\n</think>\nNo.") == (f"I could write {call}", "No.")
