"""One call with over 2^31 values, in which an offset of 32 bits wraps."""

import sys
from collections.abc import Sequence
from typing import Any

from ..core.arrays import as_array, namespace
from ..core.dtypes import Array
from ..core.records import Finding
from ..implementations.builtin import BUILTINS
from ..implementations.kernel import LocalKernel, Outcome, Tiling
from ..reports.causes import remedy
from ..search.hunt import OUT_OF_MEMORY
from ..search.tester import Tester
from .batching import DEPENDENT, Items, first_mismatch, independent_items
from .job import Plan
from .stages import StageResult, finding_on

WRAP = 2**31
LENGTH = 4099  # of its rows
PATIENCE = 5  # time-outs
ROOM = 3  # times its arrays' size: themselves, their bands, and what the kernel makes besides
NOT_TRIED = "not tried: over 2^31 values in one call"
_SNIPPET = """\
def kernel(*arrays, on_arrays=kernel):  # it gives the last of {count} tiles
    pairs = zip(arrays, {batched})
    result = on_arrays(*(np.concatenate([x] * {count}) if own else x for x, own in pairs))
    return (result[0] if isinstance(result, tuple) else result)[-{items}:]"""


def past_two_billion(plan: Plan, tester: Tester, saved: Finding | None = None) -> StageResult:
    settings, space = plan.spec.settings, tester.space
    asked = settings.large or saved is not None
    if settings.large is False or (not asked and plan.spec.target in tuple(BUILTINS)):
        return StageResult()
    # A kernel that gets one row at a time, or a batch of bounded height, has no large offsets.
    bounded = space.rows.only and not space.op.shape
    if bounded or settings.rowwise or settings.max_rows or tester.kernel.traits.by_row:
        return StageResult()
    if not asked and not (settings.device or "").startswith(("cuda", "xpu")):
        return StageResult(notes=(f"{NOT_TRIED}, which --large asks for",))
    result = _tried(plan, tester, asked)
    return result if asked or not result.doubt else StageResult(notes=(result.doubt,))


def _tried(plan: Plan, tester: Tester, asked: bool) -> StageResult:
    if not (items := independent_items(plan, tester.space, LENGTH)):
        return StageResult(notes=(f"{NOT_TRIED}, as {DEPENDENT}",))
    found = tester.kernel.run(_in_tiles, items, WRAP, asked, calls=PATIENCE)
    if isinstance(found, str):
        return StageResult(doubt=f"{NOT_TRIED}, as {found}")
    if isinstance(found, Outcome):
        if found.failure == "timeout" or OUT_OF_MEMORY.search(found.message):
            return StageResult(doubt=f"{NOT_TRIED}: {found.message}")
        if found.meant:
            return StageResult(notes=(f"{NOT_TRIED}, which it refuses with {found.message}",))
        return StageResult(_finding(plan, tester, items, found.as_a_finding()))
    first, *extremes = found
    mismatches = (first_mismatch(plan, items.arrays, results) for results in extremes)
    if not (mismatch := next(filter(None, mismatches), None)):
        return StageResult()
    symptom = f"in some tile, {mismatch.failure().splitlines()[0].rstrip('.')}"
    fields = {"kind": "inaccurate", "symptom": symptom, "budget_used": mismatch.used}
    first_is_right = first_mismatch(plan, items.arrays, first) is None
    return StageResult(_finding(plan, tester, items, fields, first_is_right))


def _tiles_for(items: Items, results: Sequence[Array], wrap: int) -> int:
    return wrap // max([*items.sizes, *(y.size for y in results)]) + 2


def _in_tiles(
    kernel: LocalKernel, items: Items, wrap: int, asked: bool
) -> list[list[Array]] | Outcome | str:
    """Its results' first tile, and each value's least and largest over all tiles; or why not."""
    small, outcome = kernel.on_its_own_arrays(items.taken([0] * 3 * items.count).arrays)
    if outcome.failure:
        return f"it takes no other batch ({outcome.message})"
    small = [as_array(y[: items.count]) for y in small]
    count = _tiles_for(items, small, wrap)
    if not asked:
        torch, device = sys.modules.get("torch"), kernel.spec.settings.device
        needed = ROOM * count * sum(x.nbytes for x in (*items.arrays, *small))
        if not torch or needed > torch.get_device_module(device).mem_get_info(device)[0]:
            return f"its device has no {needed / 2**30:.0f} GB free"
    results, outcome = kernel.on_its_own_arrays(items.arrays, Tiling(items.batched, count, wrap))
    if outcome.failure:
        return outcome
    tiles = [y.reshape(count, *own.shape) for y, own in zip(results, small, strict=True)]
    parts = [(y[0], namespace(y).min(y, axis=0), namespace(y).max(y, axis=0)) for y in tiles]
    return [[as_array(x).copy() for x in each] for each in zip(*parts, strict=True)]


def _finding(
    plan: Plan, tester: Tester, items: Items, fields: dict[str, Any], first_is_right: bool = True
) -> Finding:
    count = _tiles_for(items, [], WRAP)
    fields["symptom"] = f"past 2^31 values, {fields['symptom']}"
    if first_is_right:
        fields |= {"cause": "index-overflow", "remedy": remedy("index-overflow")}
    shown = items.described(plan.op.signature.arguments, count)
    wrapper = _SNIPPET.format(count=count, batched=items.batched, items=items.count)
    return finding_on(items.arrays, plan, tester, wrapper, shown=shown, origin="ordinary", **fields)
