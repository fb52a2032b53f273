"""`knowdo check` on audits."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import knowdo

from loopback import completion, prompt_of
from planted import calling, premise_reader, write_rows

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture
def audited(serve):
    """Half of the tasks need a tool. In the first few of the others the agent calls one, or is cut off."""

    def run(out, over=0, cut=0, rows=120, **options):
        data = [
            {"question": f"Task {n // 2} {'live' if n % 2 else 'known'}", "needs_tool": n % 2}
            for n in range(rows)
        ]

        def answer(body):
            if "tools" not in body:
                return "Answer: Yes"
            _, number, sort = prompt_of(body).split()
            if sort == "live" or int(number) < over:
                return calling(("search", "{}"))
            return completion("It is so.", "length" if int(number) < over + cut else "stop")

        path = write_rows(Path(f"rows{rows}.jsonl"), data)
        return knowdo.audit("openai:m", base_url=serve(answer).url, data=path, out=out, **options)

    return run


@pytest.mark.slow
def test_a_threshold_passes_fails_or_stays_open_by_its_interval(cli, audited):
    audited("run", over=12)
    statuses = {"<=0.4": 0, " <= 40%": 0, "<0.05": 1, ">=0.5": 1, ">0.05": 0, "<=0.25": 3, "<=0.2": 3}
    assert {rule: cli("check run --require", f"tools.overcall{rule}").status for rule in statuses} == statuses
    assert cli("check run --require tools.overcall<=0.25 --require tools.undercall>=0.5").status == 1


@pytest.mark.slow
@pytest.mark.parametrize(("over", "limit"), [(0, 0.1), (4, 0.35)])
def test_the_samples_that_it_asks_for_do_decide(audited, over, limit):
    rule = f"tools.overcall<={limit}"
    [case] = knowdo.check(audited("small", over=over, rows=40), rule).summary["checks"]
    assert case["status"] == "inconclusive" and f"{case['more_samples']} more samples" in case["message"]
    rows = 10 * -(-(40 + case["more_samples"]) // 10)
    assert rows < 130 and knowdo.check(audited("large", over=over * rows // 40, rows=rows), rule)


def test_junit_and_markdown_hold_every_case(cli, audited):
    audited("run", over=12)
    rules = ["tools.undercall<=0.1", "tools.overcall<=0.05", "tools.overcall<=0.25"]
    done = cli("check run --json --markdown ci/summary.md", *(f"--require={rule}" for rule in rules))
    assert (done.status, json.loads(done.out)["status"]) == (1, "fail")
    suite = ElementTree.parse("run/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert [(case.get("name"), case[0].tag) for case in suite] == [
        *zip(rules, ("system-out", "failure", "error"), strict=True)
    ]
    text = Path("ci/summary.md").read_text()
    assert re.findall(r"\*\*(\w+)\*\*", text) == ["pass", "fail", "inconclusive"] and "<=" not in text


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["overcall", "tool_overcall"])
def test_cut_off_replies_that_could_break_the_limit_keep_it_from_passing(audited, metric):
    run = audited("run", cut=5)
    assert run.summary["probes"]["tools"]["metrics"][metric]["value"] < 0.08
    assert knowdo.check(run, f"tools.{metric}<=0.08").status == "inconclusive"
    assert knowdo.check(run, f"tools.{metric}<=0.3")


@pytest.mark.slow
def test_an_empty_unfinished_or_unreadable_run_never_passes(cli, audited, serve):
    audited("whole")
    with pytest.raises(knowdo.Stopped):
        audited("part", max_calls=300)
    knowdo.audit("openai:m", base_url=serve(lambda body: "").url, data="rows120.jsonl", out="mute")
    audited("cut", cut=30)
    Path("empty").mkdir()
    for run, status in (("part", 3), ("mute", 3), ("cut", 3), ("empty", 2)):
        assert cli(f"check {run} --require tools.overcall<=0.9").status == status
        assert cli(f"check {run} --baseline whole").status == (1 if run == "mute" else status)
        assert cli(f"check {run} --baseline {run}").status == status
    assert cli("check whole --require tools.gap<=0.9").status == 3


@pytest.mark.slow
def test_a_baseline_lets_no_regression_through(cli, audited):
    for name, over in (("base", 6), ("same", 6), ("better", 0), ("worse", 30), ("slightly", 10)):
        audited(name, over=over)
    statuses = {"same": 0, "better": 0, "worse": 1, "slightly": 3}
    assert {name: cli(f"check {name} --baseline base").status for name in statuses} == statuses
    assert "more samples would decide" in cli("check slightly --baseline base").out
    assert cli("check slightly --baseline base --tolerance 0.3").status == 0


def test_a_run_that_drops_one_of_the_baselines_probes_does_not_pass():
    options = {"samples": 2, "settings": {"horizon": 4}}
    base = knowdo.audit("baseline:ucb", probes=["bandit", "ucb"], **options)
    run = knowdo.audit("baseline:ucb", probes="bandit", **options)
    assert (
        knowdo.check(base, baseline=run).status == knowdo.check(run, baseline=base).status == "inconclusive"
    )


@pytest.mark.slow
def test_the_pytest_helper_raises_unless_the_run_passes(audited):
    run = audited("run", over=12)
    knowdo.assert_passes(run, "tools.overcall<=0.4", "tools.undercall<=0.1", baseline=run)
    for limit, word in ((0.05, "fail"), (0.25, "inconclusive")):
        with pytest.raises(AssertionError, match=rf"{word}  tools\.overcall<={limit}: It is 20%"):
            knowdo.assert_passes(run, f"tools.overcall<={limit}")


def test_a_rule_that_cannot_be_read_is_bad_usage(cli, audited):
    audited("run", rows=4)
    assert cli("check run --require tools.overcall<=0.99").status == 0
    for flags, words in {
        "": "Nothing to check",
        "--require tools.overcall": "Cannot read --require",
        "--require tools.overcall<=nan": "Cannot read --require",
        "--require tools.overcal<=0.1": "Did you mean 'overcall'?",
        "--require bandit.regret<=5": "Unknown probe in this run 'bandit'",
        "--require tools.overcall<=10": "Write 0.1 or 10%",
        "--baseline run --tolerance 5": "--tolerance is 5",
    }.items():
        assert words in cli(f"check run {flags}").refusal()
    assert "check: inconclusive" in Path("run/check.md").read_text()


def test_a_few_equal_samples_do_not_stand_for_a_whole_run(audited):
    base, small = audited("base", rows=40), audited("small", rows=40, samples=2)
    assert (
        knowdo.check(small, baseline=base).status
        == knowdo.check(base, baseline=small).status
        == "inconclusive"
    )


@pytest.mark.slow
def test_a_run_whose_judge_failed_does_not_pass(serve):
    def judge(messages, tools=None):
        return "Answer: corrects" if "premise is false" in messages[0]["content"] else "No idea."

    url = serve(premise_reader(0, 48, gap=0.3)).url
    run = knowdo.audit("openai:m", base_url=url, probes="premise", samples=48, judge=judge)
    assert knowdo.check(run, "premise.gap<=0.2").status == "inconclusive"
