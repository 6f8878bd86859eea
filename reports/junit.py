"""JUnit XML: one test case for each cell."""

from xml.etree import ElementTree

from ..core.records import Run
from . import messages
from .text import printable

# An untested cell is an error, not a skip, since it keeps the gate from passing.
_ELEMENTS = {"fail": "failure", "untested": "error", "pass": "system-out"}


def junit_text(run: Run) -> str:
    verdicts = [cell.verdict for cell in run.cells]
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites,
        "testsuite",
        name="softfuzz",
        tests=str(len(verdicts)),
        failures=str(verdicts.count("fail")),
        errors=str(verdicts.count("untested")),
        time=f"{sum(cell.seconds for cell in run.cells):.3f}",
    )
    for cell in run.cells:
        names = {"classname": printable(cell.implementation), "name": f"{cell.op}[{cell.dtype}]"}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{cell.seconds:.3f}")
        detail = ElementTree.SubElement(case, _ELEMENTS[cell.verdict])
        limits = [f"Declared limits: {' '.join(cell.settings.limits)}"] * bool(cell.settings.limits)
        detail.text = "\n".join(messages.cell_lines(cell) + limits)
        if cell.verdict != "pass":
            detail.set("message", printable(messages.verdict_line(cell)))
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, "unicode", xml_declaration=False) + "\n"
