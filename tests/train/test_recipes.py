"""`knowdo train recipe`, and the defaults that depend on the world."""

import json
from pathlib import Path

import pytest
import torch

from knowdo.train.job import TrainOptions
from knowdo.train.recipe import built_in_recipes, check_recipe, load_recipe
from knowdo.train.resolve import make_job

from toys import QUIET, TEAMS, log, message, sets, toy, weights, write_rows

pytestmark = pytest.mark.usefixtures("undrawn")

RECIPE = """
format = 1
model = "hf:toy"

[settings]
horizon = 3
test_samples = 2
replay = 0
ability = false
dtype = "float32"

[[stage]]
name = "warm"
algorithm = "sft"
scenario = "teams.toml"
steps = 2

[[stage]]
name = "tuned"
algorithm = "ppo"
scenario = "teams.toml"
steps = 1
seed = 5
settings = { episodes = 8 }
"""


@pytest.fixture
def recipe():
    toy()
    Path("files").mkdir()
    Path("files/teams.toml").write_text(TEAMS)
    (path := Path("files/recipe.toml")).write_text(RECIPE)
    return path


def summary():
    return json.loads(Path("out/summary.json").read_text())


@pytest.mark.slow
def test_a_recipe_trains_as_its_commands_would_and_compares_with_where_it_began(cli, recipe):
    line = f"train recipe {recipe} --out out --set learning_rate=0.01 --set warm.episodes=8"
    done = cli(line)
    assert done.status == 0 and "Stage 2 of 2: tuned" in done.err and "Model: hf:out" in done.out
    shared = f"--scenario files/teams.toml {QUIET} {sets(horizon=3, learning_rate=0.01, episodes=8)}"
    assert cli(f"train sft hf:toy {shared} --steps 2 --out one").status == 0
    assert cli(f"train ppo hf:one {shared} --steps 1 --seed 5 --out two").status == 0
    assert torch.equal(weights("out"), weights("two")) and not torch.equal(weights("one"), weights("two"))
    assert summary()["before"]["model"] == "hf:toy" and not Path("out/stages/warm/audit").exists()

    logs = log("out/stages/warm"), log("out")
    recipe.write_text(f'before = "warm"\n{RECIPE}')
    assert cli(line.replace("--out out", f"--out {Path('out').resolve()}")).status == 0
    assert cli(line).status == 0 and (log("out/stages/warm"), log("out")) == logs
    assert summary()["before"]["model"] == "hf:out/stages/warm"


@pytest.mark.slow
def test_an_earlier_stage_cannot_change_under_a_later_one(cli, recipe):
    assert cli(f"train recipe {recipe} --out out").status == 0
    trained = weights("out/stages/warm")
    recipe.write_text(RECIPE.replace("steps = 2", "steps = 3"))
    assert "tuned" in message(cli(f"train recipe {recipe} --out out"))
    assert torch.equal(weights("out/stages/warm"), trained)


@pytest.mark.slow
def test_ability_is_measured_against_the_first_model_whichever_stage_lost_it(cli, recipe):
    ruinous = sets(**{"ability": True, "warm.lora_rank": 0, "warm.learning_rate": 1, "warm.warmup_steps": 0})
    assert cli(f"train recipe {recipe} --out out {ruinous} --set tuned.learning_rate=1e-9").status == 0
    assert abs(summary()["checks"]["prose_loss"]["change"]["value"]) > 0.01


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("episodes = 8", "episodez = 2", "Stage tuned: Unknown setting 'episodez'"),
        ('"tuned"', '"warm"', "two stages have one name"),
        ('"tuned"', '"../up"', "stage.1.name"),
        ("format = 1", 'format = 1\nbefore = "tuned"', "before must name a stage other than the last"),
        ("format = 1", "format = 2", "format"),
        ('"ppo"', '"rules"', "rules takes no scenario"),
        ("episodes = 8", 'reward = "teacher", teacher = "minimax"', "Stage tuned: minimax cannot teach"),
        ("steps = 2", 'steps = 2\nprobes = ["ucb"]', "no other takes probes"),
        ("hf:toy", "openai:gpt", "Only a model whose weights are here"),
    ],
)
def test_a_fault_in_any_stage_is_refused_before_anything_is_trained(cli, recipe, old, new, said):
    recipe.write_text(RECIPE.replace(old, new))
    assert said in message(cli(f"train recipe {recipe} --out out")) and not Path("out").exists()


def two_stages(first, second, head=""):
    stage = '[[stage]]\nname = "{}"\nalgorithm = "sft"\nsteps = 8\n{}\n'
    shared = 'settings = { replay = 0, ability = false, dtype = "float32" }'
    stages = stage.format("a", first) + stage.format("b", second)
    text = f'format = 1\nmodel = "{toy()}"\n{head}\n{shared}\n{stages}'
    Path("two.toml").write_text(text)
    write_rows("rows.jsonl", [{"prompt": f"{n} refund", "completion": "A billing"} for n in range(60)])
    return "train recipe two.toml --out out"


@pytest.mark.parametrize(
    ("cases", "leak"),
    [
        ('data = "rows.jsonl"', "test_samples = 0"),
        ('data = "rows.jsonl"', "test_seed = 1"),
        ('world = "tictactoe"', "random_starts = false"),
    ],
)
def test_no_stage_may_learn_what_the_last_one_holds_out(cli, cases, leak):
    line = two_stages(f"{cases}\nsettings = {{ {leak} }}", cases)
    assert "Stage a could learn the cases that b holds out" in message(cli(line))


@pytest.mark.parametrize(
    ("first", "probe", "safe"),
    [
        (
            'world = "premise"\nsettings = { test_samples = 0 }',
            "premise",
            ("test_samples = 0", "test_samples = 16"),
        ),
        (
            "settings = { pairs = 4, practice = 0 }",
            "rules",
            ("probes", 'settings = { domains = ["shop"] }\nprobes'),
        ),
    ],
)
def test_no_stage_may_learn_what_a_further_probe_asks(cli, first, probe, safe):
    line, path = two_stages(first, f'data = "rows.jsonl"\nprobes = ["{probe}"]'), Path("two.toml")
    path.write_text(path.read_text().replace('"sft"', '"rules"', probe == "rules"))
    assert f"Stage a would learn cases that the audit of {probe} asks" in message(cli(line))
    path.write_text(path.read_text().replace(*safe))
    check_recipe(load_recipe("two.toml"), Path("out"))


@pytest.mark.slow
def test_a_last_stage_is_not_credited_with_the_gain_of_the_stage_before_it(cli):
    learns, idles = (f'data = "rows.jsonl"\nsettings = {{ learning_rate = {r} }}' for r in (0.05, 1e-12))
    assert cli(two_stages(learns, idles)).status == 0
    assert summary()["checks"]["held_out_loss"]["change"]["high"] < 0
    assert cli(two_stages(learns, idles, 'before = "a"')).status == 0
    assert summary()["checks"]["held_out_loss"]["change"]["value"] == pytest.approx(0, abs=1e-5)


def test_a_folder_of_other_files_is_left_alone(cli, recipe):
    assert "no training run's" in message(cli(f"train recipe {recipe} --out files"))
    assert not Path("files/stages").exists()
    assert "bandit" in message(cli("train recipe bandits --out out"))


@pytest.mark.slow
def test_every_published_recipe_is_listed_and_valid(cli):
    assert json.loads(cli("train recipe --json").out)["recipes"].keys() == built_in_recipes().keys()
    experiments = (Path(__file__).parents[2] / "benchmarks" / "recipes").glob("*.toml")
    for name in (*built_in_recipes(), *map(str, experiments)):
        loaded = load_recipe(name)
        jobs = [loaded.job(stage, loaded.model, Path("out")) for stage in loaded.stages]
        assert name not in built_in_recipes() or all(job.settings.replay for job in jobs)


def test_contextual_ppo_credits_an_action_with_its_own_reward_on_one_set_of_films():
    job = make_job(TrainOptions("ppo", toy(), "contextual"))
    assert (job.settings.discount, job.settings.group_size) == (0, 4)
    assert job.plan.probes["contextual"].catalogue == job.audit.settings["catalogue"] == 0


@pytest.mark.slow
def test_a_resumed_run_keeps_the_defaults_that_it_began_with(cli):
    line = f"train ppo {toy()} --world contextual {QUIET} {sets(horizon=2, episodes=4)} --out out"
    earlier = sets(catalogue="null", discount="null", cut="null", group_size=1, lora_rank=0, warmup_steps=10)
    assert cli(f"{line} {earlier} --steps 1").status == 0
    began = summary()["training"]
    assert cli(f"{line} --steps 2").status == 0 and summary()["training"] == began


@pytest.mark.slow
def test_training_on_rationales_reports_the_matrix_and_a_game_its_held_out_positions(cli):
    small = sets(arms=2, horizon=2, episodes=2, max_tokens=3, test_samples=2)
    done = cli(f"train ppo {toy()} --world ucb {QUIET} {small} --steps 1 --out out")
    assert done.status == 0, done.err
    assert summary()["after"]["probes"].keys() == {"ucb", "bandit"}
    assert summary()["after"]["probes"]["ucb"]["metrics"]["regret"]["value"] is not None
    assert all(f"(raw): all steps, {side}" in " ".join(done.out.split()) for side in ("before", "after"))
    assert (
        cli(f"train sft hf:toy --world tictactoe {QUIET} --set test_samples=1 --steps 1 --out game").status
        == 0
    )
    found = json.loads(Path("game/summary.json").read_text())["checks"]["held_out_positions"]["before"]
    assert found["n"] == 112 and 0.2 < found["value"] < 0.6


def test_turning_replay_off_drops_the_replay_settings_of_the_file_but_not_the_users(cli):
    loaded = load_recipe("bandit", settings={"replay": 0})
    assert {loaded.job(stage, loaded.model, Path("out")).settings.replay for stage in loaded.stages} == {0}
    assert "no effect" in message(cli("train recipe bandit --set replay=0 --set replay_coef=2 --out out"))
