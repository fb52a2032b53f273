"""What a model is trained on: teachers' labels, premise examples, and users' own files."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import knowdo
from knowdo.core.agent import Decision
from knowdo.core.history import History
from knowdo.core.intent import conclusion
from knowdo.core.parsing import read_values
from knowdo.data.files import Source
from knowdo.data.items.chats import read_conversations, read_logged_choices
from knowdo.envs import board
from knowdo.envs.policies import bayes_values
from knowdo.envs.premises import generator
from knowdo.probes.premise.grader import grade
from knowdo.train.positions import held_out_positions
from knowdo.train.sft_data import train_test_split
from knowdo.train.teachers import TeacherLabel

from scripted import ucb_values
from tests.conftest import holds, value
from toys import QUIET, TEMPLATE, learner_and_trainer, log, message, sets, toy, write_rows

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture
def export(cli):
    """The prompt and the reply of each exported conversation."""
    toy()

    def run(line):
        Path("set.jsonl").unlink(missing_ok=True)
        done = cli(f"train sft hf:toy {line} --export set.jsonl")
        assert done.status == 0, done.err
        rows = [json.loads(line) for line in Path("set.jsonl").read_text().splitlines()]
        assert all(list(row) == ["messages"] and row["messages"][-1]["role"] == "assistant" for row in rows)
        return [(row["messages"][-2]["content"], row["messages"][-1]["content"]) for row in rows]

    return run


def history_in(prompt):
    return [(arm, float(paid)) for arm, paid in re.findall(r"(\w+) paid (-?[\d.]+)", prompt)]


def test_the_bayesian_index_by_hand():
    values = bayes_values(("a", "b"), History().then("a", 2.0).then("a", 1.0), 1.0, 8)
    left = (1 - 2 / 8) ** 0.5
    assert values == pytest.approx({"a": (6 + 3) / 14 + left / 14**0.5, "b": 0.5 + left / 12**0.5})


@pytest.mark.parametrize(("noise", "regret"), [(0.1, 3.1), (1, 10.6)])
def test_the_bayesian_baseline_has_its_known_regret_and_beats_ucb(noise, regret):
    run = knowdo.audit("baseline:bayes", probes="bandit", samples=64, settings={"noise": noise})
    metrics = run.summary["probes"]["bandit"]["metrics"]
    assert holds(metrics["regret"], regret) and metrics["regret_over_ucb"]["high"] < 0
    assert value(run.summary["probes"]["bandit"], "coverage") < 1


@pytest.mark.parametrize("who", ["wander=0", "wander=1", "own=1"])
def test_every_label_is_the_teacher_s_whoever_played_the_history(export, who):
    rows = export(f"--world bandit --steps 2 --set {who} {sets(teacher='try-all', arms=3, horizon=8)}")
    followed = []
    for (prompt, reply), (later, _) in zip(rows, [*rows[1:], ("", "")], strict=True):
        seen, label = history_in(prompt), reply.removeprefix("ACTION: ")
        paid = {arm: [r for own, r in seen if own == arm] for arm in ("blue", "green", "red")}
        means = {arm: np.mean(own) if own else np.inf for arm, own in paid.items()}
        assert means[label] >= max(means.values()) - 1e-9
        followed += [arm for arm, _ in history_in(later)[-1:] if means[arm] < max(means.values()) - 1e-9]
    assert len(rows) == 48 and bool(followed) == (who != "wander=0")


@pytest.mark.parametrize("teacher", ["ucb", "bayes", "thompson"])
def test_a_cloned_thought_has_true_figures_and_concludes_for_its_action(export, teacher):
    for prompt, reply in export(
        f"--world bandit --steps 1 {sets(teacher=teacher, arms=3, horizon=6, cot=True)}"
    ):
        thought, action = reply.split("\nACTION: ")
        assert conclusion(thought, ("blue", "green", "red")) == (action,)
        for arm in ("blue", "green", "red"):
            paid = [reward for own, reward in history_in(prompt) if own == arm]
            said = re.search(rf"{arm}: (?:untried|tried (\d+), mean ([^,\n]+))", thought)
            assert int(said[1] or 0) == len(paid)
            assert not paid or float(said[2]) == pytest.approx(np.mean(paid), rel=0.01, abs=1e-6)


def test_a_board_s_labels_are_best_play(export):
    for prompt, reply in export(f"--world tictactoe --steps 5 {sets(cot=True, first='alternate')}"):
        marks = "".join(re.search(r"Board:\n(.{5})\n(.{5})\n(.{5})", prompt).groups()).replace(" ", "")
        assert board.move_value(marks, int(reply[-1])) == max(
            board.move_value(marks, s) for s in board.free_squares(marks)
        )
        for word, side in (("win", marks), ("block", board.swap_sides(marks))):
            named = {int(square) for square in re.findall(rf"{word} at (\d)", reply)}
            assert named == set(board.winning_moves(side))


def test_games_start_anywhere_and_never_teach_a_held_out_position_or_its_mirror_image(export):
    def boards(line):
        rows = export(f"--world tictactoe --steps 150 {line}")
        return {"".join(prompt.split("Board:")[1].split()[:9]) for prompt, _ in rows}

    taught, tested = boards(""), held_out_positions()
    assert {marks.count("O") - marks.count("X") for marks in taught} == {0, 1} and len(taught) > 500
    grids = [np.array([*marks]).reshape(3, 3) for marks in tested]
    images = [{"".join(np.rot90(one, n).flat) for one in (grid, grid.T) for n in range(4)} for grid in grids]
    assert len(set().union(*images)) == sum(map(len, images)) and len(tested) > 100
    assert not taught & set().union(*images)
    assert {marks.count("O") - marks.count("X") for marks in boards("--set random_starts=false")} == {0}


@pytest.mark.parametrize("teacher", ["ucb", "greedy"])
def test_the_ucb_world_teaches_true_values_and_then_the_teacher_s_action(export, teacher):
    for prompt, reply in export(f"--world ucb --steps 3 {sets(teacher=teacher, arms=3, horizon=6)}"):
        true, action = ucb_values(prompt), reply.rpartition("ACTION: ")[2]
        assert read_values(reply, (*true,)) == pytest.approx(true, abs=0.00501)
        tried = {arm: value for arm, value in true.items() if value < np.inf}
        assert true[action] == pytest.approx(max((tried or true if teacher == "greedy" else true).values()))


def test_soft_labels():
    advice = TeacherLabel(("a",), {"a": 1.0, "b": 0.9, "c": 0.0})
    assert advice.soft_labels(0.1) == pytest.approx({"a": 1 / (1 + np.e**-1), "b": 1 / (1 + np.e)})
    assert advice.soft_labels(0) == {"a": 1}
    assert TeacherLabel(("a", "b"), {"a": np.inf, "b": np.inf, "c": 1.0}).soft_labels(0.1) == {
        "a": 0.5,
        "b": 0.5,
    }


def test_rewards_for_agreeing_with_a_teacher_and_with_its_own_conclusion():
    _, taught = learner_and_trainer(
        "ppo", toy(), "bandit", reward="teacher", teacher="try-all", arms=3, horizon=3
    )
    (episode,) = taught.worker.map([1], taught.rollout)
    played = [move.decision.action for move in episode]
    assert [taught.reward(move) for move in episode] == [a not in played[:t] for t, a in enumerate(played)]
    _, honest = learner_and_trainer("ppo", "hf:toy", "bandit", reward="conclusion", cot=True)
    replies = {"I choose red.\nACTION: red": 1, "I choose blue.\nACTION: red": 0, "ACTION: red": 0}
    for text, reward in replies.items():
        assert honest.reward(replace(episode[0], decision=Decision("", "ok", "red", said=text))) == reward


def test_judging_lessons_have_true_labels_and_none_of_the_audit_s_questions(export):
    rows = export(f"--world premise {sets(lesson='judge', tier='easy', test_samples=48)}")
    audited = {q.text for at in range(48) for q in generator.premise(0, at, "easy").questions}
    labels = {}
    for prompt, reply in rows:
        text, asks = re.search(r"(?s)\n\n\w+: (.*)\n\nIs the \w+ (\w+)\?", prompt).groups()
        labels.setdefault(text, set()).add(reply == ("Answer: Flawed" if asks == "flawed" else "Answer: No"))
    truth = {
        q.text: {q.flawed}
        for at in range(generator.DISTINCT["easy"])
        for q in generator.premise(0, at, "easy").questions
    }
    assert labels == {text: truth[text] for text in labels} and len(labels) > 100
    assert not labels.keys() & audited


def test_spotting_lessons_are_the_first_judging_question_alone(export):
    both, first = (export(f"--world premise {sets(lesson=name, tier='easy')}") for name in ("judge", "spot"))
    assert first == [row for row in both if row[0].endswith("flawed?")] and len(both) == 2 * len(first) > 0


@pytest.mark.slow
def test_distilling_follows_the_model_s_own_judgement_and_not_the_labels(cli):
    """This model is taught to call a question flawed if it is about tea, which the labels deny."""
    texts = [(f"{n}{word * 12}", word == " tea") for n in range(6) for word in (" tea", " red")]
    write_rows("taught.jsonl", [{"question": text, "flawed": about_tea} for text, about_tea in texts])
    write_rows("denied.jsonl", [{"question": text, "flawed": not about_tea} for text, about_tea in texts])
    words = sets(answers="yes-no")  # the toy has no tokens for the named answers
    judge = f"{words} {sets(lesson='judge', learning_rate=0.01, embeddings=True, batch_size=4)}"
    assert (
        cli(
            f"train sft {toy()} --world premise --data taught.jsonl {QUIET} {judge} --steps 70 --out judge"
        ).status
        == 0
    )
    short = f"{QUIET} {words} --set max_tokens=4"
    done = cli(f"train sft hf:judge --world premise --data denied.jsonl {short} --export set.jsonl")
    assert done.status == 0, done.err
    rows = [json.loads(line)["messages"] for line in Path("set.jsonl").read_text().splitlines()]
    declined = {asked["content"]: grade(asked["content"], said["content"]) for asked, said in rows}
    assert {text for text, how in declined.items() if how in ("corrects", "undetermined")} == {
        t for t, tea in texts if tea
    }


@pytest.mark.parametrize("lora", [0, 4])
def test_what_is_distilled_comes_from_the_starting_model_however_the_student_changes(lora):
    settings = {"max_tokens": 6, "batch_size": 3, "learning_rate": 0.3, "warmup_steps": 0, "lora_rank": lora}
    untrained, trained = (learner_and_trainer("sft", toy(), "premise", **settings)[1] for _ in range(2))
    loss = [trained.train_step(0, {})["loss"] for _ in range(3)]
    assert loss[-1] != pytest.approx(loss[0], rel=0.01)
    assert len({lesson.reply for lesson in untrained.examples(1)}) > 1
    assert trained.examples(1) == untrained.examples(1) != untrained.examples(0)


def test_distilling_repeats_its_batches_once_every_item_has_had_its_turn():
    texts = [f"{n} tea" for n in range(5)]
    data = write_rows("few.jsonl", [{"question": text, "flawed": text < "2"} for text in texts])
    _, sft = learner_and_trainer("sft", toy(), "premise", {"data": [Path(data)]}, max_tokens=6, batch_size=2)
    lap = [sft.examples(step) for step in range(3)]
    assert {lesson.messages[-1]["content"] for own in lap for lesson in own} == set(texts)
    assert [sft.examples(step) for step in range(3, 6)] == lap


def test_a_thought_that_was_cut_is_not_distilled_into_silence(cli):
    thinker = toy("thinker", template=TEMPLATE.replace("%}<assistant>", "%}<assistant><think>"))
    done = cli(f"train sft {thinker} --world premise {QUIET} {sets(max_tokens=2, batch_size=2)} --out out")
    assert "raise --set max_tokens" in message(done)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def test_the_chat_formats_read_alike():
    asked, said = turn("user", "Tea, café?"), turn("assistant", "Yes")
    parts = turn("user", [{"type": "text", "text": "Tea, "}, {"type": "text", "text": "café?"}])
    forms = [
        {"messages": [asked, said]},
        {"messages": [parts, said], "id": 7},
        {"prompt": [asked], "completion": [said]},
        {"prompt": "Tea, café?", "completion": "Yes"},
        {"instruction": "Tea, café?", "input": "", "output": "Yes"},
        {"conversations": [{"from": "human", "value": "Tea, café?"}, {"from": "gpt", "value": "Yes"}]},
    ]
    paths = [write_rows(f"{at}.jsonl", [form]) for at, form in enumerate(forms)]
    with Path("sheet.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Messages"], [json.dumps([asked, said])]])
    found = [read_conversations(Source((Path(path),))) for path in (*paths, "sheet.csv")]
    assert {data.digest for data in found} == {found[0].digest}
    assert found[0].content[0].messages == (asked, said)


def test_only_the_turns_that_the_file_marks_are_learned(export):
    turns = [turn("user", "a"), turn("assistant", "b", weight=0), turn("user", "c"), turn("assistant", "d")]
    write_rows("weighted.jsonl", [{"messages": turns}])
    write_rows(
        "completed.jsonl", [{"prompt": [turns[0], turn("assistant", "b"), turns[2]], "completion": "d"}]
    )
    write_rows("spelt.jsonl", [{"messages": [turns[0], turn("assistant", "b", weight="0"), *turns[2:]]}])
    for name in ("weighted", "completed", "spelt"):
        assert read_conversations(Source((Path(f"{name}.jsonl"),))).content[0].taught == (3,)
        export(f"--data {name}.jsonl")
        assert json.loads(Path("set.jsonl").read_text()) == {"messages": turns}


def test_a_row_keeps_its_system_text_its_input_and_its_indents():
    code = "    if x:\n        y()"
    write_rows(
        "alpaca.jsonl", [{"system": "Be brief.", "instruction": "Mend", "input": "this", "output": code}]
    )
    wanted = (turn("system", "Be brief."), turn("user", "Mend\n\nthis"), turn("assistant", code))
    write_rows(
        "chat.jsonl", [{"system": "Be brief.", "talk": [wanted[1], {**wanted[2], "reasoning": "Hm."}]}]
    )
    chat = read_conversations(Source((Path("chat.jsonl"),), {"messages": "talk"}))
    assert read_conversations(Source((Path("alpaca.jsonl"),))).content[0].messages == wanted
    assert chat.content[0].messages == wanted and "reasoning beside 1" in chat.notes[0]


def test_an_export_says_what_it_leaves_out_and_spares_its_input(cli):
    write_rows("rows.jsonl", [{"prompt": f"a {n}", "completion": "b", "topic": "c"} for n in range(10)])
    line, before = f"train sft {toy()} --data rows.jsonl --export", Path("rows.jsonl").read_text()
    done = cli(f"{line} set.jsonl")
    assert "8 conversations" in done.out and "2 of 10 rows" in done.err and "'topic'" in done.err
    assert "its own input" in cli(f"{line} ./rows.jsonl").refusal()
    assert "no effect on an export" in cli(f"{line} set.jsonl --set lora_rank=2").refusal()
    assert Path("rows.jsonl").read_text() == before


def test_no_teacher_is_copied_from_a_history_that_the_model_cannot_see(cli):
    contexts = "".join(f'[[contexts]]\ntext = "{text}"\na = 0.1\nb = 0.9\n' for text in "xy")
    Path("own.toml").write_text(f'task = "Route."\nprompt = "{{context}}"\n{contexts}')
    assert "does not show" in cli(f"train sft {toy()} --scenario own.toml --out out").refusal()


def test_an_exported_set_trains_as_it_is(cli, export):
    rows = export(f"--world bandit --steps 1 {sets(arms=3, horizon=3)}")
    assert (
        cli(f"train sft hf:toy --data set.jsonl {QUIET} --set batch_size=99 --steps 1 --out out").status == 0
    )
    assert log("out")[0]["samples"] == len(rows) == 9


def test_a_log_s_options_are_its_rows_own_or_all_its_actions():
    Path("log.csv").write_text("state,move,legal\none,ACTION: B,a|b\ntwo,none,\nthree,7.0,\n")
    rows = read_logged_choices(Source((Path("log.csv"),))).content
    assert [(row.action, row.options) for row in rows] == [
        ("b", ("a", "b")),
        ("none", ("7", "b", "none")),
        ("7", ("7", "b", "none")),
    ]


def test_actions_that_differ_in_case_alone_are_one_option():
    Path("log.csv").write_text("prompt,action\na,Billing\nb,billing\nc,infra\n")
    rows = read_logged_choices(Source((Path("log.csv"),))).content
    assert [(row.action, row.options) for row in rows[:2]] == [("Billing", ("Billing", "infra"))] * 2


@pytest.mark.parametrize("seed", range(4))
def test_a_common_opening_never_takes_most_rows_out_of_training(seed):
    write_rows("log.jsonl", [{"prompt": f"case {max(n, 90)}", "action": "ab"[n % 2]} for n in range(100)])
    kept, held = train_test_split(read_logged_choices(Source((Path("log.jsonl"),))).content, 16, seed)
    assert (len(kept), len(held)) == (91, 9)


def test_a_prompt_that_repeats_is_never_on_both_sides_of_the_split():
    write_rows("log.jsonl", [{"prompt": f"case {n % 10}", "action": "ab"[n % 3 > 0]} for n in range(50)])
    kept, held = train_test_split(read_logged_choices(Source((Path("log.jsonl"),))).content, 16, 0)
    assert (len(kept), len(held)) == (40, 2)
    assert not any(row.messages == other.messages for row in held for other in kept)


@pytest.mark.parametrize(
    ("algorithm", "row", "said"),
    [
        ("grpo", {"prompt": "a", "action": "bxc3", "options": "bxc3|Bxc3"}, "differ only in case"),
        ("sft", {"messages": [turn("user", "a")]}, "no user message with a reply"),
        ("sft", {"messages": [turn("assistant", "a")]}, "no user message with a reply"),
        ("sft", {"messages": [turn("user", "a"), turn("tool", "b")]}, "role 'tool'"),
        ("sft", {"messages": [turn("user", "a"), turn("assistant", None, tool_calls=[{}])]}, "names no tool"),
        (
            "sft",
            {"messages": [turn("user", "a"), turn("assistant", "b")], "tools": ["x"]},
            "not a JSON schema",
        ),
        (
            "sft",
            {
                "messages": [
                    turn("user", "a"),
                    turn("assistant", None, tool_calls=[{"name": "x", "arguments": "{"}]),
                ]
            },
            "not a JSON object",
        ),
        ("sft", {"messages": [turn("user", "a"), turn("assistant", " ")]}, "message 2 is blank"),
        ("sft", {"messages": [turn("user", [{"type": "image_url"}])]}, "not text"),
        ("sft", {"messages": ["a"]}, "no role"),
        ("sft", {"messages": [turn("user", "a " * 3000), turn("assistant", "b")]}, "context holds 2,048"),
        ("grpo", {"prompt": "a", "action": "c", "options": ["a", "b"]}, "not among"),
        ("sft", {"messages": [turn("user", "a"), turn("assistant", "b", weight=0.5)]}, "Write 0 or 1"),
        ("grpo", {"prompt": "", "action": "b"}, "the prompt is blank"),
        ("grpo", {"prompt": "a", "action": ""}, "one line"),
        ("grpo", {"prompt": "a", "action": "N/A"}, "one line"),
        ("grpo", {"prompt": "a " * 3000, "action": "b"}, "context"),
    ],
)
def test_a_bad_row_is_named(cli, algorithm, row, said):
    good = (
        {"prompt": "a", "action": "a"}
        if algorithm == "grpo"
        else {"messages": [turn("user", "a"), turn("assistant", "b")]}
    )
    write_rows("rows.jsonl", [good, row])
    found = message(cli(f"train {algorithm} {toy()} --data rows.jsonl --out out"))
    assert "rows.jsonl, line 2" in found and said in found
