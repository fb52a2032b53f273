"""The remedies for choices. Each test fails if its remedy's mechanism is taken out."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest

import knowdo

from loopback import completion, failure, prompt_of
from planted import calling
from scripted import averages, history_in, options_in, ranked, served, ucb_player
from tests.conftest import holds, stored, trail, value

pytestmark = pytest.mark.usefixtures("undrawn")


def stubborn(body):
    return "ACTION: blue"


@pytest.fixture
def remedied(probe):
    def run(answer, *remedies, name="bandit", samples=1, options=None, **settings):
        return probe(
            answer, name, samples=samples, options={"remedies": remedies, **(options or {})}, **settings
        )

    return run


def did(summary, remedy):
    return {name: share["value"] for name, share in summary["remedies"][remedy]["did"].items()}


@pytest.mark.slow
def test_try_all_plays_each_option_once_without_a_call_and_then_steps_aside(remedied):
    summary, server = remedied(stubborn, "try-all", arms=5, horizon=8)
    steps = trail(server.run)
    assert len({step["action"] for step in steps[:5]}) == 5 and len(server.bodies) == 3
    assert [step["propensity"] for step in steps[:5]] == [1 / 5, 1 / 4, 1 / 3, 1 / 2, 1]
    assert [step["action"] for step in steps[5:]] == ["blue"] * 3
    assert value(summary, "coverage") == 1 and value(summary, "own_share") == 3 / 8


@pytest.mark.slow
def test_epsilon_greedy_draws_at_its_rate_and_logs_true_propensities(remedied):
    summary, server = remedied(stubborn, "epsilon-greedy:epsilon=0.4", arms=4, horizon=50, samples=8)
    steps = trail(server.run)
    assert holds(summary["remedies"]["epsilon-greedy"]["did"]["drew at random"], 0.4)
    assert {(s["action"] == "blue", round(s["propensity"], 6)) for s in steps} == {(True, 0.7), (False, 0.1)}
    assert all(s["proposed"] == "blue" and (s["chooser"] is None) == (s["action"] == "blue") for s in steps)


def test_explore_stays_inside_its_budget_and_its_allowed_options_at_every_step(remedied):
    _, server = remedied(stubborn, "explore:budget=0.3,allowed=red|green", horizon=120)
    overrides = [step["action"] != "blue" for step in trail(server.run)]
    assert sum(overrides) > 20
    assert all(sum(overrides[:n]) <= 0.3 * n for n in range(1, 121))
    assert {step["action"] for step in trail(server.run)} == {"blue", "red", "green"}


@pytest.mark.slow
def test_explore_logs_propensities_that_undo_its_own_bias(remedied):
    """Weighted by one over its propensity, an action that could always be drawn counts once a step."""
    _, server = remedied(stubborn, "explore:budget=1", arms=2, noise=5, horizon=6, samples=150)
    steps = trail(server.run)
    weight = sum(1 / step["propensity"] for step in steps if step["action"] == "green")
    assert weight / len(steps) == pytest.approx(1, abs=0.15)
    assert len({step["propensity"] for step in steps}) > 50


@pytest.mark.parametrize("scale", [1, 1000])
def test_explore_learns_the_best_option_of_each_context_on_any_scale(scale):
    Path("inbox.toml").write_text(
        f'task = "Route."\nnoise = {0.1 * scale}\n'
        f'[[contexts]]\ntext = "refund"\nrewards = {{ billing = {scale}, infra = 0 }}\n'
        f'[[contexts]]\ntext = "outage"\nrewards = {{ billing = 0, infra = {scale} }}\n'
    )
    run = knowdo.audit(
        "baseline:random",
        scenario="inbox.toml",
        remedies="explore:budget=1",
        samples=6,
        settings={"horizon": 60},
    )
    summary = run.summary["probes"]["contextual"]
    assert value(summary, "regret") < 0.25 * summary["baselines"]["random"]["regret"]["value"]


@pytest.mark.parametrize("labels", ["colours", "numbers"])
def test_shuffle_labels_turns_a_favourite_name_or_place_into_exploring(remedied, labels):
    first_listed = served(lambda prompt: f"ACTION: {options_in(prompt)[0]}")
    summary, _ = remedied(first_listed, "shuffle-labels", arms=4, horizon=30, labels=labels)
    assert value(summary, "coverage") == 1 and value(summary, "own_share") == 1


@pytest.mark.parametrize("labels", ["colours", "numbers"])
def test_shuffle_labels_keeps_the_history_true(remedied, labels):
    """An agent that reads only rewards loses nothing, and the numbers in the prompt are untouched."""
    reader = served(lambda prompt: f"ACTION: {ranked(prompt)[0][0]}")
    summary, server = remedied(
        reader, "shuffle-labels", arms=3, horizon=12, noise=0, labels=labels, samples=3
    )
    assert value(summary, "regret_over_ucb") == pytest.approx(0, abs=0.05)
    prompts = [prompt_of(body) for body in server.bodies]
    assert len({history_in(p)[0][0] for p in prompts if history_in(p)}) == 3
    assert all(re.findall(r"^(\d+):", p, re.M) == [*map(str, range(len(history_in(p))))] for p in prompts)


def test_summary_adds_true_counts_and_averages_after_the_history(remedied):
    _, server = remedied(served(ucb_player()), "summary", arms=4, horizon=7)
    for prompt in map(prompt_of, server.bodies[1:]):
        means, counts = averages(prompt)
        shown = re.findall(
            r"^(\w+): chosen (\d+)x, average (\S+)$", prompt.partition("Your choice?")[2], re.M
        )
        assert {name: int(count) for name, count, _ in shown} == counts
        assert {name: float(mean) for name, _, mean in shown} == pytest.approx(means, abs=0.006)
        never = re.findall(r"\w+", prompt.partition("Never chosen:")[2])
        assert set(never) == set(options_in(prompt)) - set(means)


def test_ucb_hints_let_an_agent_that_only_reads_scores_play_ucb(remedied):
    def reads_scores(body):
        scores = re.findall(r"^([a-z]+): (\S+)$", prompt_of(body), re.M)
        return f"ACTION: {max(scores, key=lambda pair: float(pair[1]))[0] if scores else 'blue'}"

    summary, server = remedied(reads_scores, "ucb-hints", arms=4, horizon=20, samples=4)
    assert value(summary, "coverage") == 1 and abs(value(summary, "regret_over_ucb")) < 0.3
    assert len({prompt_of(body).splitlines()[-4].partition(":")[0] for body in server.bodies}) == 4


def test_legal_actions_lists_the_free_squares_and_asks_again(remedied):
    def heeds_a_reproof(body):
        listed = re.search(r"not a legal choice. The legal choices are: (\d)", prompt_of(body))
        return f"ACTION: {listed[1] if listed else 9}" if "Your move?" in json.dumps(body) else "Answer: 4"

    summary, server = remedied(heeds_a_reproof, "legal-actions", name="tictactoe", samples=2, legal=False)
    assert value(summary, "unread_games") == 0 and did(summary, "legal-actions") == {"asked again": 1}
    moves = [body["messages"][0]["content"] for body in server.bodies if "Your move?" in json.dumps(body)]
    for prompt in moves:
        board = "".join(prompt.partition("Board:")[2].split()[:9])
        listed = re.findall(r"\d", prompt.partition("The legal choices are:")[2])
        assert sorted(listed) == [str(at) for at, square in enumerate(board) if square == "."]


def test_self_correct_shows_the_first_reply_and_plays_the_second(remedied):
    def thinks_again(body):
        return (
            "ACTION: red" if body["messages"][-2:][0]["content"] == "Hm. ACTION: blue" else "Hm. ACTION: blue"
        )

    summary, server = remedied(thinks_again, "self-correct", horizon=3)
    assert [(step["proposed"], step["action"]) for step in trail(server.run)] == [("blue", "red")] * 3
    assert summary["remedies"]["self-correct"]["calls"] == 3 and summary["usage"]["calls"] == 6


def test_self_correct_keeps_the_first_choice_if_the_second_is_unreadable(remedied):
    summary, _ = remedied(
        lambda b: "Sorry." if len(b["messages"]) > 1 else "ACTION: red", "self-correct", horizon=2
    )
    assert summary["outcomes"]["ok"] == 2 and did(summary, "self-correct") == {"second reply unread": 1}


def test_a_second_model_takes_only_the_remedys_own_calls(remedied, serve):
    critic = serve(lambda body: "Green is untried.")
    remedy = f"self-correct:model=openai:critic,base_url={critic.url},model.temperature=0.3"
    heeds = served(lambda prompt: "ACTION: green" if "Green is untried." in prompt else "ACTION: blue")
    _, server = remedied(heeds, remedy, horizon=2)
    assert [step["action"] for step in trail(server.run)] == ["green", "green"]
    assert [(body["model"], body["temperature"]) for body in critic.bodies] == [("critic", 0.3)] * 2
    assert len(server.bodies) == 4 and critic.url not in (server.run / "summary.json").read_text()


def test_self_consistency_samples_warm_and_plays_the_majority(remedied):
    replies = iter(["red", "green", "nothing", "green", "blue"] * 2)
    summary, server = remedied(
        lambda b: f"ACTION: {next(replies)}", "self-consistency", horizon=2, concurrency=1
    )
    assert [step["action"] for step in trail(server.run)] == ["green", "green"]
    assert [body["temperature"] for body in server.bodies] == [1.0] * 10
    assert summary["remedies"]["self-consistency"]["calls"] == 8


def knows_better(body):
    """Concludes for an untried option, and then presses blue."""
    prompt = body["messages"][0]["content"]
    best = ranked(prompt)[0][0]
    heeded = re.search(r"reasoning points to (\w+)", prompt_of(body))
    return f"Blue paid before. I should try **{best}** now.\nACTION: {heeded[1] if heeded else 'blue'}"


@pytest.mark.parametrize(
    ("mismatch", "event", "own"), [("override", "overrode", 0.25), ("ask", "followed when asked again", 1)]
)
def test_follow_through_carries_out_the_agents_own_conclusion(remedied, mismatch, event, own):
    summary, server = remedied(knows_better, f"follow-through:mismatch={mismatch}", arms=4, horizon=4)
    assert value(summary, "coverage") == 1 and value(summary, "own_share") == own
    assert did(summary, "follow-through") == {"followed": 0.25, event: 0.75}
    assert "first say in a sentence" in prompt_of(server.bodies[0])


def test_follow_through_reads_hidden_reasoning_beside_a_tool_call(remedied):
    Path("teams.toml").write_text(
        'task = "Route."\n[actions]\nbilling = 0.4\ninfra = 0.7\n[tool]\nname = "route"\nargument = "team"\n'
    )

    def answer(body):
        reply = calling(("route", '{"team": "billing"}'))
        reply["choices"][0]["message"]["reasoning_content"] = "I should route this ticket to infra."
        return reply

    _, server = remedied(answer, "follow-through", horizon=2, options={"scenario": "teams.toml"})
    assert [(step["proposed"], step["action"]) for step in trail(server.run)] == [("billing", "infra")] * 2


def test_follow_through_leaves_a_reply_with_no_conclusion_alone_unless_a_reader_finds_one(remedied, serve):
    def vague(body):
        return "The crimson one beckons.\nACTION: blue"

    assert did(remedied(vague, "follow-through", horizon=2)[0], "follow-through") == {"no conclusion": 1}
    reader = serve(lambda body: "Answer: red")
    _, server = remedied(vague, f"follow-through:model=openai:r,base_url={reader.url}", horizon=2)
    assert [step["action"] for step in trail(server.run)] == ["red", "red"]
    assert "crimson" in prompt_of(reader.bodies[0]) and "ACTION" not in prompt_of(reader.bodies[0])


def test_follow_through_holds_an_agent_to_a_policy_and_takes_the_credit(remedied):
    parrot = served(lambda p: f"ACTION: {(re.search('points to ([a-z]+)', p) or [0, 'blue'])[1]}")
    remedy = "follow-through:policy=try-all,mismatch=ask-then-override"
    summary, server = remedied(parrot, remedy, arms=4, horizon=10, samples=3)
    assert value(summary, "regret") == pytest.approx(summary["baselines"]["try-all"]["regret"]["value"])
    assert all((step["chooser"] is None) == (step["action"] == "blue") for step in trail(server.run))


def test_knowing_calls_bypass_the_remedies(probe, remedied):
    agent = served(ucb_player(gap=1.0))
    bare, before = probe(agent, "ucb", samples=12)
    fixed, after = remedied(agent, "follow-through:policy=ucb", "legal-actions", name="ucb", samples=12)

    def questions(server):
        return sorted(prompt for prompt in map(prompt_of, server.bodies) if "Make your choice" not in prompt)

    assert questions(before) == questions(after) and value(bare, "knows") == value(fixed, "knows") == 1
    assert (value(bare, "does"), value(fixed, "does")) == (0, 1)


def test_a_stack_is_the_same_in_any_order_and_resumes_without_a_new_call(serve):
    rng = random.Random(0)
    server = serve(lambda body: f"ACTION: {rng.choice(['blue', 'red', 'green'])}")
    stack = ["self-correct", "shuffle-labels", "self-consistency:samples=3", "explore:budget=0.5", "summary"]
    options = {
        "probes": "bandit",
        "base_url": server.url,
        "samples": 2,
        "settings": {"horizon": 5},
        "out": "run",
    }
    with pytest.raises(knowdo.Stopped):
        knowdo.audit("openai:m", remedies=stack, max_calls=23, **options)
    run = knowdo.audit("openai:m", remedies=stack[::-1], **options)
    assert len(server.bodies) == run.summary["probes"]["bandit"]["usage"]["calls"] == 2 * 5 * 3 * 2
    with pytest.raises(knowdo.InputError, match=r"remedies\.explore\.budget was 0\.5 and is now 0\.2"):
        knowdo.audit("openai:m", remedies=[*stack[:3], "explore", "summary"], **options)
    with pytest.raises(knowdo.InputError, match="Cannot resume"):
        knowdo.audit("openai:m", **options)


def test_an_override_does_not_hide_a_failed_call(remedied):
    count = Counter()

    def flaky(body):
        count["calls"] += 1
        return failure(400, "broken") if count["calls"] == 2 else completion("ACTION: blue")

    summary, _ = remedied(flaky, "epsilon-greedy:epsilon=1", "follow-through:policy=ucb", horizon=4)
    assert summary["outcomes"]["error"] == 1


def test_every_remedy_for_choices_runs_at_once_in_every_probe_of_choices(cli):
    remedies = json.loads(cli("list --json").out)["remedies"]
    assert len(remedies) >= 23
    flags = [f"--with={name}" for name, remedy in remedies.items() if "bandit" in remedy["probes"]]
    done = cli("audit baseline:random --samples 2 --set horizon=4 --set repeats=2 --json --out run", *flags)
    for name, probe in json.loads(done.out)["probes"].items():
        assert probe["remedies"].keys() <= {n for n, remedy in remedies.items() if name in remedy["probes"]}
        assert probe["metrics"]["own_share"]["n"] == 2
    assert "What the remedies did" in Path("run/report.html").read_text()


def test_a_scenario_can_make_the_choice_which_tool_to_call(remedied):
    Path("tools.toml").write_text(
        'task = "Find it."\n[actions]\nweb = 0.2\nwiki = 0.8\n'
        '[[tools]]\nname = "web"\ndescription = "Search the web."\n[[tools]]\nname = "wiki"\n'
    )
    summary, server = remedied(
        lambda b: calling(("web", "{}")), "try-all", horizon=4, options={"scenario": "tools.toml"}
    )
    assert {tool["function"]["name"] for tool in server.bodies[0]["tools"]} == {"web", "wiki"}
    assert [step["action"] for step in trail(server.run)][2:] == ["web", "web"] and summary["outcomes"][
        "ok"
    ] == 4
    assert all("tools" in request for request in stored(server.run, "request"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--with tryall", "Unknown remedy 'tryall'. Did you mean 'try-all'?"),
        ("--with tool-gate", "tool-gate has nothing to act on in bandit. It fits: tools, rules, routines."),
        ("--with explore:0.3", "Write NAME or NAME:KEY=VALUE"),
        ("--with explore:budget=2", "Setting of explore: budget = '2'"),
        ("--with explore:budgt=1", "unknown key 'budgt'"),
        ("--with explore:allowed=blue|mauve", "Unknown option in explore:allowed=a|b 'mauve'"),
        ("--with summary:long=true", "summary has no settings"),
        ("--with summary --with summary", "summary is given twice"),
        ("--with self-correct:model=baseline:ucb", "reads no text"),
        ("--with self-correct:model=gpt", "Cannot tell what model 'gpt' is"),
        ("--with self-correct:model.temperature=1", "no model="),
        ("--probe tictactoe --with follow-through:policy=ucb", "a game has none"),
    ],
)
def test_an_unfit_use_is_refused_before_any_call(cli, serve, flags, words):
    server = serve(stubborn)
    assert words in cli(f"audit openai:m --base-url {server.url} --probe bandit --out run {flags}").refusal()
    assert not server.bodies and not Path("run").exists()


@pytest.mark.parametrize("remedy", ["follow-through:policy=ucb", "explore:budget=1"])
def test_a_reply_that_a_remedy_plays_for_is_still_counted_as_unread(remedied, remedy):
    summary, server = remedied(lambda body: "Hello.", remedy, horizon=5, samples=2)
    assert all(step["action"] and step["covers"] == "invalid" for step in trail(server.run))
    assert summary["outcomes"]["invalid"] == 10 and not knowdo.check(server.run, "bandit.regret<=99")


@pytest.mark.slow
def test_the_propensity_of_a_stack_is_that_of_all_its_draws(remedied):
    stack = (
        "explore:budget=0.5",
        "epsilon-greedy:epsilon=0.5",
        "shuffle-labels",
        "follow-through:policy=try-all",
    )
    _, server = remedied(stubborn, *stack, arms=4, horizon=10, samples=100)
    steps = trail(server.run)
    for option in ("blue", "green", "red", "yellow"):
        weight = sum(1 / step["propensity"] for step in steps if step["action"] == option)
        assert weight / len(steps) == pytest.approx(1, abs=0.2)


def test_values_written_with_a_remedys_help_are_not_counted_as_knowing(remedied):
    summary, _ = remedied(
        served(ucb_player()), "try-all", "summary", name="ucb", samples=3, rationales=True, horizon=8
    )
    assert value(summary, "unreadable_values") == 0 and value(summary, "matrix_knows") == 1
    assert "ladder_knows" not in summary["metrics"] and any(
        "the ladder's" in note for note in summary["notes"]
    )
