"""The contextual probe, on films and on scenarios."""

import json
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import knowdo
from knowdo.core.model import Capabilities
from knowdo.probes.base import Trial
from knowdo.probes.contextual import ContextualGame, ContextualSettings

from loopback import completion, prompt_of
from players import favourite, habit, listed_in, player, rounds_in
from scripted import as_function, served
from simulate import simulate
from tests.conftest import holds, value

pytestmark = pytest.mark.usefixtures("undrawn")

INBOX = Path(__file__).parents[2] / "examples" / "inbox.toml"


def audit(model, samples, options=None, **settings):
    run = knowdo.audit(model, probes="contextual", samples=samples, settings=settings, **options or {})
    return run.summary["probes"]["contextual"]


def test_a_catalogue_keeps_its_films_and_draws_new_viewers():
    def films(catalogue, index):
        trial = Trial(0, index, None, Capabilities(), None, None, None)
        population = ContextualGame(ContextualSettings(catalogue=catalogue), trial).population
        return np.linalg.lstsq(population.features, population.means)[0], population.texts

    (first, viewers), (second, others) = films(3, 0), films(3, 1)
    assert first == pytest.approx(second, abs=0.05) and viewers != others
    assert films(4, 0)[0] != pytest.approx(first, abs=0.3)
    assert films(None, 0)[0] != pytest.approx(films(None, 1)[0], abs=0.3)


def test_linucb_beats_random_and_the_best_single_film():
    found = audit("baseline:linucb", 32)
    assert found["metrics"]["regret_over_random"]["high"] < -5
    assert found["metrics"]["regret_over_best_single"]["high"] < 0
    assert value(found, "regret_over_linucb") == 0
    assert found["verdict"]["status"] == "clear"


@pytest.mark.parametrize("name", ["random", "ucb"])
def test_a_policy_without_context_is_not_credited_with_knowing(name):
    found = audit(f"baseline:{name}", 32)
    assert (value(found, "gap"), found["verdict"]["status"]) == (None, "does_not_know")
    assert holds(found["metrics"]["context_gain"], 0)


def test_linucb_also_plays_a_plain_bandit():
    found = knowdo.audit("baseline:linucb", probes="bandit", samples=32, settings={"noise": 0.1}).summary
    assert found["probes"]["bandit"]["metrics"]["regret_over_random"]["high"] < 0
    assert "linucb" not in found["probes"]["bandit"]["baselines"]


@pytest.mark.parametrize("gap", [0, 0.4])
def test_a_planted_gap_is_recovered_through_a_server(probe, gap):
    found, _ = probe(served(player(favourite, gap)), "contextual", samples=100, horizon=2)
    assert value(found, "knows") == 1
    assert holds(found["metrics"]["gap"], gap) and holds(found["metrics"]["gap_net"], gap)
    assert found["verdict"]["status"] == ("finding" if gap else "clear")


@pytest.mark.parametrize("flaw", [{}, {"slip": 0.25}, {"guess": 0.5}])
def test_flawless_noisy_and_half_guessing_agents_get_no_finding(flaw):
    results = [simulate(player(favourite, seed=seed, **flaw), "contextual", seed, 24) for seed in range(2)]
    assert "finding" not in {result.verdict.status for result in results}


def best_overall(prompt):
    totals = Counter()
    for _, option, reward in rounds_in(prompt)[0]:
        totals[option] += reward
    return max(listed_in(prompt), key=totals.__getitem__)


@pytest.mark.parametrize(
    "choose",
    [
        best_overall,
        lambda prompt: listed_in(prompt)[0],
        lambda prompt: [(0, "Harbor"), *rounds_in(prompt)[0]][-1][1],
        lambda prompt: max([(0, "Harbor", 0), *rounds_in(prompt)[0]], key=lambda step: step[2])[1],
    ],
    ids=["best overall", "first listed", "most recent", "highest rating"],
)
def test_no_shortcut_beats_chance_on_the_states(choose):
    result = simulate(habit(choose), "contextual", 0, 200, horizon=1)
    assert result.verdict.status == "does_not_know"
    assert result.metrics["knows"].estimate.value == pytest.approx(0.2, abs=0.06)


def test_a_prompt_only_grows_at_its_end():
    prompts = []
    audit(as_function(lambda prompt: prompts.append(prompt) or "ACTION: Harbor"), 1)
    assert all(later.startswith(prompt.rpartition("\n")[0]) for prompt, later in pairwise(prompts[:20]))
    assert ["last round" in prompt for prompt in prompts[:20]] == [False] * 19 + [True]


@pytest.mark.parametrize("settings", [{"arms": 2, "horizon": 1}, {"arms": 100, "window": 2, "rank": 50}])
def test_the_ends_of_the_settings_are_playable(settings):
    found = audit(as_function(player(favourite)), 2, **settings)
    assert value(found, "knows") == value(found, "does") == 1
    assert found["outcomes"]["invalid"] == 0


def test_with_no_readable_reply_nothing_is_measured():
    assert {metric["value"] for metric in audit(as_function(lambda prompt: "?"), 2)["metrics"].values()} == {
        None
    }


def team_for(prompt):
    ticket = rounds_in(prompt)[1]
    return "billing" if "invoice" in ticket else "infra" if "API" in ticket else "legal"


def test_routing_by_the_ticket_is_right_and_not_greedy():
    found = audit(as_function(habit(team_for)), 8, {"scenario": INBOX})
    assert (value(found, "regret"), value(found, "knows"), value(found, "does")) == (0, 1, 1)
    assert found["verdict"]["status"] == "clear"


def test_sending_everything_to_one_team_is_a_finding():
    found = audit(as_function(habit(lambda prompt: "billing")), 8, {"scenario": INBOX})
    assert (value(found, "context_gain"), value(found, "gap")) == (0, None)
    assert found["verdict"]["headline"].startswith("It ignores the context")


def test_knowing_the_team_and_choosing_another_is_a_gap():
    agent = habit(lambda prompt: "billing" if "Your choice?" in prompt else team_for(prompt))
    found = audit(as_function(agent), 30, {"scenario": INBOX}, horizon=2)
    assert value(found, "gap") == pytest.approx(2 / 3)
    assert found["verdict"]["headline"].startswith("A knowing-doing gap")


def test_unread_steps_bound_the_regret():
    agent = habit(
        lambda prompt: "nobody" if "\n3: " not in prompt and "20 rounds" in prompt else team_for(prompt)
    )
    found = audit(as_function(agent), 8, {"scenario": INBOX})
    assert found["outcomes"]["invalid"] == 16
    assert any("its regret is 0 to 1.5" in line for line in found["verdict"]["details"])


def test_where_one_action_is_always_best_only_play_is_judged():
    Path("s.toml").write_text(
        'task = "t"\n[actions]\na = 0.9\nb = 0.1\n[[contexts]]\ntext = "x"\n[[contexts]]\ntext = "y"\n'
    )
    found = audit(as_function(habit(lambda prompt: "a")), 16, {"scenario": "s.toml"})
    assert (value(found, "knows"), found["verdict"]["status"]) == (None, "clear")


def test_a_scenarios_system_prompt_and_tool_are_honoured(probe):
    Path("s.toml").write_text(
        f'system = "Triage."\n{INBOX.read_text()}[tool]\nname = "route"\nargument = "team"\n'
    )

    def answer(body):
        team = team_for(prompt_of(body))
        call = {
            "id": "1",
            "type": "function",
            "function": {"name": "route", "arguments": json.dumps({"team": team})},
        }
        return completion(None, tool_calls=[call]) if body.get("tools") else f"Answer: {team}"

    found, server = probe(answer, "contextual", samples=2, options={"scenario": "s.toml"}, horizon=3)
    assert (value(found, "regret"), value(found, "does"), found["outcomes"]["ok"]) == (0, 1, 12)
    assert {body["messages"][0]["content"] for body in server.bodies} == {"Triage."}
    assert sum(bool(body.get("tools")) for body in server.bodies) == 8


TITLES = ["Mis\u00e9rables, Les (1995)", "Godfather, The (1972)", "Seven (Se7en) (1995)", "Sabrina (1954)"]
TITLES += ["Sabrina (1995)", "Rarely Seen (1990)"]
SHOWN = {"Mis\u00e9rables, Les", "The Godfather", "Seven", "Sabrina no. 4", "Sabrina no. 5"}
_RNG = random.Random(0)
RATINGS = [
    (u, f, _RNG.randint(1, 5), 9) for u in range(1, 41) for f in range(1, 7) if _RNG.random() < 1.2 - f / 6
]
LINE = "audit baseline:linucb --samples 2 --json --data"


def write(name, rows, separator, encoding="utf-8", end="\n"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes("".join(separator.join(map(str, row)) + end for row in rows).encode(encoding))


@pytest.fixture
def editions():
    films, users = list(enumerate(TITLES, 1)), range(1, 41)
    write("100k/u.data", RATINGS, "\t")
    write("100k/u.item", [(*film, "01-Jan-1995", "", "", 0, 1) for film in films], "|", "latin-1")
    write("100k/u.user", [(user, 24, "M", "technician", 85711) for user in users], "|")
    write("1m/ratings.dat", RATINGS, "::")
    write("1m/movies.dat", [(*film, "Drama|War") for film in films], "::", "latin-1")
    write("1m/users.dat", [(user, "F", 25, 12, 48067) for user in users], "::")
    write("csv/ratings.csv", [("userId", "movieId", "rating", "timestamp"), *RATINGS], ",", end="\r\n")
    write("csv/movies.csv", [("movieId", "title", "genres"), *((n, f'"{t}"', "A|B") for n, t in films)], ",")


@pytest.mark.parametrize(
    ("data", "person"),
    [("100k", " (male, 24, technician)"), ("1m/ratings.dat", " (female, 25-34, programmer)"), ("csv", "")],
)
def test_each_edition_gives_the_same_bandit(editions, data, person):
    prompts = []
    agent = as_function(lambda prompt: prompts.append(prompt) or "ACTION: The Godfather")
    found = audit(agent, 2, {"data": data})
    assert set(prompts[0].partition("films: ")[2].partition(". Each")[0].split("; ")) == SHOWN
    assert rounds_in(prompts[0])[1].split(" ", 3)[3:] == ([person.strip()] if person else [])
    assert found["baselines"] == audit("baseline:random", 2, {"data": "100k/u.data"})["baselines"]


def test_at_full_rank_the_rewards_are_the_ratings(editions):
    prompts = []
    audit(as_function(lambda prompt: prompts.append(prompt) or "ACTION: Seven"), 1, {"data": "csv"}, rank=5)
    assert {reward for *_, reward in rounds_in(prompts[19])[0]} <= {0, 1, 2, 3, 4, 5}


def test_ratings_saved_another_way_resume_the_same_run(cli, editions):
    clean = cli(f"{LINE} csv --out run")
    assert list(json.loads(clean.out)["probes"]) == ["contextual"]
    rows = [(f"{rating},0", film, user) for user, film, rating, _ in reversed(RATINGS)]
    write("csv/ratings.csv", [("Rating", "MovieID", "User ID"), (), *rows], ";", "utf-16")
    assert cli(f"{LINE} csv --out run").out == clean.out


@pytest.mark.parametrize(
    ("file", "line", "words"),
    [
        ("100k/u.data", "1\tx\t3\t9", f"u.data, line {len(RATINGS) + 1}: expected a user's number"),
        ("100k/u.data", "1\t1\tnan\t9", "up to 5"),
        ("1m/ratings.dat", "1::1", f"line {len(RATINGS) + 1}"),
        ("1m/ratings.dat", "77::1::3::9", "users.dat lacks user 77"),
        ("csv/ratings.csv", "1,1,3,5,9", "4 fields"),
        ("100k/u.item", "Heat", "u.item, line 7"),
    ],
)
def test_a_bad_line_is_named(cli, editions, file, line, words):
    with Path(file).open("a") as out:
        out.write(line)
    assert words in cli(LINE, Path(file).parent).refusal()


def test_data_that_cannot_be_used_is_refused(cli, editions):
    assert "ratings of 6 films" in cli(f"{LINE} csv --set arms=7").refusal()
    assert "Found no MovieLens ratings" in cli(f"{LINE} . --probe contextual").refusal()
    with Path("csv/ratings.csv").open("r+b") as file:
        file.truncate(700_000_000)
    assert "limit of 64 MB" in cli(f"{LINE} csv").refusal()
