"""The result of `check` as JUnit XML, as Markdown and as plain lines."""

import re
from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree

from knowdo.analysis.check.result import CheckCase, CheckResult, RuleFault
from knowdo.core.errors import one_line
from knowdo.report.page import printable
from knowdo.runs.stopping import CheckStatus

_MOST_FAULTS = 20
_LONGEST_RULE = 300  # characters


def junit(result: CheckResult) -> str:
    """JUnit XML.

    An inconclusive case is an error and not a skip, which most CI systems would show as green.
    """
    statuses = [case.status for case in result.cases]
    counts = {
        "tests": len(statuses),
        "failures": statuses.count("fail"),
        "errors": statuses.count("inconclusive"),
    }
    totals = {name: str(count) for name, count in counts.items()}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="knowdo check", skipped="0")
    for case in result.cases:
        element = ElementTree.SubElement(suite, "testcase", classname="knowdo", name=_xml_safe(case.name))
        message = _xml_safe(case.message)
        faults = (_xml_safe(_fault_line(fault)) for fault in result.faults if fault.rule == case.rule)
        text = "\n".join([message, *faults])
        if case.status == "pass":
            ElementTree.SubElement(element, "system-out").text = text
        else:
            tag = "failure" if case.status == "fail" else "error"
            ElementTree.SubElement(element, tag, type=case.status, message=message).text = text
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def markdown(result: CheckResult) -> str:
    """Markdown tables, as for a pull request: the checks, and then the rules that did badly."""
    rows = [f"### knowdo check: {result.status}", "", "| Check | Result | |", "|---|---|---|"]
    rows += (
        f"| {_markdown_cell(case.name)} | **{case.status}** | {_markdown_cell(case.message)} |"
        for case in _shown_cases(result)
    )
    if result.faults:
        rows += ["", "| Rule | Its text | Metric | Baseline | Now | Example |", "|---|---|---|---|---|---|"]
    for one in result.faults[:_MOST_FAULTS]:
        cells = one.rule, one_line(one.text, _LONGEST_RULE), one.metric, one.before, one.now, one.example
        rows.append(f"| {' | '.join(map(_markdown_cell, cells))} |")
    rows += [f"| and {more:,} more | | | | | |" for more in [len(result.faults) - _MOST_FAULTS] if more > 0]
    return "\n".join([*rows, ""])


def lines(result: CheckResult) -> list[tuple[CheckStatus, str]]:
    """A line of text for each case, with its status."""
    return [(case.status, printable(f"{case.name}: {case.message}")) for case in _shown_cases(result)]


def fault_lines(result: CheckResult) -> list[str]:
    """A line of text for each of the rules that did worst."""
    shown = [printable(_fault_line(fault)) for fault in result.faults[:_MOST_FAULTS]]
    more = len(result.faults) - len(shown)
    return [*shown, f"And {more:,} more, which --json lists."] if more else shown


def _fault_line(fault: RuleFault) -> str:
    change = f"went from {fault.before} to" if fault.before else "in"
    text = fault.text and f' ("{one_line(fault.text, _LONGEST_RULE)}")'
    return f"Rule {fault.rule}{text}: {fault.metric} {change} {fault.now}. {fault.example}"


def _shown_cases(result: CheckResult) -> Iterator[CheckCase]:
    """The cases, with one in place of all the rules that pass the same check."""
    passed = Counter(case.group for case in result.cases if case.group and case.status == "pass")
    told = set()
    for case in result.cases:
        if case.status != "pass" or passed[case.group] < 2:
            yield case
        elif case.group not in told:
            told.add(case.group)
            message = f"{passed[case.group]:,} rules pass. The JUnit file gives the evidence for each."
            yield CheckCase(case.group, "pass", message)


def _xml_safe(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))


def _markdown_cell(text: str) -> str:
    """The text with no markup, and with nothing that GitHub would turn into a link or a mention."""
    escaped = re.sub(r"([\\`*_\[\]|~$]|:(?=//)|(?<=www)\.)", r"\\\1", " ".join(printable(text).split()))
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"@(?=\w)|#(?=\d)", r"\g<0>&#8203;", escaped)
