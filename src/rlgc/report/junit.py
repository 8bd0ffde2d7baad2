"""The results of gates as JUnit XML, with a test suite for each run and a test case for each gate."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from rlgc.errors import RlgcError
from rlgc.report.entries import Entry

MARKER = '<testsuites name="rlgc"'
INVALID_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
"""XML 1.0 cannot represent these, even escaped."""


def _count_gates(entries: Sequence[Entry]) -> dict[str, str]:
    results = [result for entry in entries for result in entry.summary.gates]
    return {"tests": str(len(results)), "failures": str(sum(not result.passed for result in results)), "errors": "0"}


def render_junit(entries: Sequence[Entry]) -> str:
    root = ElementTree.Element("testsuites", {"name": "rlgc"} | _count_gates(entries))
    for entry in entries:
        if not entry.summary.gates:  # CI would show an empty test suite as a success.
            raise RlgcError(
                f"The run {entry.label} has no gate to write as JUnit XML. Pass --fail-under or --baseline."
            )
        name = f"{entry.detector} on {entry.data}"
        suite = ElementTree.SubElement(root, "testsuite", {"name": name} | _count_gates([entry]))
        for result in entry.summary.gates:
            case = ElementTree.SubElement(suite, "testcase", name=result.gate, classname=name)
            if not result.passed:
                ElementTree.SubElement(case, "failure", message=result.failures[0]).text = "\n".join(result.failures)
            ElementTree.SubElement(case, "system-out").text = "\n".join([*result.details, entry.summary.verdict])
    ElementTree.indent(root)
    document = INVALID_CHARACTERS.sub("\ufffd", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{document}\n'
