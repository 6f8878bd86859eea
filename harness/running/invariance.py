"""--invariant: a row's bits are the same whatever its batch, its place in that, or the call."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.arrays import as_array
from ..core.dtypes import Array, bits
from ..core.records import Finding
from ..implementations.kernel import LocalKernel, Outcome
from ..reports.causes import remedy
from ..search.tester import Tester
from .batching import DEPENDENT, ITEMS, Items, first_mismatch, independent_items
from .job import Plan
from .stages import StageResult, finding_on

LENGTHS = (127, 1024, 32000)  # of rows, by which a kernel may choose how to split them
MANY_ITEMS = 31  # since another order of a sum often gives the same bits
TALLEST, MOST_VALUES = 2**11 + 1, 2**25  # in a batch
INDIFFERENT = "Neither its place nor its neighbours matter."
_SNIPPET = """\
def kernel(*arrays, on_arrays=kernel):  # the most by which item {item} differs in a batch of {size}
    def first_result(items):
        result = on_arrays(*(x[items] if own else x for x, own in zip(arrays, {batched})))
        return result[0] if isinstance(result, (tuple, list)) else result
    together = first_result(np.arange({size}) % {count})[{place}]
    return float(abs(together - first_result([{item}])[0]).max())"""


@dataclass(frozen=True)
class Difference:
    size: int  # of the least batch in which an item's bits are not what they are alone
    place: int  # of that item, in the batch
    alone: Sequence[Array]
    together: Sequence[Array]
    circumstances: Sequence[str]  # that matter too
    operator: str  # the first whose result differs, in words
    line: str


class _CallFailedError(Exception):
    """Its argument is the outcome."""


def invariant(plan: Plan, tester: Tester, saved: Finding | None = None) -> StageResult:
    if not plan.spec.settings.invariant:
        return StageResult()
    space, tallest = tester.space, 0
    count = ITEMS if space.op.inputs.costly else MANY_ITEMS
    for n in dict.fromkeys(map(space.n.nearest, LENGTHS[: 1 if space.op.lengths else None])):
        if not (items := independent_items(plan, space, n, count)):
            if space.op.forward:  # its forward op has answered for it
                return StageResult(notes=(f"its invariance was not tried, as {DEPENDENT}",))
            return StageResult(doubt=f"--invariant can't be tested, as {DEPENDENT}")
        work = max(sum(items.sizes) // items.count, space.op.inputs.cost // min(items.count, ITEMS))
        most = min(
            space.rows.most, TALLEST, max(9, MOST_VALUES // work // (32 if space.quick else 1))
        )
        found = tester.kernel.run(_first_difference, items, most, calls=40)
        if isinstance(found, Outcome):
            return StageResult(doubt=f"in a batch of another size, it gave {found.message}")
        if found:
            return StageResult(_finding(plan, tester, items, found))
        tallest = max(tallest, most)
    return StageResult(notes=(f"its bits are the same in batches of 1 to {tallest}",))


def _first_difference(kernel: LocalKernel, items: Items, most: int) -> Difference | Outcome | None:
    def run(order: Sequence[int] | Array) -> list[Array]:
        results, outcome = kernel.on_its_own_arrays(items.taken(order).arrays)
        if outcome.failure:
            raise _CallFailedError(outcome)
        return [as_array(y).copy() for y in results]

    def differing(results: Sequence[Array], others: Sequence[Array]) -> Array:
        pairs = zip(results, others, strict=True)
        return np.flatnonzero(
            sum((bits(x) != bits(y)).reshape(len(x), -1).any(1) for x, y in pairs)
        )

    def changed_in(size: int) -> Array:
        order = np.arange(size) % items.count
        return differing(run(order), [y[order] for y in alone])

    try:
        alone = [
            np.concatenate(each)
            for each in zip(*(run([at]) for at in range(items.count)), strict=True)
        ]
        sizes = sorted(
            {n for power in range(12) for n in (2**power, 2**power + 1) if n < most} | {most}
        )
        if not (size := next((n for n in sizes if len(changed_in(n))), 0)):
            return None
        low = max((n for n in sizes if n < size), default=0) + 1
        size = bisect.bisect_left(range(size), True, low, key=lambda n: len(changed_in(n)) > 0)
        order = np.arange(size) % items.count
        results = run(order)
        place = int([*differing(results, [y[order] for y in alone]), 0][0])
        own, copies = [y[place : place + 1] for y in results], run([order[place]] * size)
        moved = differing(copies, [y[[place] * size] for y in copies])
        matters = {
            "the call": len(differing(results, run(order))),
            "its place": len(moved),
            "its neighbours": len(differing(own, [y[place : place + 1] for y in copies])),
        }
        operator, line = _first_operator(kernel, items, order, place)
    except _CallFailedError as error:
        return error.args[0]  # type: ignore[no-any-return]
    by_itself = [y[order[place] :][:1] for y in alone]
    return Difference(
        size, place, by_itself, own, [x for x in matters if matters[x]], operator, line
    )


def _first_operator(kernel: LocalKernel, items: Items, order: Array, place: int) -> tuple[str, str]:
    if kernel.binding.runner is None or kernel.binding.runner.is_compiled:
        return "", ""
    from ..recording.tracing import first_difference

    alone, together = (items.taken(each).arrays for each in (order[place:][:1], order))
    found = first_difference(kernel.on_its_own_arrays, alone, together, place, len(order))
    if not found:
        return "", ""
    name, origin = found
    words = f"`{origin.expression}`, in its {name}" if origin.expression else name
    return f"{words} ({origin.place})", origin.place


def _finding(plan: Plan, tester: Tester, items: Items, found: Difference) -> Finding:
    item, names = found.place % items.count, plan.op.signature.arguments
    one = items.taken([item])
    wrong = [
        path
        for path, results in (("alone", found.alone), ("in the batch", found.together))
        if first_mismatch(plan, one.arrays, results)
    ]
    circumstances = " and ".join(found.circumstances)
    sentences = [
        f"They also depend on {circumstances}." if circumstances else INDIFFERENT,
        f"It is wrong {' and '.join(wrong)}." if wrong else "Both results are sound.",
    ]
    if found.operator:
        sentences.append(f"The first operator to differ is {found.operator}.")
    wrapper = _SNIPPET.format(
        item=item, size=found.size, place=found.place, count=items.count, batched=items.batched
    )
    return finding_on(
        *(items.arrays, plan, tester, wrapper),
        kind="inaccurate",
        cause="batch-dependence",
        symptom=f"a row's bits in a batch of {found.size} are not what they are alone",
        mistake=" ".join(sentences),
        remedy=remedy("batch-dependence"),
        shown=items.described(names),
        origin="ordinary",
        line=found.line,
    )
