"""Calls at the examples' own size, where that is too large for the host's search."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..core.naming import is_outline, is_unnamed
from ..core.records import Finding, Statistics
from ..implementations.kernel import Outcome
from ..implementations.loading import import_line
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..reports.array_text import array_text
from ..search.hunt import OUT_OF_MEMORY
from ..search.tester import Tester
from ..search.trial import Failure
from . import on_device
from .job import Plan
from .on_device import Summary, Tiles
from .stages import StageResult, finding_on

EXAMPLE = "example"
MEMORY_SHARE = 0.85  # of the machine's, that one call may need
MOST_TRIED_AGAIN = 3  # failures of a shorter batch
_SNIPPET = """\
def kernel(*tiles, on_arrays=kernel):  # at the examples' own shapes
    import random, torch
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    examples = {examples}
    examples = examples if isinstance(examples, (tuple, list)) else [examples]
    arrays = []
    for x, example, tiled in zip(tiles, (e for e in examples if hasattr(e, 'shape')), {tiled}):
        repeated = np.ix_(*(np.arange(n) % k for n, k in zip(example.shape, x.shape)))
        own = np.asarray(torch.as_tensor(example).detach().cpu().double(), x.dtype)
        arrays.append(x[repeated] if tiled else own)
    return on_arrays(*arrays)"""


def at_own_size(plan: Plan, tester: Tester, saved: Finding | None = None) -> StageResult:
    """The whole search of large examples, and one call at a task's own batch."""
    source = plan.op.inputs
    if saved:
        arrays = dict(zip(plan.op.roles, (each.values() for each in saved.arguments), strict=False))
        # A run keeps only the shapes of examples that were given as objects.
        names = arrays if is_outline(plan.spec.settings.like or "") else saved.tiled
        return _tried(plan, tester, [(saved.origin, {x: arrays[x] for x in names})], own_batch=True)
    own = [(EXAMPLE, dict[str, np.ndarray]())]
    if not source.is_large and not source.own_batch:
        return StageResult()
    if not source.is_large:
        return replace(_tried(plan, tester, own, own_batch=True), statistics=None)
    searched = _tried(plan, tester, _inputs(plan), own_batch=False)
    if not source.own_batch:
        return searched
    if not searched.finding and not searched.doubt:
        return replace(_tried(plan, tester, own, own_batch=True), statistics=searched.statistics)
    return _tried(plan, tester, _inputs(plan), own_batch=True)


def on_plain_pytorch(plan: Plan, tester: Tester, saved: Finding | None = None) -> StageResult:
    """A solution that falls back to PyTorch passes too, and an agent has to be told."""
    if not plan.spec.settings.task or plan.op.forward:
        return StageResult()
    if tester.kernel.run(on_device.is_plain_pytorch, calls=math.inf) is not True:
        return StageResult()
    return StageResult(notes=("the solution ran only PyTorch's own operators",))


def still_fails(plan: Plan, tester: Tester, failures: Iterable[Failure]) -> StageResult:
    """A failure of a shorter batch counts only if its rows, repeated, fail at the task's own."""
    best = sorted(failures, key=lambda each: each.rank)
    names = (plan.op.forward or plan.op).roles
    whole = (x for x in best if x.case.sizes.items() <= plan.op.lengths.items())
    failed = [(x.origin, {name: x.case[name] for name in names}) for x in whole]
    usual = itertools.islice(_inputs(plan), MOST_TRIED_AGAIN)
    inputs = itertools.chain(failed[:MOST_TRIED_AGAIN], usual)
    return _tried(plan, tester, inputs, own_batch=True)


def _inputs(plan: Plan) -> Iterator[tuple[str, Tiles]]:
    """The examples, and then with one argument hard at a time."""
    op, format = plan.op.forward or plan.op, plan.spec.format
    draw = Draw(np.random.default_rng(plan.spec.settings.seed), format, 1, 1)
    yield EXAMPLE, {}
    for origin, sampler in op.inputs.samplers.items():
        if tiles := sampler(draw, {}):
            case = Case({name: op.roles[name] for name in tiles}, tiles)
            yield origin, op.inputs.fit(format, case, plan.spec.settings.max_abs).arrays


def _tried(
    plan: Plan, tester: Tester, inputs: Iterable[tuple[str, Tiles]], own_batch: bool
) -> StageResult:
    """Up to the first that fails."""
    settings, batch = plan.spec.settings, plan.op.inputs.own_batch if own_batch else None
    advice = "Use smaller examples"
    if batch:
        advice = f"Cut its batch with --max-rows {max(1, batch.items // 8)}"
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * MEMORY_SHARE
    too_large = StageResult(
        doubt=f"a call at its own shape needs more memory than there is. {advice}"
    )
    if batch and batch.bytes > memory:
        return too_large
    statistics, blindness = Statistics(budget_used=0), list[str]()
    for turn, (origin, tiles) in enumerate(inputs):
        called = tester.kernel.run(on_device.call, tiles, own_batch)
        if called.failure == "timeout":
            slow = f"a call at its own shape gave {called.message}. {advice}, or raise --timeout"
            return StageResult(doubt=slow)
        found: Summary | Outcome = called
        if not called.failure and (settings.in_place or not called.mutated):
            found = tester.kernel.run(on_device.judge, settings.seed + turn, calls=math.inf)
        if isinstance(found, Outcome) and OUT_OF_MEMORY.search(found.message):
            return too_large
        if isinstance(found, Outcome) or found.mismatch:
            return StageResult(_finding(plan, tester, origin, tiles, found), statistics=statistics)
        used = max(statistics.budget_used, found.used)
        statistics = replace(
            statistics, elements=statistics.elements + found.judged, budget_used=used
        )
        blindness.append(found.blindness)
    return StageResult(doubt=blindness[0] if all(blindness) else "", statistics=statistics)


def _finding(
    plan: Plan, tester: Tester, origin: str, tiles: Tiles, found: Summary | Outcome
) -> Finding:
    roles, format = (plan.op.forward or plan.op).roles, plan.spec.format
    arrays = [tiles.get(name, role.plain(format, np.zeros(0))) for name, role in roles.items()]
    shown = dict.fromkeys(roles, "as in the examples")
    shown |= {name: f"{array_text(tile)}, repeated" for name, tile in tiles.items()}
    # A gradient's cotangents are drawn in the kernel's process.
    wrapper = None if plan.op.forward else _snippet(plan, [name in tiles for name in roles])
    fields = found.as_a_finding() | {"shown": shown, "tiled": tuple(tiles)}
    return finding_on(arrays, plan, tester, wrapper, origin=origin, **fields)


def _snippet(plan: Plan, tiled: list[bool]) -> str:
    like = plan.spec.settings.like or ""
    if plan.spec.settings.task:
        return _SNIPPET.format(examples="task['get_inputs']()", tiled=tiled)
    setup = import_line(None if is_outline(like) or is_unnamed(like) else like, "like")
    return f"{setup}\n{_SNIPPET.format(examples='like()', tiled=tiled)}"
