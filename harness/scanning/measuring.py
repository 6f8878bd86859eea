"""One call of a site as a small program, and how far its results are from the true ones."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..budgets.precision import underflow_allowance
from ..core import cutting, program
from ..core.arrays import as_array, as_tensor
from ..core.dtypes import FORMATS, Array, floats_as
from ..core.program import EXACT_KINDS, Evaluate, Kind, Program, Step
from ..core.softmax_steps import SOUND
from .gathering import VOCABULARY, SampledResult, SiteCall
from .lineage import Input, with_float64
from .sampling import SampledRows

Tables = Sequence[Array]  # the scores, and then each result that is judged
Held = Mapping[Step, torch.Tensor]  # values in the place of some steps
DtypeOf = Callable[[Step], str | None]  # that a step's result is rounded to

MASKED = -9000.0  # a true value under this is a mask's
DEEP, SHALLOW = -1000.0, -20.0  # a bias under the first masks; one of two values under the second
NEAR_SHARE, NEAR_RANKS = 0.05, 2  # a tie is near within this share of a row's spread, and ranks
MOST_WHOLE, MOST_WHOLE_BACKWARD = 2**26, 2**22  # values in an array that can't be sampled
LARGEST_EPSILON = 1e-3  # a larger term in a softmax's sum is meant, as an attention sink is
GUARDS = ("where", "masked_fill", "nan_to_num")


class TooLargeError(Exception):
    """Some rows of each result need the whole of an array that is too large."""


def as_written(step: Step) -> str:
    return step.dtype


class SiteProgram:
    """It runs on the model's device. Use under `plain_arithmetic`."""

    def __init__(self, call: SiteCall, shortcuts: Mapping[Step, torch.Tensor]) -> None:
        call.rows = call.rows or SampledRows.among(call.scores.shape)
        self.call, self.kind = call, call.described()
        wide = call.scores.shape[-1:] >= (VOCABULARY,)
        self.is_over_tokens = self.kind == "logits" or (wide and self.kind in ("loss", "sampler"))
        telling = list(filter(self._is_telling, call.results.values()))
        ranking = [each for each in telling if each.step.kind is Kind.RANKING]
        wanted = [(call.scores, call.rows), *((each.step, each.rows) for each in telling)]
        wanted += [(each.step.operands[0], each.rows) for each in ranking]
        scores, *tables = _sampled(wanted, shortcuts)
        most = MOST_WHOLE_BACKWARD if call.origin.backward else MOST_WHOLE
        fitting = [at for at in range(len(telling)) if _largest([scores, tables[at]]) <= most]
        if not fitting:
            raise TooLargeError
        self.results = [telling[at] for at in fitting]
        self.outputs = [scores, *(tables[at] for at in fitting)]
        self.steps = Program(self.outputs).steps
        starts = _starts(Program(self.outputs))
        self.starts: Held = dict(zip(starts, Program(starts).run(), strict=True))
        self.true = self.run(self.starts)
        with _holding(self.starts):
            ranked = map(as_array, Program(tables[len(telling) :]).run())
        self._ranked = dict(zip((each.step for each in ranking), ranked, strict=True))
        self.got = [self.true[0], *(floats_as(each.values, np.float64) for each in self.results)]

    def _is_telling(self, result: SampledResult) -> bool:
        """The order of tokens is judged through their probabilities."""
        step = result.step
        if step.kind is Kind.RANKING:
            return self.kind == "router"
        return step.holds_floats or (self.kind == "sampler" and step.dtype == "bool")

    @cached_property
    def inputs(self) -> dict[Step, tuple[Input, cutting.Selection]]:
        """The given steps that something could make again, with the positions that are read."""
        inputs = {}
        for step in self.steps:
            source: Any = step.function
            selection: cutting.Selection = (None,) * len(step.shape)
            if isinstance(source, cutting.Excerpt):
                source, selection = source.whole, source.selection
            if isinstance(source, Input) and source.maker:
                inputs[step] = source, selection
        return inputs

    def run(self, held: Held, dtype_of: DtypeOf = lambda step: None) -> Tables:
        with _holding(held):
            return list(map(as_array, Program(self.outputs).run(_evaluation(dtype_of))))

    def with_scores(self, scores: Array) -> Held:
        """For a run from these scores on."""
        step = self.outputs[0]
        while step.name == "reshape":
            step = step.operands[0]
        device = next(iter(self.starts.values())).device
        return {**self.starts, step: as_tensor(scores).to(device).reshape(step.shape)}

    def _scores(self, held: Held, evaluate: Evaluate = program.exactly) -> Array:
        with _holding(held):
            return as_array(Program(self.outputs[:1]).run(evaluate)[0])

    def _on_the_way(self, held: Held) -> dict[Step, Array]:
        """The values of each step before the scores that has one for each of those."""
        tables = {}

        def evaluate(step: Step, operands: Sequence[torch.Tensor]) -> Any:
            result = step.function(*operands)
            if step.varies and step.format and step.size == self.true[0].size:
                tables[step] = as_array(result).reshape(self.true[0].shape)
            return result

        self._scores(held, evaluate)
        return tables

    @cached_property
    def earlier_scores(self) -> dict[Step, Array]:
        width = self.outputs[0].shape[-1:]
        return {x: y for x, y in self._on_the_way(self.starts).items() if x.shape[-1:] == width}

    def scores_as_written(self) -> Array:
        return self._scores(self.starts, _evaluation(as_written))

    @cached_property
    def bias(self) -> Array:
        """The scores with q and k at 0, which leaves what masks and positions add to them."""
        starts = self.starts.items()
        return self._scores({s: x * 0 if s.varies and not _is_a_mask(x) else x for s, x in starts})

    @cached_property
    def hidden(self) -> Array:
        """The scores that a mask is meant to take out."""
        added = self.bias
        few = added.min() <= SHALLOW and ((added == 0) | (added <= SHALLOW)).all()
        masked = (added <= (SHALLOW if few else DEEP)) | (self.true[0] == -np.inf)
        return np.asarray(masked | sum(self.unmasked.values(), False)) > 0

    @cached_property
    def unmasked(self) -> dict[Step, Array]:
        """For each guard against infinities, the masked scores that it has turned into 0."""
        tables, found = self.earlier_scores, {}
        for guard in (step for step in tables if step.name in GUARDS):
            for before in (tables[x] for x in guard.operands if x in tables):
                if (zeroed := (before == -np.inf) & (tables[guard] == 0)).any():
                    found[guard] = zeroed
        return found

    @cached_property
    def live(self) -> Array:
        """The rows with some score in view. Nothing reads the others, which are padding."""
        return np.asarray(~self.hidden.all(axis=1))

    @cached_property
    def swallowed(self) -> tuple[Step | None, float]:
        """An epsilon beside a sum of unshifted exponentials, and the most weight that it takes."""
        for step in (x for x in self.steps if x.name == "add" and self.call.is_unshifted):
            total, added = step.operands[0], step.operands[-1]
            if total.name == "sum" and added.kind is Kind.GIVEN and not added.shape:
                least = np.exp(self.true[0][self.live]).sum(axis=1).min(initial=np.inf)
                if 0 < (epsilon := float(added.function())) < LARGEST_EPSILON:
                    return step, float(epsilon / (least + epsilon))
        return None, 0.0

    def masked_mass(self, scores: Array) -> float:
        if not (self.hidden & (scores > -1e30)).any():
            return 0.0
        mass = SOUND.softmax(scores[self.live]).sum(axis=1, where=self.hidden[self.live])
        return float(np.nan_to_num(mass).max(initial=0))

    def error(self, got: Tables, true: Tables) -> float:
        """The worst result's mean error, as a share of its mean size."""
        if self.kind == "logits":
            return self.perplexity_error(got[1], true[1])
        return max(self._error(at, got[at], true[at]) for at in range(1, len(true)))

    def _error(self, at: int, got: Array, true: Array) -> float:
        result = self.results[at - 1]
        if np.isnan(got[np.isfinite(true)]).any():
            return math.inf
        live = self.live if result.rows is self.call.rows else slice(None)
        got, true = got[live], true[live]
        if result.step in self._ranked:
            return _turned_share(got, true, self._ranked[result.step][live])
        if got.dtype == bool:  # a cut in a sampler, which may move by one token in each row
            kept = np.minimum(true.sum(axis=1), (~true).sum(axis=1)).clip(min=1)
            return float(((got != true).sum(axis=1) - 1).clip(min=0).sum() / kept.sum())
        if result.step.name == "cumsum" and "draw" in self.call.names:  # each token's own chance
            got, true = np.diff(got, prepend=0), np.diff(true, prepend=0)
        known = np.isfinite(true) & (true > MASKED if "_log_softmax" in self.call.names else True)
        return share_off(got[known], true[known])

    def perplexity_error(self, got: Array, true: Array) -> float:
        """The share by which these logits raise the perplexity of text that the true ones write."""
        log_p, log_q = (SOUND.log_softmax(each[self.live]) for each in (true, got))
        terms = np.where(log_p > -700, np.exp(log_p) * (log_p - log_q), 0)
        return float(
            np.nan_to_num(
                np.expm1(terms.sum() / max(len(terms), 1)), nan=np.inf, posinf=np.inf
            ).clip(min=0)
        )


def _sampled(wanted: Sequence[tuple[Step, SampledRows]], shortcuts: Held) -> list[Step]:
    """Steps that give just those rows, as tables. They are copies, and so may be changed."""

    def shortened(step: Step, copy: Step) -> Step:
        return program.given(with_float64(shortcuts[step]), True) if step in shortcuts else copy

    stacks = Program([rows.stacked(step) for step, rows in wanted]).changed(shortened).outputs
    parts = cutting.cut(stacks, [rows.selection for _, rows in wanted])
    return [program.reshaped(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in parts]


def _largest(steps: Sequence[Step]) -> int:
    return max(step.size for step in Program(steps).steps if step.kind is not Kind.VIEW)


def _starts(whole: Program) -> list[Step]:
    """Where a site's own steps start: at the operands of its products, or at what it is given."""
    steps = whole.steps
    products = [step for step in steps if step.kind is Kind.PRODUCT and step.varies]
    own = whole.downstream(products or (step for step in steps if step.kind is not Kind.GIVEN))
    read = (each for step in steps if step in own for each in step.operands if each not in own)
    return list(dict.fromkeys(read)) or list(steps[:1])


def _is_a_mask(x: torch.Tensor) -> bool:
    return float(x.max()) in (0, 1) and bool(((x == 0) | (x == 1) | (x <= SHALLOW)).all())


def _evaluation(dtype_of: DtypeOf) -> Evaluate:
    def evaluate(step: Step, operands: Sequence[torch.Tensor]) -> Any:
        result, dtype = step.function(*operands), dtype_of(step)
        rounds = dtype in FORMATS and step.kind not in EXACT_KINDS and step.format
        return result.to(getattr(torch, dtype)).double() if dtype and rounds else result

    return evaluate


def share_off(got: Array, true: Array) -> float:
    """A gradient that has vanished below float32's range harms nothing."""
    errors = (np.abs(got - true) - underflow_allowance(FORMATS["float32"])).clip(min=0)
    off = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).sum()
    return float(off and off / np.abs(true).sum())


def _turned_share(got: Array, true: Array, scores: Array) -> float:
    """Of a router's choices, those that have turned, and not by a near tie. One may."""
    count = true.shape[1] if true.shape[1] < scores.shape[1] else max(1, scores.shape[1] // 8)
    chosen, best = (np.take_along_axis(scores, each[:, :count], 1) for each in (got, true))
    sign = -1 if (best.max(axis=1) < scores.max(axis=1)).any() else 1  # it may take the lowest
    chosen, scores, last = sign * chosen, sign * scores, (sign * best).min(axis=1, keepdims=True)
    passed_over = (scores[:, None, :] > chosen[:, :, None]).sum(axis=2) - count
    spread = np.std(scores, axis=1, keepdims=True, where=np.isfinite(scores))
    far = (last - chosen > NEAR_SHARE * spread) | (passed_over >= NEAR_RANKS)
    return max(0, int(np.count_nonzero(far)) - 1) / max(chosen.size, 1)


@contextlib.contextmanager
def _holding(arrays: Held) -> Iterator[None]:
    saved = [(step, step.kind, step.function, step.operands) for step in arrays]
    for step, array in arrays.items():
        step.kind, step.function, step.operands = Kind.GIVEN, array.detach, ()
    try:
        yield
    finally:
        for step, *fields in saved:
            step.kind, step.function, step.operands = fields  # type: ignore[assignment]
