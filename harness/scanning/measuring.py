"""One call of a site as a small program, and how far its results are from the true ones."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..budgets.softmax_steps import SOUND
from ..core.dtypes import FORMATS, Array, floats_as
from ..core.program import EXACT_KINDS, Evaluate, Kind, Program, Step
from .gathering import VOCABULARY, Result, SiteCall
from .sampling import Sampler, TooLargeError, chosen_rows

Values = Sequence[Array]  # the scores, and then each result that is judged
Rounding = Callable[[Step], str | None]  # the dtype that a step's result is rounded to

MASKED = -9000.0  # a true value under this is a mask's
DEEP, SHALLOW = -1000.0, -20.0  # a bias under the first masks; one of two values under the second
NEAR_SHARE, NEAR_RANKS = 0.05, 2  # a tie is near within this share of a row's spread, and ranks
MOST_WHOLE, MOST_WHOLE_BACKWARD = 2**26, 2**22  # values in an array that can't be sampled


def as_written(step: Step) -> str:
    return step.dtype


class SiteProgram:
    """Use under `np.errstate(all="ignore")`. Raises TooLargeError if nothing can be judged."""

    def __init__(self, call: SiteCall, shortcuts: Any) -> None:
        call.rows = chosen_rows(call.scores.shape) if call.rows is None else call.rows
        self.call, self.kind = call, call.described()
        self.sampler = Sampler(
            shortcuts, MOST_WHOLE_BACKWARD if call.origin.backward else MOST_WHOLE
        )
        self.outputs, self.results = [self.sampler.rows(call.scores, call.rows)], list[Result]()
        wide = call.scores.shape[-1:] >= (VOCABULARY,)
        self.is_over_tokens = self.kind == "logits" or (wide and self.kind in ("loss", "sampler"))
        ranked: dict[int, Step] = {}
        for result in filter(self._is_telling, call.results.values()):
            with contextlib.suppress(TooLargeError):
                self.outputs.append(self.sampler.rows(result.step, result.rows))
                self.results.append(result)
                if result.step.kind is Kind.RANKING:
                    ranked[len(self.results)] = self.sampler.rows(
                        result.step.operands[0], result.rows
                    )
        if not self.results:
            raise TooLargeError
        self.steps = Program(self.outputs).steps
        samples = [each for each in self.steps if each in self.sampler.samples]
        arrays = iter(Program([*self.outputs, *ranked.values(), *samples]).run())
        self.true = [next(arrays) for _ in self.outputs]
        self._ranked = dict(zip(ranked, arrays, strict=False))
        self.samples = dict(zip(samples, arrays, strict=True))  # as tables, which are small
        self.got = [self.true[0], *(floats_as(each.values, np.float64) for each in self.results)]

    def _is_telling(self, result: Result) -> bool:
        """The order of tokens is judged through their probabilities."""
        step = result.step
        if step.kind is Kind.RANKING:
            return self.kind == "router"
        return step.holds_floats or (self.kind == "sampler" and step.dtype == "bool")

    def run(self, held: Mapping[Step, Array], rounding: Rounding = lambda step: None) -> Values:
        """With these arrays in the place of some steps."""
        with _holding(held):
            return Program(self.outputs).run(_evaluation(rounding))

    def sizes_of_steps(self) -> dict[Step, float]:
        """The largest value in view, of each table on the way to the scores."""
        sizes = {}

        def evaluate(step: Step, operands: Sequence[Array]) -> Any:
            result = step.function(*operands)
            if step.varies and step.dtype in FORMATS and step.shape == self.hidden.shape:
                sizes[step] = float(np.abs(result).max(where=~self.hidden, initial=0))
            return result

        with _holding(self.samples):
            Program(self.outputs[:1]).run(evaluate)
        return sizes

    def scores_as_written(self) -> Array:
        with _holding(self.samples):
            return Program(self.outputs[:1]).run(_evaluation(as_written))[0]

    @cached_property
    def bias(self) -> Array:
        """The scores with q and k at 0, which leaves what masks and positions add to them."""
        held = {
            step: x * 0 if step.varies and not _is_a_mask(x) else x
            for step, x in self.samples.items()
        }
        with _holding(held):
            return Program(self.outputs[:1]).run()[0]

    @cached_property
    def hidden(self) -> Array:
        """The scores that a mask is meant to take out."""
        added = self.bias
        few = added.min() <= SHALLOW and ((added == 0) | (added <= SHALLOW)).all()
        return np.asarray((added <= (SHALLOW if few else DEEP)) | (self.true[0] == -np.inf))

    @cached_property
    def live(self) -> Array:
        """The rows with some score in view. Nothing reads the others, which are padding."""
        return np.asarray(~self.hidden.all(axis=1))

    def masked_mass(self, scores: Array) -> float:
        if not (self.hidden & (scores > -1e30)).any():
            return 0.0
        mass = SOUND.softmax(scores[self.live]).sum(axis=1, where=self.hidden[self.live])
        return float(np.nan_to_num(mass).max(initial=0))

    def error(self, got: Values, true: Values) -> float:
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
        if at in self._ranked:
            return _turned_share(got, true, self._ranked[at][live])
        if got.dtype == bool:  # a cut in a sampler, which may move by one token in each row
            kept = np.minimum(true.sum(axis=1), (~true).sum(axis=1)).clip(min=1)
            return float(((got != true).sum(axis=1) - 1).clip(min=0).sum() / kept.sum())
        if result.step.name == "cumsum" and "draw" in self.call.names:  # each token's own chance
            got, true = np.diff(got, prepend=0), np.diff(true, prepend=0)
        known = np.isfinite(true) & (true > MASKED if "log_softmax" in self.call.names else True)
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


def _is_a_mask(x: Array) -> bool:
    return x.max() in (0, 1) and bool(((x == 0) | (x == 1) | (x <= SHALLOW)).all())


def _evaluation(rounding: Rounding) -> Evaluate:
    def evaluate(step: Step, operands: Sequence[Array]) -> Any:
        result, dtype = step.function(*operands), rounding(step)
        rounds = dtype in FORMATS and step.kind not in EXACT_KINDS and step.holds_floats
        return FORMATS[dtype].nearest(result) if dtype and rounds else result

    return evaluate


def share_off(got: Array, true: Array) -> float:
    off = np.nan_to_num(np.abs(got - true), nan=np.inf, posinf=np.inf).sum()
    return float(off and off / np.abs(true).sum())


def _turned_share(got: Array, true: Array, scores: Array) -> float:
    """Of a router's choices, those that have turned, and not by a near tie. One may."""
    count = true.shape[1] if true.shape[1] < scores.shape[1] else max(1, scores.shape[1] // 8)
    chosen, best = (np.take_along_axis(scores, each[:, :count], 1) for each in (got, true))
    sign = 1 if best.mean() >= np.mean(scores, where=np.isfinite(scores)) else -1
    chosen, scores, last = sign * chosen, sign * scores, (sign * best).min(axis=1, keepdims=True)
    passed_over = (scores[:, None, :] > chosen[:, :, None]).sum(axis=2) - count
    spread = np.std(scores, axis=1, keepdims=True, where=np.isfinite(scores))
    far = (last - chosen > NEAR_SHARE * spread) | (passed_over >= NEAR_RANKS)
    return max(0, int(np.count_nonzero(far)) - 1) / max(chosen.size, 1)


@contextlib.contextmanager
def _holding(arrays: Mapping[Step, Array]) -> Iterator[None]:
    """The steps are the sampler's own copies, so they may be changed for a while."""
    saved = [(step, step.kind, step.function, step.operands) for step in arrays]
    for step, array in arrays.items():
        step.kind, step.function, step.operands = Kind.GIVEN, array.view, ()
    try:
        yield
    finally:
        for step, *fields in saved:
            step.kind, step.function, step.operands = fields  # type: ignore[assignment]
