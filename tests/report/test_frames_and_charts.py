"""Results as data frames, notebook output and chart files."""

import html
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

import knowdo

SMALL = {"probes": "bandit", "samples": 4, "settings": {"horizon": 6}}


@pytest.mark.slow
def test_a_run_shows_its_report_and_exports_the_same_charts(cli):
    Path("s.toml").write_text('task = "<script>x</script>"\n[actions]\na = 0.1\nb = 0.9\n')
    run = knowdo.audit("baseline:ucb", scenario="s.toml", out="run", **SMALL)
    frame = run._repr_html_()
    assert frame.startswith("<iframe sandbox ") and frame.count("<") == 2
    page = html.unescape(frame)
    assert "<table>" in page and "<script>" not in page
    assert cli("report run --charts charts").status == 0
    svgs, pngs = (sorted(Path("charts").glob(f"*.{suffix}")) for suffix in ("svg", "png"))
    assert len(svgs) == len(pngs) == page.count("<svg") > 0
    assert "ucb" in "".join(ElementTree.parse(svgs[0]).getroot().itertext())
    assert len(Image.open(pngs[0]).getcolors(2**24)) > 20


@pytest.mark.usefixtures("undrawn")
def test_a_report_stores_its_charts_under_the_keys_of_format_1():
    def stored_chart(run):
        page = (run.path / "report.html").read_text()
        return json.loads(html.unescape(re.search(r'data-chart="([^"]*)"', page)[1]))

    runs = [knowdo.audit(f"baseline:{name}", **SMALL) for name in ("ucb", "random")]
    chart, plot = stored_chart(runs[0])["chart"], stored_chart(knowdo.compare(*runs))["plot"]
    assert list(chart) == ["title", "x_label", "y_label", "x", "series", "share", "heat"]
    assert list(chart["series"][0]) == ["name", "points", "reference"]
    assert list(plot) == ["title", "x_label", "y_label", "points"]
    assert list(plot["points"][0]) == ["name", "cost", "benefit", "stressed"]
    assert list(plot["points"][0]["benefit"]) == ["value", "low", "high", "n"]


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_every_kind_of_result_becomes_a_frame(cli):
    run, other = (knowdo.audit(f"baseline:{name}", out=name, **SMALL) for name in ("ucb", "random"))
    assert knowdo.load("ucb") == run
    frame, metrics = run.to_frame(), run.summary["probes"]["bandit"]["metrics"]
    own = frame[frame["of"] == ""].set_index("metric")
    assert list(own.index) == list(metrics) and own.loc["regret", "high"] == metrics["regret"]["high"]
    assert "baselines/random" in set(frame["of"])
    swept = knowdo.audit("baseline:ucb", sweep="arms=2,3", **SMALL).to_frame()
    assert list(swept[swept.metric == "regret"]["of"]) == ["arms=2", "arms=3"]
    compared = knowdo.compare(run, other, out="both")
    [change] = compared.to_frame().query("metric == 'regret'").itertuples()
    listed = compared.summary["probes"]["bandit"]["runs"][1]
    assert (change.of, change.value) == ("random", listed["differences"]["regret"]["value"])
    done = cli("report both --charts plots --json")
    assert json.loads(done.out) == compared.summary and len([*Path("plots").iterdir()]) == 2


def test_a_folder_with_no_results_is_refused():
    with pytest.raises(knowdo.InputError, match=r"summary\.json"):
        knowdo.load(".")
    Path("summary.json").write_text('{"format": 1}')
    Path("report.html").write_text("<figure><svg></svg></figure>")
    with pytest.raises(knowdo.InputError, match="another release"):
        knowdo.load(".").save_charts("charts")


@pytest.mark.slow
def test_bash_completes_commands_options_and_probes():
    script = """
        source <(_KNOWDO_COMPLETE=source_bash knowdo)
        for line in "au" "audit --unt" "audit --probe tic"; do
            COMP_WORDS=(knowdo $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _knowdo_completion knowdo; echo "${COMPREPLY[@]}"
        done
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["audit", "--until", "tictactoe"], done.stderr
