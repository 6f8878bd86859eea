"""JUnit XML: one test case for each cell."""

from collections import Counter
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from ..core.records import Cell, Run
from . import messages
from .interface import COMMAND_LINE, Interface
from .text import printable

# An untested cell is an error, not a skip, since it keeps the gate from passing.
_ELEMENTS = {"fail": "failure", "untested": "error", "pass": "system-out"}


def junit_text(run: Run, interface: Interface = COMMAND_LINE) -> str:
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
    for cell, name in zip(run.cells, _case_names(run.cells), strict=True):
        names = {"classname": printable(cell.implementation), "name": printable(name)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{cell.seconds:.3f}")
        detail = ElementTree.SubElement(case, _ELEMENTS[cell.verdict])
        lines = messages.cell_lines(cell, interface)
        if cell.settings.limits:
            lines.append(f"Declared limits: {' '.join(cell.settings.limits)}")
        detail.text = "\n".join(lines + messages.accepting_lines([cell], interface))
        if cell.verdict != "pass":
            detail.set("message", printable(messages.verdict_line(cell)))
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, "unicode", xml_declaration=False) + "\n"


def _case_names(cells: Sequence[Cell]) -> Iterator[str]:
    """CI servers merge cases of one name, so a cell listed twice adds what sets it apart."""
    listed = Counter((cell.implementation, cell.op, cell.dtype) for cell in cells)
    used: Counter[tuple[str, str]] = Counter()
    for cell in cells:
        name = f"{cell.op}[{cell.dtype}]"
        if listed[cell.implementation, cell.op, cell.dtype] > 1:
            name = " ".join([name, *cell.settings.limits, *cell.settings.flags(["inputs"])])
        used[cell.implementation, name] += 1
        count = used[cell.implementation, name]
        yield name if count == 1 else f"{name} ({count})"


def unfinished_junit_text() -> str:
    """What stands in the file while a run is under way, and stays if that is stopped."""
    return (
        '<testsuites>\n  <testsuite name="softfuzz" tests="1" failures="0" errors="1">\n'
        '    <testcase classname="softfuzz" name="run"><error message="The run did not finish." />'
        "</testcase>\n  </testsuite>\n</testsuites>\n"
    )
