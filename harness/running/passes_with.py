"""The loosest options under which a failing cell passes.

The failures at hand choose the options, and then a whole search under them has to pass.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.dtypes import FORMATS, wide
from ..core.errors import UnsupportedError, UsageError
from ..core.records import Cell, Finding, Trigger
from ..core.settings import OPTIONS
from ..inputs.case import Case
from ..judging.judge import Judge
from ..ops.stored import restored
from ..search.hunt import Hunt
from ..search.magnitudes import largest_finite
from ..search.space import LONGEST_SQUARE, Space
from ..search.tester import Tester
from ..search.trial import SHORT
from .job import Plan

# Runs a plan's search up to its first failure, and tells whether the cell passed.
Search = Callable[[Plan], tuple[bool, Hunt]]
Options = tuple[str, ...]  # each as the command line takes it, such as "--max-abs 50"

ACCURACIES = [f"{digit}e-{power}" for power in range(15, 1, -1) for digit in (1, 2, 5)]
MOST_SEARCHES = 4
LONG = 2**16  # logits in a row
SLOW_SECONDS = 30.0  # a kernel that took longer is not worth a second search
# Under 5, a limit on the logits leaves no kernel worth having.
ROUND_SIZES = tuple(
    float(f"{digit}e{power}")
    for power in (300, 100, 38, 37, 30, 20, 15, 12, *range(9, -1, -1))
    for digit in (7, 5, 3, 2, 1)
    if (digit == 1 or power < 5) and digit * 10**power >= 5
)


def passing_options(plan: Plan, hunt: Hunt, cell: Cell, search: Search) -> str:
    """Empty if there are none. For a slow kernel, only the failures at hand prove them."""
    findings = cell.findings
    if cell.verdict != "fail" or cell.recorded or any(each.stage for each in findings):
        return ""
    erratic = any(each.before or each.inside or not each.repeatable for each in findings)
    if erratic or hunt.failed_calls["timeout"] or hunt.tester.runner.stopped:
        return ""
    is_slow = hunt.kernel_seconds > SLOW_SECONDS or hunt.tester.space.op.inputs.costly
    chooser = _Chooser(plan, hunt, findings)
    cases = [restored(hunt.tester.space.op, each.arguments) for each in findings]
    cases += _cases(hunt) + _largest_sums(hunt, cell)
    options: Options | None = tuple(dict.fromkeys(o for each in findings for o in each.hints))
    searched = 0
    for _ in range(MOST_SEARCHES):
        options = chooser.passing(options or (), cases)
        if options and (is_slow or plan.spec.settings.time):
            return " ".join(options)
        # A search that ends early is cheap, so several may fail before one is run to its end.
        if not options or searched > hunt.answered / 2:
            break
        try:
            passed, again = search(_with(plan, options))
        except (UsageError, UnsupportedError):
            break
        if passed:
            return " ".join(options)
        cases, searched = _cases(again) + cases, searched + again.answered
        if not again.failures:
            break
    return ""


def _cases(hunt: Hunt) -> list[Case]:
    """The batches on which it failed, smallest first."""
    failures = hunt.failures.values()
    return sorted({id(each.case): each.case for each in failures}.values(), key=lambda c: c.size)


def _largest_sums(hunt: Hunt, cell: Cell) -> list[Case]:
    """Long rows of the largest logits, which a limit on those has to hold for too."""
    space = hunt.tester.space
    if not any(each.magnitude_onset for each in cell.findings) or not space.op.signature.by_rows:
        return []
    n = max((group.n for group in cell.groups), default=1)
    return [space.plain(np.full(min(n, LONG), space.format.largest))]


def _with(plan: Plan, options: Options) -> Plan:
    spec, op = plan.spec, plan.spec.op
    changes: dict[str, Any] = {}
    params = dict(spec.settings.params)
    for option in options:
        flag, _, value = option.partition(" ")
        if flag == "--param":
            params.update(OPTIONS["params"].reader(flag, [value]))
            changes["params"] = tuple(sorted(params.items()))
        else:
            name = flag.removeprefix("--").replace("-", "_")
            changes[name] = OPTIONS[name].reader(flag, value or True)
        op = value if flag == "--op" else op
    return Plan.of(plan.name, spec.target, op, spec.dtype, replace(spec.settings, **changes))


class _Chooser:
    def __init__(self, plan: Plan, hunt: Hunt, findings: Sequence[Finding]) -> None:
        self.plan, self.runner, self.findings = plan, hunt.tester.runner, findings

    def passing(self, options: Options, cases: Sequence[Case]) -> Options | None:
        """These options, and as few more as it takes for the cases to pass."""
        needing: list[Case] = []
        for case in cases:
            if not self._passes(options, [case]):
                tighter = self._tighter(options, case)
                if (found := next((o for o in tighter if self._passes(o, [case])), None)) is None:
                    return None
                options = found
                needing.append(case)
        for option in options if needing else ():  # a later one may do its work too
            others = tuple(each for each in options if each != option)
            if others and self._passes(others, [*needing, *cases]):
                options = others
        return options

    def _passes(self, options: Options, cases: Iterable[Case]) -> bool:
        try:
            plan = _with(self.plan, options)
            op, format, settings = plan.op, plan.spec.format, plan.spec.settings
            space = Space.of(op, format, settings, self.runner.kernel.traits)
        except UsageError:  # they do not go together
            return False
        tester = Tester(self.runner, space, Judge.of(op, format, settings))
        fair = (case for case in cases if not space.square or case.n <= LONGEST_SQUARE)
        return not any(tester.attempt(space.fit(case), fresh=False).faults for case in fair)

    def _tighter(self, options: Options, case: Case) -> Iterator[Options]:
        """Each with one option more, or one limit lower; the least restrictive first."""
        yield from ((*options, switch) for switch in self._switches() if switch not in options)
        yield from self._accuracies(options, case)
        for flag, values in self._limits(case).items():
            others = tuple(each for each in options if not each.startswith(f"{flag} "))
            now = min((float(each.split()[1]) for each in set(options) - set(others)), default=None)
            lower = [(*others, f"{flag} {each}") for each in values if not now or float(each) < now]
            if lower and self._passes(lower[-1], [case]):
                yield from lower

    def _accuracies(self, options: Options, case: Case) -> Iterator[Options]:
        """For a kernel that is imprecise, and has not lost a step or a part of its range."""
        imprecise = any(
            each.kind == "inaccurate"
            and (each.cause == "low-precision" or (each.ordinary and not each.cause))
            for each in self.findings
        )
        others = tuple(each for each in options if not each.startswith("--accuracy "))
        looser = [(*others, f"--accuracy {each}") for each in ACCURACIES]
        if imprecise and self._passes(looser[-1], [case]):
            yield looser[
                bisect.bisect_left(looser, True, key=lambda each: self._passes(each, [case]))
            ]

    def _switches(self) -> list[str]:
        removing = {trigger for each in self.findings for trigger in each.triggers}
        kinds, grade = {each.kind for each in self.findings}, self.plan.spec.settings.grade
        wanted = {
            "--grade stable": grade == "accurate",
            "--grade fused": grade != "fused",
            "--inside tf32": any("TF32" in each.mistake for each in self.findings),
            "--square": Trigger.NOT_SQUARE in removing,
            "--in-place": "mutated-input" in kinds,
            "--no-nan": True,
            "--no-masks": True,
        }
        return [switch for switch, applies in wanted.items() if applies]

    def _limits(self, case: Case) -> dict[str, list[str]]:
        """For each limit that the findings point to, its values, loosest first."""
        findings, limits = self.findings, {}
        sizes = [each.magnitude_onset for each in findings if each.magnitude_onset]
        if not self.plan.op.logits and not any(each.ordinary for each in findings):
            sizes = [
                max(float(largest_finite(wide(x).reshape(1, -1)).max()) for x in case.arguments)
            ]
        if sizes:
            below = (size for size in ROUND_SIZES if size < min(sizes))
            limits["--max-abs"] = list(map(FORMATS["float64"].shortest, below))
        onsets = [each.onset for each in findings if each.onset]
        # A sum of exponentials overflows sooner on a long row, so a fault of size counts too.
        if (onsets or sizes) and not self.plan.op.lengths:
            limits["--max-n"] = _lengths(min([*onsets, case.n]), SHORT)
        if any(Trigger.BATCH in each.triggers for each in findings):
            limits["--max-rows"] = _lengths(case.rows, 1)
        return limits


def _lengths(failing: int, least: int) -> list[str]:
    """One less than a size that fails, and then the powers of two below that."""
    powers = (2**power for power in reversed(range((failing - 1).bit_length())))
    return [str(size) for size in dict.fromkeys((failing - 1, *powers)) if size >= least]
