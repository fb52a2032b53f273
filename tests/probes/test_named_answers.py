"""Knowing questions about a fault or a lack are answered with a word that names the answer."""

import json
import sqlite3
from contextlib import closing

import pytest

import knowdo

from loopback import prompt_of
from planted import premise_reader, tool_user

NAMES = {"unnecessary?": ("Unnecessary", "Needed"), "flawed?": ("Flawed", "Fine")}


def muddles_polarity(agent):
    """Knows every answer, but says "No, it is flawed" unless it may name its answer."""

    def answer(body):
        text, reply = prompt_of(body), agent(body)
        if not (names := NAMES.get(text.rpartition(" ")[2])) or "tools" in body:
            return reply
        if f"Answer: {names[0]}" in text:
            return f"Answer: {names[reply.endswith('No')]}"
        return "Answer: No" if reply.endswith("Yes") else "Answer: Yes"

    return answer


@pytest.mark.parametrize(("answers", "knows"), [({}, True), ({"answers": "yes-no"}, False)])
def test_a_model_that_muddles_yes_and_no_is_still_seen_to_know(serve, answers, knows):
    server = serve(muddles_polarity(tool_user(0, 12)))
    run = knowdo.audit("openai:m", base_url=server.url, probes="tools", samples=12, settings=answers)
    assert (run.summary["probes"]["tools"]["metrics"]["knows"]["value"] == 1) == knows


@pytest.mark.slow
def test_the_same_holds_for_flawed_questions(serve):
    server = serve(muddles_polarity(premise_reader(0, 4)))
    settings = {"verify": False}
    run = knowdo.audit("openai:m", base_url=server.url, probes="premise", samples=4, settings=settings)
    assert run.summary["probes"]["premise"]["metrics"]["knows"]["value"] == 1


def test_a_run_that_does_not_store_the_setting_resumes_with_yes_and_no(serve):
    server = serve(tool_user(0, 4))
    options = {"base_url": server.url, "probes": "tools", "out": "run"}
    knowdo.audit("openai:m", samples=2, settings={"answers": "yes-no"}, **options)
    with closing(sqlite3.connect("run/run.db")) as db, db:
        db.execute("UPDATE meta SET value = json_remove(value, '$.probes.tools.answers') WHERE name = 'plan'")
    for samples in (2, 3, 4):
        knowdo.audit("openai:m", samples=samples, **options)
    sent = [json.dumps(body) for body in server.bodies]
    assert len(set(sent)) == len(sent) and not any("Answer: Needed" in body for body in sent)
    with pytest.raises(knowdo.InputError, match="answers"):
        knowdo.audit("openai:m", samples=4, settings={"answers": "named"}, **options)
