"""Run saved findings again, from their exact bits."""

import re
from collections.abc import Callable
from dataclasses import replace

from ..core.errors import UnsupportedError, UsageError, choose
from ..core.naming import is_outline, is_unnamed
from ..core.records import KINDS, Cell, Run, Verdict, fault_text
from ..core.settings import Settings
from ..diagnosis.findings import finding_of
from ..implementations.isolation import Kernels
from ..ops.stored import restored
from ..references.lookup import with_integers
from .after_the_search import STAGES
from .group import tester_for
from .job import Plan

# Other flags can make a compiler run a program, and the file may not be the user's own.
_HARMLESS_FLAG = re.compile(
    r"-(O\w*|g|std=\w+|m[\w.=-]+|f(?!plugin|use-ld)[a-z-]+(=\w+)?|[DU]\w+(=[\w.]+)?|l\w+)"
)
RACING_CALLS = 100  # of a finding that does not fail every time
_DIAGNOSIS = ("cause", "onset", "mistake", "step", "line", "remedy")


def replay(
    run: Run,
    kernels: Kernels,
    announce: Callable[[str], None],
    target: str | None = None,
    cflags: str | None = None,
    call: str | None = None,
    reference: str | None = None,
) -> Run:
    """The cells that had findings, with those that still fail.

    `target` and `reference` replace the saved ones.
    """
    cells, announced = [], set()
    for cell in (cell for cell in run.cells if cell.findings):
        if cflags is None and not all(map(_HARMLESS_FLAG.fullmatch, cell.settings.cflags.split())):
            raise UsageError(
                f"The file asks for the compiler flags {cell.settings.cflags!r}. If you trust "
                "them, pass them again with --cflags."
            )
        if call is None and cell.settings.call:
            raise UsageError(
                f"The file asks to compile and run {cell.settings.call!r}. If you trust that, pass "
                "it again with --call."
            )
        settings = cell.settings if cflags is None else replace(cell.settings, cflags=cflags)
        if settings.call:
            settings = replace(settings, call=call)
        if settings.reference and reference:
            settings = replace(settings, reference=reference)
        name, loaded = target or cell.implementation, target or cell.target or ""
        if reason := _nameless(loaded, settings):
            cells.append(
                Cell(name, cell.op, cell.dtype, loaded or None, settings, "untested", reason)
            )
            continue
        like = ["like"] if settings.like and not is_outline(settings.like) else []
        loading = " ".join(
            [loaded, *settings.flags(["cflags", "device", "reference", "task", *like])]
        )
        if loading not in announced:
            announced.add(loading)
            announce(loading)
        if settings.like and is_outline(settings.like):
            arrays = [each.values() for each in cell.findings[0].arguments]
            settings = replace(settings, like=with_integers(settings.like, arrays))
        plan = Plan.of(name, loaded, cell.op, cell.dtype, settings)
        try:
            cells.append(_replay_cell(plan, cell, kernels))
        except UnsupportedError as error:
            cells.append(plan.untested(str(error)))
    if not cells:
        raise UsageError("The file has no findings, so there is nothing to replay.")
    return replace(run, cells=tuple(cells))


def _nameless(target: str, settings: Settings) -> str:
    if not target:
        return "it was a callable with no importable name; pass --target"
    if settings.reference and is_unnamed(settings.reference):
        return "its reference was a callable with no importable name; pass --reference"
    return ""


def _replay_cell(plan: Plan, cell: Cell, kernels: Kernels) -> Cell:
    tester, failing, fixed = tester_for(plan, kernels), [], []
    for saved in cell.findings:
        if saved.stage:
            result = STAGES[choose("stage", saved.stage, STAGES)](plan, tester, saved)
            if result.doubt:
                raise UnsupportedError(result.doubt)
            failing += [result.finding] if result.finding else []
            fixed += [] if result.finding else [fault_text(saved, saved.input_text)]
            continue
        tester.judge = replace(tester.judge, inside=saved.inside or cell.settings.inside)
        trial = tester.attempt(restored(tester.space.op, saved.arguments, saved.before), "confirm")
        if tester.runner.stopped:
            raise UnsupportedError(tester.runner.why_stopped)
        tester.runner.forget(failed=bool(trial.outcome.failure))
        for _ in range(0 if saved.repeatable else RACING_CALLS):
            trial = trial if trial.faults else tester.attempt(trial.case, "confirm", fresh=False)
        kinds = sorted(trial.faults, key=lambda kind: (kind != saved.kind, KINDS.index(kind)))
        # A kernel that still overwrites its input has that finding of its own.
        if kinds and (kinds[0] == saved.kind or kinds[0] != "mutated-input"):
            found = finding_of(tester, trial, kinds[0], saved.origin)
            kept = {name: getattr(saved, name) for name in _DIAGNOSIS if found.kind == saved.kind}
            failing.append(replace(found, **kept))
        else:
            fixed.append(fault_text(saved, saved.input_text))
    verdict: Verdict = "fail" if failing else "pass"
    return replace(plan.untested(""), verdict=verdict, findings=tuple(failing), fixed=tuple(fixed))
