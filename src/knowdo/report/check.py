"""A check's result for CI systems: JUnit XML and Markdown."""

import re
from xml.etree import ElementTree

from knowdo.analysis.check import CheckResult
from knowdo.report.page import printable


def junit(gate: CheckResult) -> str:
    """An inconclusive case is an error, and not a skip, which most systems would show as green."""
    statuses = [case.status for case in gate.cases]
    counts = {
        "tests": len(statuses),
        "failures": statuses.count("fail"),
        "errors": statuses.count("inconclusive"),
    }
    totals = {name: str(count) for name, count in counts.items()}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="knowdo check", skipped="0")
    for case in gate.cases:
        element = ElementTree.SubElement(suite, "testcase", classname="knowdo", name=_legal(case.name))
        message = _legal(case.message)
        if case.status == "pass":
            ElementTree.SubElement(element, "system-out").text = message
        else:
            tag = "failure" if case.status == "fail" else "error"
            ElementTree.SubElement(element, tag, type=case.status, message=message).text = message
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def markdown(gate: CheckResult) -> str:
    rows = [f"| {_cell(case.name)} | **{case.status}** | {_cell(case.message)} |" for case in gate.cases]
    return "\n".join(
        [f"### knowdo check: {gate.status}", "", "| Check | Result | |", "|---|---|---|", *rows, ""]
    )


def lines(gate: CheckResult) -> list[str]:
    return [printable(f"{case.name}: {case.message}") for case in gate.cases]


def _legal(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))


def _cell(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", " ".join(printable(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
