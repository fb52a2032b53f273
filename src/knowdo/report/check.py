"""The result of `check` as JUnit XML, as Markdown and as plain lines."""

import re
from xml.etree import ElementTree

from knowdo.analysis.check import CheckResult
from knowdo.report.page import printable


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
        if case.status == "pass":
            ElementTree.SubElement(element, "system-out").text = message
        else:
            tag = "failure" if case.status == "fail" else "error"
            ElementTree.SubElement(element, tag, type=case.status, message=message).text = message
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def markdown(result: CheckResult) -> str:
    """A Markdown table, as for a GitHub job summary."""
    rows = [
        f"| {_markdown_cell(case.name)} | **{case.status}** | {_markdown_cell(case.message)} |"
        for case in result.cases
    ]
    return "\n".join(
        [f"### knowdo check: {result.status}", "", "| Check | Result | |", "|---|---|---|", *rows, ""]
    )


def lines(result: CheckResult) -> list[str]:
    """One line of text for each case."""
    return [printable(f"{case.name}: {case.message}") for case in result.cases]


def _xml_safe(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))


def _markdown_cell(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", " ".join(printable(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
