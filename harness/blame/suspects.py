"""Each change that may be tried, at each step of a program where it makes sense."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.arrays import row_sums
from ..core.dtypes import FORMATS, Array, Format
from ..core.program import Evaluate, Kind, Step, same
from ..core.softmax_steps import SoftmaxSteps, peak
from . import changes, epsilons, softmax_changes
from .changes import HALVES, Change, Edit, after
from .observation import Observation, StepName, Suspect
from .softmax_changes import Variant

# The steps inside a softmax: the field of SoftmaxSteps for each, its name, and in words.
_PARTS = {
    "exp": ("exp", "the exp in {}"),
    "total": ("sum", "the sum in {}"),
    "log": ("log", "the log in {}"),
    "probability": ("softmax", "the probability in {}"),
    "other_sums": ("sum", "the row sum in the gradient of {}"),
    "before_log": ("softmax", "the probability before the log in {}"),
}
MOST_MISREAD = 5  # earlier arrays that are tried in the place of one operand
_GUARDED = {"log", "log2", "div", "reciprocal", "sqrt", "rsqrt", "xlogy"}  # by an epsilon, often
_ON_LOGITS = {"softmax", "log_softmax", "logsumexp", "softmax_backward", "log_softmax_backward"}


@dataclass(frozen=True)
class Clues:
    """What a failure is known to depend on, which rules some suspects out."""

    values: bool = True  # it passes on ordinary values
    size: bool = True  # it passes at some other size, or no other may be tried
    recurs: bool = False  # and fails again one column past a whole block
    onset: float | None = None  # the least size of logit at which it fails
    float8: bool = False  # it may cut the operands of a matrix product to that


@dataclass(frozen=True)
class Family:
    """A suspect with one positive constant, which lies between these."""

    suspect: Callable[[float], Suspect]
    mildest: float
    harshest: float


@dataclass(frozen=True)
class ChangePoint:
    """Where a change is made: a step, one part of the softmaxes, or several steps alike."""

    words: str
    name: str
    step: Step  # the first of them
    sites: Sequence[StepName]
    edited: Callable[[Edit], Evaluate]
    meets_an_exp: bool = True

    def suspect(self, change: Change) -> Suspect:
        mistake, evaluate = change.mistake.replace("{}", self.words), self.edited(change.edit)
        sites = frozenset(self.sites)
        return Suspect(change.cause, mistake, sites, evaluate, self.sites[0], change.noise)


def _edited_step(edit: Edit) -> Evaluate:
    return lambda step, operands: edit(step.function if step.operands else same)(*operands)


def _edited_part(part: str, edit: Edit) -> Evaluate:
    changed: dict[str, Any] = {part: edit(getattr(SoftmaxSteps(), part) or same)}
    return _in_the_way_of(SoftmaxSteps(**changed))


def _in_the_way_of(core: SoftmaxSteps) -> Evaluate:
    """A softmax that is written out step by step has the core's maximum and exp."""

    def evaluate(step: Step, operands: Sequence[Array]) -> Any:
        if step.kind is Kind.SOFTMAX:
            return getattr(core, step.name)(*operands)
        if step.name == "mul":
            return step.function(*operands) if core.skips_zeros else operands[0] * operands[-1]
        return core.exp(*operands) if step.name == "exp" else core.shift(*operands)[..., :1]

    return evaluate


class Lineup:
    """The suspects for one program. Of two that predict as well, the earlier is named."""

    def __init__(
        self, failure: Observation, format: Format, names: Sequence[str], clues: Clues
    ) -> None:
        """`names` are those of the arguments, by their places in the call."""
        self.failure, self.format, self.names, self.clues = failure, format, names, clues
        self.first = {site: step for step, site in reversed(failure.sites.items())}
        self.readers: dict[Step, set[str]] = {}
        for step in reversed(failure.program.steps):
            reading = self.readers.get(step, set()) if step.kind is Kind.VIEW else {step.name}
            for operand in step.operands:
                self.readers.setdefault(operand, set()).update(reading)
        self.places = [self._at(site) for site in dict.fromkeys(failure.sites.values())]
        self.steps = [
            e for e in self.places if e.step.holds_floats and e.step.kind is not Kind.VIEW
        ]
        family = [each for each in self.steps if each.step.kind is Kind.SOFTMAX]
        self.parts = [self._part(name, family) for name in _PARTS] if family else []
        self.softmaxes = family or [each for each in self.steps if _is_shift_or_exp(each.step)]
        self.n = max((each.step.terms for each in self.softmaxes), default=1)
        self.has_softmax = bool(family) or len({each.name for each in self.softmaxes}) > 1

    def _at(self, site: StepName) -> ChangePoint:
        step = self.first[site]
        meets_an_exp = bool(self.readers.get(step, set()) & {*_ON_LOGITS, "exp"})
        return ChangePoint(self._words(site), site.name, step, [site], _edited_step, meets_an_exp)

    def _words(self, site: StepName) -> str:
        if site.name == "argument":
            return f"`{self.names[site.number]}`"
        if not site.expression:
            return f"the {site.name} step{' of the gradient' * site.origin.backward}"
        if site.origin.backward:
            return f"the gradient of `{site.expression}`"
        last = max((e for e in self.first if e.origin == site.origin), key=self._serial)
        return f"{f'the {site.name} step of ' * (site != last)}`{site.expression}`"

    def _serial(self, site: StepName) -> int:
        return self.first[site].serial

    def _part(self, part: str, family: Sequence[ChangePoint]) -> ChangePoint:
        name, words = _PARTS[part]
        sites, edited = [each.sites[0] for each in family], functools.partial(_edited_part, part)
        return ChangePoint(words.format(_whole(family[0])), name, family[0].step, sites, edited)

    def _all(self, words: str, places: Sequence[ChangePoint]) -> list[ChangePoint]:
        sites = [each.sites[0] for each in places]
        return [replace(places[0], words=words, sites=sites)] if places[1:] else []

    def _variant(self, variant: Variant) -> Suspect:
        cause, mistake, core, noise = variant
        products = [e for e in self.steps if e.name == "mul" and e.sites[0].is_built_in]
        places = [*self.softmaxes, *(() if core.skips_zeros else products)]
        sites, words = frozenset(each.sites[0] for each in places), _whole(places[0])
        mistake = mistake.replace("{}", words)
        return Suspect(cause, mistake, sites, _in_the_way_of(core), places[0].sites[0], noise)

    def fixed(self) -> Iterator[Suspect]:
        """Those with no constant to fit."""
        named = [*self.parts, *self.steps]
        if self.clues.float8 and self.softmaxes:
            bytes_ = (each for each in FORMATS.values() if each.is_a_byte)
            yield from (self._variant(softmax_changes.unscaled(each)) for each in bytes_)
        for place in (each for each in named if each.name == "sum"):
            yield from map(place.suspect, changes.narrow_sums(place.step.terms))
        yield from map(self._variant, self._of_softmaxes() if self.softmaxes else ())
        for place in (each for each in self.with_epsilons() if not epsilons.is_a_norm(each.step)):
            yield place.suspect(epsilons.left_out(place.step))
        for place in self.steps:
            if place.step.kind is Kind.PRODUCT and place.step.name == "matmul":
                yield from map(place.suspect, changes.lost_tails(place.step.terms, product=True))
            if place.name == "cumsum":
                yield from map(place.suspect, changes.running_sums())
            if any(self._is_a_mask(each) for each in place.step.operands):
                yield from map(place.suspect, changes.slipped_masks())
            if place.name in ("div", "mul") and place.step.size == 1 and _summed(place.step):
                mistake = f"{place.words} divided by the number of all terms, ignored ones too"
                sites, site = frozenset(place.sites), place.sites[0]
                yield Suspect("wrong-factor", mistake, sites, _mean_of_all, site)
        for place in (each for each in named if each.name == "sum" and self.clues.size):
            yield from map(place.suspect, changes.lost_tails(place.step.terms))
        for place in self._outermost_first():
            yield from map(place.suspect, changes.omissions(place.step))
        for place in self.parts[-2:-1]:
            yield place.suspect(Change("missing-step", "{} were left out", after(np.zeros_like)))
        for factor in changes.USUAL_FACTORS:
            yield from (each.suspect(changes.scaled(factor)) for each in self._outermost_first())
        for place in (each for each in self.steps if each.name == "argument"):
            yield place.suspect(Change("missing-step", "{} were 1", after(np.ones_like)))
        yield from self._of_indices()
        yield from self._of_precision()
        for at, place in enumerate(self.steps):
            yield from self._misreadings(place, self.steps[:at][::-1])

    def _of_indices(self) -> Iterator[Suspect]:
        """Arrays of one shape, as keys and values are, often share their offsets."""
        copies = [each for each in self.places if each.step.kind is Kind.VIEW]
        for place in (*self._all("", copies), *copies):
            yield place.suspect(changes.misgrouped())
        arguments = [each for each in self.places if each.name == "argument"]
        pairs = (
            x for x in itertools.combinations(arguments, 2) if x[0].step.shape == x[1].step.shape
        )
        both = (
            self._all(f"{one.words} and {other.words}", [one, other])[0] for one, other in pairs
        )
        for place in (*arguments, *both):
            if not place.step.holds_floats:
                yield from map(place.suspect, changes.shifted_integers())
            yield from map(place.suspect, changes.misindexings(place.step.shape))

    def _misreadings(self, place: ChangePoint, earlier: Sequence[ChangePoint]) -> Iterator[Suspect]:
        """It reads an array from before or after some step, such as logits without their cap."""
        for at, operand in enumerate(place.step.operands):
            alike = [each for each in earlier if operand.varies and each.step.size == operand.size]
            for other in alike[:MOST_MISREAD] if not place.sites[0].origin.backward else ():
                suspect = place.suspect(
                    Change("wrong-operand", f"{{}} read {other.words}", lambda function: function)
                )
                yield replace(suspect, misread=(at, other.sites[0]))

    def with_epsilons(self) -> Iterator[ChangePoint]:
        for place in self.steps:
            guards = self.readers.get(place.step, set()) & {*_GUARDED, "pow"}
            operands = [self.failure.exact[each] for each in place.step.operands]
            if epsilons.is_a_norm(place.step) or (
                guards and epsilons.has_one(place.step, operands)
            ):
                yield place

    def misplaced_epsilons(self) -> Iterator[Suspect]:
        for place in (each for each in self.with_epsilons() if each.name == "add"):
            yield from map(
                place.suspect, epsilons.misplacements(place.step, self.readers[place.step])
            )

    def _is_a_mask(self, step: Step) -> bool:
        return not step.varies and changes.is_mask(self.failure.exact[step])

    def _outermost_first(self) -> list[ChangePoint]:
        """Several steps in a row can make one term 0. The step that holds the term is named."""
        forward = [each for each in self.steps if not each.sites[0].origin.backward]
        backward = [each for each in self.steps if each.sites[0].origin.backward]
        return sorted([*backward, *forward[::-1]], key=lambda e: e.step.kind is Kind.MOVE)

    def _of_softmaxes(self) -> Iterator[Variant]:
        sound, n = SoftmaxSteps(work=self.format.accumulator.nearest), self.n
        for change in changes.narrow_sums(n):
            narrow = change.edit(row_sums)
            core, mistake = replace(sound, total=narrow, other_sums=narrow), change.mistake
            yield Variant(change.cause, mistake.format("the sums in {}"), core, change.noise)
        if self.clues.recurs:  # or it could not be told from a maximum that starts at 0
            yield softmax_changes.padded(sound, 8, 0.0)
            core = replace(sound, shift=lambda x: np.maximum(peak(x), 0))
            yield Variant("size-boundary", "the maximum in {} took in padding of 0", core)
        if self.clues.values:
            yield from softmax_changes.of_large_logits(self.format, n)
        if self.clues.size:
            yield from softmax_changes.of_blocks(sound, n)

    def _of_precision(self) -> Iterator[Suspect]:
        narrower = [FORMATS["float32"], *HALVES][self.format.name != "float64" :]
        for narrow in narrower:
            for place in (*self.steps, *self.parts[:-1]):
                yield place.suspect(changes.roundings(place.name, narrow))
        products = [each for each in self.steps if each.step.kind is Kind.PRODUCT]
        for place in (*self._all("every matrix product", products), *products):
            yield from map(place.suspect, changes.narrow_operands())
        for place in (each for each in products if each.name == "matmul"):
            yield from map(place.suspect, changes.narrow_products())
        for narrow in narrower:
            evaluate = functools.partial(_all_in, narrow.nearest)
            mistake, noise = f"every step were in {narrow.name}", changes.ROUNDING_NOISE
            yield Suspect("low-precision", mistake, frozenset(self.first), evaluate, None, noise)
        if self.softmaxes:
            yield from map(self._variant, softmax_changes.of_rounding(self.format))
        for place in (e for e in (*self.parts, *self.steps) if e.name in ("exp", "log", "tanh")):
            for narrow in narrower:
                edit = functools.partial(_wholly_in, narrow.nearest)
                change = Change("low-precision", f"{{}} were in {narrow.name}", edit)
                yield place.suspect(replace(change, noise=changes.ROUNDING_NOISE))
            if place.name != "log":
                yield from map(place.suspect, changes.approximations(self.format))

    def families(self) -> Iterator[Family]:
        format, tiny = self.format, FORMATS["float64"].tiny

        def bounding(
            place: ChangePoint, cause: str, bound: changes.Bound
        ) -> Callable[[float], Suspect]:
            return lambda c: place.suspect(changes.bounded(cause, bound, c))

        def varying(make: Callable[[float], Variant]) -> Callable[[float], Suspect]:
            return lambda c: self._variant(make(c))

        if self.softmaxes and self.clues.values:
            for work in dict.fromkeys((format.accumulator, format)):
                floored = functools.partial(softmax_changes.floored, work)
                yield Family(varying(floored), format.largest, format.unit)
        for place in (*self.parts, *self.steps):
            readers = self.readers.get(place.step, set()) if place in self.steps else set()
            if place.name in ("exp", "sum", "softmax") or readers & _GUARDED:
                for bound in changes.EPSILONS:
                    yield Family(bounding(place, "epsilon-or-clip", bound), tiny, epsilons.LARGEST)
            if readers & {*_ON_LOGITS, "exp"} and -np.inf in self.failure.exact[place.step]:
                yield Family(bounding(place, "masking", changes.FINITE_MASK), format.largest, 1.0)
            if self.clues.values and (readers & {*_ON_LOGITS, "exp"} or "log" in place.name):
                for bound in changes.CLIPS:
                    yield Family(bounding(place, "epsilon-or-clip", bound), format.largest, 1.0)
        # Padding adds to the sum as an epsilon does. A soft cap makes even padding of -inf finite.
        capped = any(each.name == "tanh" for each in self.steps)
        if self.softmaxes and not capped:
            yield Family(varying(softmax_changes.unshifted_with), tiny, 0.1)
        if self.softmaxes and (self.clues.size or capped):
            for block in (each for each in (8, 16, 32, 64, 128, 256, 1024, 4096) if self.n % each):
                padded = functools.partial(_padded_below, block)
                yield Family(varying(padded), format.largest, 1.0)

    def scalable(self) -> list[ChangePoint]:
        return [*self._outermost_first(), *self.parts[:3]]


def _whole(place: ChangePoint) -> str:
    """The softmax at this place, in words."""
    is_one_step = place.step.kind is Kind.SOFTMAX and place.sites[0].expression
    return f"`{place.sites[0].expression}`" if is_one_step else "the softmax"


def _is_shift_or_exp(step: Step) -> bool:
    along_rows = step.name == "amax" and step.shape == (*step.operands[0].shape[:-1], 1)
    return along_rows or step.name == "exp"


def _summed(step: Step) -> Step | None:
    """The sum that is this step's first operand."""
    step = step.operands[0]
    while step.kind is Kind.VIEW or step.name == "neg":
        step = step.operands[0]
    return step if step.name == "sum" else None


def _mean_of_all(step: Step, operands: Sequence[Array]) -> Any:
    return operands[0] / (_summed(step) or step).terms


def _all_in(rounded: changes.Function, step: Step, operands: Sequence[Array]) -> Any:
    return rounded(
        SoftmaxSteps(work=rounded).evaluate(step, operands) if step.operands else operands[0]
    )


def _wholly_in(rounded: changes.Function, function: changes.Function) -> changes.Function:
    return lambda x: rounded(function(rounded(x)))


def _padded_below(block: int, depth: float) -> Variant:
    return softmax_changes.padded(SoftmaxSteps(), block, -depth)
