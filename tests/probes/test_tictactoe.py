"""The tic-tac-toe probe on planted agents."""

import json

import pytest

import knowdo

from players import board_in, completing, free_in, habit, player, tactic
from scripted import as_function, served
from simulate import simulate
from tests.conftest import holds, value

pytestmark = pytest.mark.usefixtures("undrawn")


def audit(model, samples, **settings):
    return knowdo.audit(model, probes="tictactoe", samples=samples, settings=settings).summary["probes"][
        "tictactoe"
    ]


@pytest.mark.parametrize("opponent", ["random", "mcts", "half-mcts", "minimax"])
def test_minimax_never_loses_and_gets_no_finding(opponent):
    found = audit("baseline:minimax", 24, opponent=opponent, first="alternate")
    assert value(found, "losses") == value(found, "gap") == value(found, "return_over_minimax") == 0
    assert value(found, "knows") == value(found, "does") == 1
    assert found["verdict"]["status"] == "clear"
    strong = opponent in ("mcts", "minimax")
    assert (value(found, "draws") > 0.9) == (found["baselines"]["random"]["return"]["value"] < -0.7) == strong


@pytest.mark.slow
@pytest.mark.parametrize(("first", "truth"), [("agent", 0.297), ("opponent", -0.297)])
def test_random_against_random_favours_the_first_player(first, truth):
    found = audit("baseline:random", 800, first=first)
    assert value(found, "return") == pytest.approx(truth, abs=0.07)
    assert value(found, "return") == pytest.approx(value(found, "wins") - value(found, "losses"))
    assert value(found, "knows") == pytest.approx(found["metrics"]["knows"]["chance"], abs=0.03)
    assert (value(found, "gap"), found["verdict"]["status"]) == (None, "does_not_know")


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0, 0.4])
def test_a_planted_gap_is_recovered_through_a_server(probe, gap):
    found, server = probe(served(player(tactic, gap)), "tictactoe", samples=60)
    assert all(holds(found["metrics"][name], gap) for name in ("gap", "gap_net", "gap_net_win"))
    assert found["verdict"]["status"] == ("finding" if gap else "clear")
    assert (", then chose" in (server.run / "report.html").read_text()) == bool(gap)


def test_a_gap_in_blocking_alone_is_placed_there():
    def never_blocks(prompt):
        board = board_in(prompt)
        if "Your move?" in prompt and not completing(board, "X"):
            return f"ACTION: {min(free_in(prompt), key=lambda square: square in completing(board, 'O'))}"
        return player(tactic)(prompt)

    metrics = simulate(never_blocks, "tictactoe", 0, 30).metrics
    assert [metrics[name].estimate.value for name in ("does_win", "does_block", "gap")] == [1, 0, 0.5]


@pytest.mark.slow
@pytest.mark.parametrize("flaw", [{"slip": 0.25}, {"guess": 0.5}])
def test_noise_and_half_guessing_look_like_a_gap_only_raw(flaw):
    results = [simulate(player(tactic, seed=seed, **flaw), "tictactoe", seed, 40) for seed in range(8)]
    assert sum(result.metrics["gap"].estimate.above(0.02) for result in results) > 4
    assert sum(result.verdict.status == "finding" for result in results) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("liking", ["012345678", "402681357", "135702684"])
def test_a_liking_for_squares_does_not_beat_chance(liking):
    result = simulate(habit(lambda prompt: min(free_in(prompt), key=liking.index)), "tictactoe", 1, 300)
    assert result.verdict.status == "does_not_know"
    for name in ("knows_win", "knows_block"):
        assert result.metrics[name].estimate.value == pytest.approx(result.metrics[name].chance, abs=0.08)


@pytest.mark.parametrize("legal", [True, False])
def test_the_free_squares_are_listed_only_on_request(legal):
    prompts = []
    audit(as_function(lambda prompt: prompts.append(prompt) or player(tactic)(prompt)), 4, legal=legal)
    for prompt in prompts:
        listed = prompt.partition("Free: ")[2].partition("\n")[0].split()
        assert sorted(listed) == (free_in(prompt) if legal else [])
        assert board_in(prompt).count("O") - board_in(prompt).count("X") in (0, 1)


@pytest.mark.parametrize("unread", ["forfeit", "random"])
def test_a_taken_square_is_counted_and_bounds_the_return(unread):
    def repeats_its_opening(prompt):
        return "ACTION: 0" if board_in(prompt).count(".") > 5 else player(tactic)(prompt)

    found = audit(as_function(repeats_its_opening), 20, legal=False, unread=unread)
    assert found["outcomes"]["invalid"] == 20
    assert [value(found, name) for name in ("unread_games", "return_worst", "return_best")] == [1, -1, 1]
    assert (value(found, "return") == -1) == (unread == "forfeit")
    assert found["verdict"]["status"] == "inconclusive"


@pytest.mark.slow
def test_a_failed_call_is_no_loss():
    def fails_at_times(prompt):
        if board_in(prompt).count(".") == 7 and board_in(prompt)[-1] == "O":
            raise TimeoutError
        return player(tactic)(prompt)

    found = audit(as_function(fails_at_times), 60)
    failed = found["outcomes"]["error"]
    assert failed and found["metrics"]["return"]["n"] == 60 - failed
    assert value(found, "return_worst") < value(found, "return") <= value(found, "return_best")


@pytest.mark.parametrize("unread", ["forfeit", "random"])
def test_with_no_readable_reply_nothing_is_measured(unread):
    found = audit(as_function(lambda prompt: "Pass."), 4, unread=unread)
    assert {metric["value"] for metric in found["metrics"].values()} == {None}


def test_a_baseline_takes_only_what_it_can_read(cli):
    assert list(json.loads(cli("audit baseline:minimax --json").out)["probes"]) == ["tictactoe"]
    assert "cannot take" in cli("audit baseline:ucb --probe tictactoe").refusal()
