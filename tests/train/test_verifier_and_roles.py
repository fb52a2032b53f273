"""Training for reasoning: the verifier, a reward for each step, and the remedies' roles."""

import json
import re
from pathlib import Path

import pytest

from knowdo.core.model import ModelOutput
from knowdo.data.files import Source
from knowdo.data.items.solutions import Solution, SolutionSet, read_solutions
from knowdo.models.local.loading import load_chat
from knowdo.models.local.model import TextCompletion
from knowdo.train import ppo, verifier
from knowdo.train.rollouts import RolloutSession

from solvers import audited, judge, working
from tests.conftest import PUBLIC, trail
from toys import QUIET, learner_and_trainer, log, sets, toy, write_rows

pytestmark = pytest.mark.usefixtures("undrawn")
MATHS = PUBLIC / "maths"
PLAIN = "--set dtype=float32 --set device=cpu"


def exported(cli, line):
    Path("set.jsonl").unlink(missing_ok=True)
    done = cli(f"train {line} --export set.jsonl")
    assert done.status == 0, done.err
    rows = map(json.loads, Path("set.jsonl").read_text().splitlines())
    return [(row["messages"][-2]["content"], row["messages"][-1]["content"]) for row in rows]


@pytest.fixture
def labelled():
    """A step is wrong where it says outage. The wrong solutions agree, so a vote takes them."""
    solutions = [(["refund", "Answer: 1"], -1), (["outage", "Answer: 2"], 0)]
    solutions.append((["refund", "outage", "Answer: 2"], 1))
    rows = [{"problem": f"x {n}", "steps": steps, "label": at} for n in range(60) for steps, at in solutions]
    return write_rows("steps.jsonl", rows)


@pytest.mark.slow
def test_a_verifier_learns_labelled_steps_and_then_serves_best_of_n(cli, labelled):
    line = f"train verifier {toy()} --data {labelled} --steps 80 {PLAIN} --json "
    line += sets(learning_rate=0.01, test_samples=6, batch_size=1)
    figures = {k: one["value"] for k, one in json.loads(cli(f"{line} --out v").out)["verifier"].items()}
    assert [figures[name] for name in ("first_error", "best", "vote", "any")] == [1, 1, 0, 1]
    assert figures["random"] == figures["first_error_constant"] == pytest.approx(1 / 3)
    control = json.loads(cli(f"{line} --set shuffle=true --out control").out)["verifier"]
    assert control["first_error"]["value"] < 1

    replies = iter(["outage\nAnswer: 2", "refund\nAnswer: 1", "refund\noutage\nAnswer: 2", "Answer: 2"])
    _, run, _ = audited(lambda text: next(replies), "best-of-n:samples=3,model=hf:v", rows=[("x 99", 1)])
    assert trail(run)[0]["acts"][0]["picked"] == 1


def test_the_figures_of_a_verifier_by_hand(monkeypatch):
    ends = [Solution((f"Answer: {n}",), n == 1) for n in (1, 2, 3, 3)]
    tie = [Solution((f"Answer: {n}",), n == 1) for n in (1, 2)]
    steps = [Solution(("a", "b"), False, 1), Solution(("a", "c"), False, 1), Solution(("a", "d"), True, 2)]
    chances = [[[0.6], [0.1], [0.4], [0.4]], [[0.2], [0.9]], [[0.9, 0.2], [0.4, 0.2], [0.9, 0.8]]]
    monkeypatch.setattr(verifier, "step_probabilities", lambda *_: chances)
    held = [SolutionSet("", str(at), tuple(own)) for at, own in enumerate((ends, tie, steps))]
    found = {name: one.estimate.value for name, one in verifier.verifier_metrics(None, held).items()}
    wanted = {"first_error": 2 / 3, "first_error_faulty": 0.5, "first_error_sound": 1, "best_over_vote": 0.25}
    wanted |= {"random": 0.375, "vote": 0.25, "best": 0.5, "weighted": 0, "any": 1}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize("labels", ["", "--set rollouts=2"])
def test_code_and_rollouts_both_put_the_blame_on_the_first_wrong_step(cli, monkeypatch, labels):
    async def reply(session, name, request):
        """Its solutions go wrong at the first step, the second, or not at all; and it never recovers."""
        right = working(request.messages[-1]["content"])
        if request.config.prefill.text:
            on_course = "\n".join(right).startswith(request.config.prefill.text)
            return ModelOutput("\n".join(right) if on_course else request.config.prefill.text + "Answer: 99")
        wrong = ["1 + 98 = 99", "99 + 0 = 99", "Answer: 99"]
        at = (0, 1, 3)[int(name[-1])]
        return ModelOutput("\n".join(right[:at] + wrong[at:]))

    monkeypatch.setattr(RolloutSession, "generate", reply)
    examples = exported(cli, f"verifier {toy()} --world reasoning --steps 1 --set solutions=3 {labels}")
    assert len(examples) == 4 * 5 and all(said == judge(prompt) for prompt, said in examples)


def test_labels_are_read_in_each_published_form():
    steps = ["Step 1: a <<1+1=2>>2", "b", "c"]
    forms = [
        {"problem": "p", "steps": steps, "first_error": 1},
        {"prompt": "p", "completions": steps, "labels": [True, False, False]},
        {"question": "p", "solution": "\r\n".join(steps), "error_step": "1.0", "is_correct": "no"},
    ]
    for form in forms:
        (problem,) = read_solutions(Source((Path(write_rows("one.jsonl", [form])),))).content
        assert problem.solutions == (Solution(("a 2", "b", "c"), False, 1),)


@pytest.mark.skipif(not MATHS.is_dir(), reason="needs GSM8K and MR-GSM8K")
def test_mr_gsm8k_and_the_model_solutions_are_joined_by_problem():
    files = MATHS / "mr-gsm8k/processed_test.json", MATHS / "gsm8k/example_model_solutions.jsonl"
    problems = read_solutions(Source(files)).content
    ends = [one.sound is None for problem in problems for one in problem.solutions]
    assert (ends.count(False), ends.count(True)) == (1418, 4 * 1319) and len(problems) < 1330


def test_a_reply_is_cut_into_steps_that_hold_all_its_tokens():
    chat = load_chat(toy().removeprefix("hf:"))
    tokens = chat.encode("x 1\n\n.\n tea\n<end>")
    draw = TextCompletion((2,), tokens, tuple(map(float, range(len(tokens)))))
    (first, one), (second, two) = ppo.split_steps(draw, chat)
    assert (first, second.split()) == ("x 1", [".", "tea"]) and two.prefix == (2, *one.tokens)
    assert (one.tokens + two.tokens, one.logprobs + two.logprobs) == (tokens, draw.logprobs)


def test_a_steps_advantage_is_against_the_same_step_of_its_group():
    gains = ppo.step_advantages([[1, 3], [3], [5, 0], [5, 4]], 2)
    size = (10 / 7) ** 0.5
    assert [gain * size for own in gains for gain in own] == pytest.approx([-1, 0, 1, 0, -2, 0, 2])


@pytest.mark.slow
def test_ppo_learns_from_the_verifier_alone_to_avoid_the_step_that_it_doubts(cli, labelled):
    replies = [f"{word}\nAnswer: 1" for word in ("refund", "outage")]
    talk = [{"system": "x", "prompt": f"x {n}", "completion": reply} for n in range(8) for reply in replies]
    write_rows("talk.jsonl", talk)
    write_rows("own.jsonl", [{"question": f"x {n}", "answer": 1} for n in range(8)])
    model, fast = toy(), f"{QUIET} {sets(learning_rate=0.02, embeddings=True)}"
    assert cli(f"train sft {model} --data talk.jsonl --steps 40 {fast} --out both").status == 0
    assert cli(f"train verifier {model} --data {labelled} --steps 40 {fast} --out v").status == 0
    values = sets(
        verifier="hf:v",
        reward="verifier",
        learning_rate=0.003,
        warmup_steps=0,
        system="x",
        max_tokens=10,
        kl_coef=0,
        episodes=32,
        group_size=4,
    )
    done = cli(f"train ppo hf:both --world reasoning --data own.jsonl --steps 10 {QUIET} {values} --out p")
    assert done.status == 0, done.err
    doubts = [row["doubt"] for row in log("p")]
    assert sum(doubts[:2]) / 2 > 0.2 and sum(doubts[-3:]) / 3 < sum(doubts[:2]) / 4


def test_each_role_is_taught_on_the_very_prompt_that_its_remedy_sends(cli):
    def teacher(text):
        if text.startswith("Break"):
            return "1. What first?"
        return "\n".join(working(text, slip="5" in text))

    summary, run, heard = audited(teacher, "decompose", samples=12)
    solved = round(12 * summary["metrics"]["accuracy"]["value"])
    for role, start in (("decomposer", "1. What"), ("solver", "")):
        examples = exported(cli, f"sft {toy()} --data {run} --set lesson={role} --set test_samples=0")
        assert 0 < len(examples) == solved < 12 and all(
            p in heard and r.startswith(start) for p, r in examples
        )
        assert not any("5" in prompt for prompt, _ in examples)
    (prompt, parts), *_ = exported(cli, "sft hf:toy --world reasoning --set lesson=decomposer --steps 1")
    assert (
        prompt[:80] == next(text for text in heard if text.startswith("Break"))[:80] and parts.count("?") == 2
    )
    examples = exported(cli, "sft hf:toy --world reasoning --set lesson=solver --steps 1")
    assert all(
        "sub-questions" in prompt and reply.splitlines() == working(prompt) for prompt, reply in examples
    )


def test_the_critic_is_taught_all_four_judgments_truly(cli):
    line = f"sft {toy()} --world reasoning --set lesson=critic --set problems=documents --steps 4"
    examples = exported(cli, line)
    assert {reply[8:] for _, reply in examples} == {"Yes", "No", "All", "Part", "None", "1", "5"}
    for prompt, reply in examples:
        source = re.search(r"Passage from (.*):\n(.*)", prompt)
        if prompt.startswith("Does the passage"):
            assert (source[1] in prompt.partition("Passage from")[0]) == (reply == "Answer: Yes")
        elif prompt.startswith("How much"):
            told = re.findall(r"\d+|[A-Z]\w+", prompt.partition("Reply: ")[2])
            assert all(word in source[2] for word in told) == (reply == "Answer: All")
    _, trainer = learner_and_trainer(
        "sft", "hf:toy", "reasoning", lesson="critic", problems="documents", batch_size=2
    )
    assert trainer.train_step(0, {})["loss"] > 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("verifier hf:toy", "--world reasoning, or --data FILE"),
        ("verifier hf:toy --data outcome.jsonl", "--column first_error=NAME"),
        ("verifier hf:toy --data far.jsonl", "line 1"),
        ("verifier hf:toy --data far.jsonl --set rollouts=2", "no effect"),
        ("verifier hf:toy --world reasoning --set solver=openai:m", "local models only"),
        ("sft hf:toy --world reasoning", "decomposer, solver, critic"),
        ("sft hf:toy --world reasoning --set lesson=critic", "problems=documents"),
        ("sft hf:toy --world premise --set lesson=solver", "for --world reasoning"),
        ("sft hf:toy --data far.jsonl --set lesson=solver", "is not a run"),
        ("ppo hf:toy --world reasoning --set reward=verifier", "verifier=hf:DIR"),
        ("ppo hf:toy --world bandit --set verifier=hf:toy", "no effect"),
    ],
)
def test_training_that_cannot_work_is_refused(cli, line, cause):
    write_rows("outcome.jsonl", [{"problem": "p", "steps": ["a", "b"], "label": 1}])
    write_rows("far.jsonl", [{"problem": "p", "steps": ["a", "b"], "first_error": 2}])
    assert cause in cli(f"train {line} --out o").refusal()


def test_a_verifiers_prompt_stays_what_users_verifiers_learned():
    _, _, heard = audited(lambda text: "a\nb", "best-of-n:samples=2", rows=[("Q?", 1)])
    assert (
        "A problem follows, and the start of a solution. Is every step of it correct so far? "
        'Reply only with "Answer: Yes" or "Answer: No".\n\nProblem: Q?\n\nSolution:\na\nb'
    ) in heard


def test_with_writing_a_verifier_also_learns_the_tokens_of_right_steps_alone(labelled):
    learner, sft = learner_and_trainer(
        "verifier", toy(), more={"data": [Path(labelled)]}, batch_size=1, writing=0.5
    )
    echoes = {}
    for lesson in sft.examples(0):
        target = sft.encoder.encode(lesson)
        text = learner.chat.decode(target.completions[-1].tokens) if target.weights[-1] == 0.5 else None
        echoes[lesson.messages[-1]["content"].partition("Solution:\n")[2]] = text
    assert echoes == {
        "refund": "refund",
        "refund\nAnswer: 1": "Answer: 1",
        "outage": None,
        "refund\noutage": None,
    }
