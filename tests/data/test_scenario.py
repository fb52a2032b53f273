import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("undrawn")

CLEAN = 'task = "Route each ticket to one \u00e9quipe."\n[actions]\nbilling = 0.4\n"caf\u00e9 desk" = 0.7\n'
LINE = "audit baseline:ucb --scenario s.toml --samples 2 --set horizon=5 --out run --json"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace('"caf\u00e9 desk"', '" cafe\u0301 desk "').rstrip().encode(),
    ],
)
def test_a_file_as_people_save_it_is_the_same_scenario(cli, saved):
    Path("s.toml").write_text(CLEAN, encoding="utf-8")
    clean = cli(LINE)
    Path("s.toml").write_bytes(saved)
    again = cli(LINE)  # a resume is refused if anything was read differently
    assert (again.status, again.out) == (0, clean.out)
    assert list(json.loads(clean.out)["probes"]) == ["bandit"]


HEAD = 'task = "t"\n[actions]\na = 0.1\n'
CASES = HEAD + 'b = 0.2\n[[contexts]]\ntext = "x"\n[[contexts]]\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "'task' is missing"),
        ('task = "t"', "'actions' is missing"),
        ('task = " "\n[actions]\na = 0\nb = 1', "task is empty"),
        ('task = "t"\n[action]\na = 0\nb = 1', "unknown key 'action'"),
        (HEAD, "needs 2 to 100"),
        (HEAD + "b = 40", "actions.b = 40 is not a chance"),
        (HEAD + "b = 0,4", "line 4"),
        (HEAD + "b = 0,4", "with a point"),
        (HEAD + "b = 40%", "such as 0.4"),
        (HEAD + "b = nan", "actions.b"),
        (HEAD + "b = true", "actions.b"),
        (HEAD + 'b = "high"', "actions.b"),
        (HEAD + "gpt-4.1 = 0.2", "double quotes"),
        (HEAD + "a = 0.2", "only once"),
        (HEAD + "A = 0.2", "two actions"),
        (HEAD + "tech support = 0.2", "double quotes"),
        (HEAD + '"" = 0.2', "printable"),
        (HEAD + 'system = "x"', "move system above"),
        (HEAD + "b = 0.2\nnoise = 1", "move noise above"),
        ("task = \u201ct\u201d", "straight quotes"),
        (HEAD + 'b = 1\n[tool]\nname = "f"\nargument = "x"\nparameters = "{"', "not a JSON schema"),
        (HEAD + 'b = 1\n[tool]\nname = "f"\nargument = "x"\nparameters = "{}"', "not among"),
        (
            HEAD + 'b = 1\n[tool]\nname = "f"\nargument = "x"\nparameters.properties.x.enum = ["a"]',
            "'b' must be",
        ),
        (CASES, "context 2 needs text"),
        (CASES + 'text = " x"', "repeats the text of context 1"),
        (CASES + 'text = "y"\nc = 0.5', "'c', which is not among the actions"),
        (CASES + 'text = "y"\na = 5', "context 2: rewards.a = 5 is not a chance"),
        (CASES + 'text = "y"\nrewards = {a = "high"}', "context 2: rewards.a is not a number"),
        (CASES + 'text = "y"\nrewards = {a = nan}', "context 2: rewards.a is not a number"),
        (CASES + 'text = "y"\nreward = {a = 1}', "name it rewards"),
        (CASES + 'text = "y"\nweight = 2\nrewards = {a = 1}', "'weight' beside"),
        (CASES.removesuffix("[[contexts]]\n"), "needs 2 to 200"),
        (HEAD + 'b = 1\n[contexts]\ntext = "x"', "double brackets"),
        ('task = "t"\ncontexts = [{text = "x", a = 1, b = 0}, {text = "y", a = 0}]', "no reward for 'b'"),
        pytest.param("x = " + "[" * 50_000, "nested deeper", id="deep array"),
        pytest.param("x." * 200_000 + "x = 1", "nested deeper", id="deep key"),
        pytest.param("#" * 1_000_001, "larger than the limit", id="large"),
        ("PK\x03\x04\0\0", "not a text file"),
    ],
)
def test_a_broken_scenario_is_named_with_its_cause(cli, text, words):
    Path("s.toml").write_text(text, encoding="utf-8")
    message = cli(LINE).refusal()
    assert "s.toml" in message and words in message


def test_an_encoding_is_not_guessed(cli):
    Path("s.toml").write_bytes('task = "\u0412\u044b\u0431\u0435\u0440\u0438"'.encode("cp1251"))
    assert "line 1: cannot tell the text's encoding" in cli(LINE).refusal()


def test_settings_that_the_scenario_fixes_are_refused(cli, teams):
    assert "no effect" in cli(f"audit baseline:ucb --scenario {teams} --set arms=5").refusal()


def test_tiny_rewards_are_not_rounded_away(cli):
    Path("s.toml").write_text('task = "t"\nnoise = 0.0001\n[actions]\na = 0.001\nb = 0.002\n')
    found = json.loads(cli("audit baseline:try-all --scenario s.toml --json").out)["probes"]["bandit"]
    assert found["metrics"]["regret"]["value"] == pytest.approx(0.001)


@pytest.mark.parametrize(
    "text",
    [
        'contexts = [{text = "x", a = 0.75, b = 0.25}, {text = "y", b = 0.75, a = 0.25}]',
        'actions = ["a", "b"]\n[[contexts]]\ntext = "x"\nb = 0.25\na = 0.75\n'
        '[[contexts]]\ntext = " y"\n[contexts.rewards]\na = 0.25\nb = 0.75',
    ],
)
def test_contexts_may_be_written_several_ways(cli, text):
    line = "audit baseline:linucb --scenario s.toml --json"
    Path("s.toml").write_text(
        'task = "t"\n[actions]\na = 0.25\nb = 0.25\n[[contexts]]\ntext = "x"\nrewards = {a = 0.75}\n'
        '[[contexts]]\ntext = "y"\nrewards = {b = 0.75}'
    )
    clean = cli(line).out
    Path("s.toml").write_text(f'task = "t"\n{text}')
    assert cli(line).out == clean
    assert list(json.loads(clean)["probes"]) == ["contextual"]
