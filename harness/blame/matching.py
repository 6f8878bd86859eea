"""Which suspect predicts a kernel's results, on values that it was not fitted to."""

import enum
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.dtypes import Array, Format
from . import epsilons
from .changes import scaled
from .fitting import least_squares, mildest
from .observation import Observation, Suspect
from .suspects import ChangePoint, Clues, Family, Lineup

# The shares of a kernel's error that an exact and a close prediction may leave.
EXACT_SHARE, CLOSE_SHARE = 0.02, 0.25
# A prediction of the size of rounding noise may be this many times too low, or too high.
LOW, HIGH = 4, 16
CLEAR = 30  # a suspect is refuted where it errs this many times more than the kernel
FAINT = 0.25  # of a budget: an error that passes, but is telling if it is predicted to the bit
FEWEST_PREDICTED = 3
# Predictions that it takes to outweigh a refutation. Noise often spares a kernel by luck.
ODDS, NOISY_ODDS = 10, 2
LOST_OTHERWISE = 0.5  # of the predictions may be of an overflow where the kernel gives a number
SURE = 6  # exact predictions; with these and no miss, no other suspect is tried
MOST_WORK = 2**25  # values that the suspects may compute in all
# With one input only: the digits that must be right, in bits, to pick one in some hundreds.
FEWEST_BITS = 12
# Among so many values, errors whose correlation with the true values is above this are no noise.
TELLING_VALUES, ONE_FACTOR = 32, 0.9


class Prediction(enum.Enum):
    EXACT = enum.auto()  # the kernel is wrong, with the suspect's values
    CLOSE = enum.auto()
    LOST = enum.auto()  # both lose outputs to NaN or an infinity, but not the same ones
    SIZE = enum.auto()  # it is wrong by about as much as the suspect
    MISSED = enum.auto()  # in a way that the suspect does not predict
    REFUTED = enum.auto()  # the suspect is wrong, and the kernel is not
    RIGHT = enum.auto()  # both are


PREDICTED = {Prediction.EXACT: 4, Prediction.CLOSE: 3, Prediction.LOST: 2, Prediction.SIZE: 1}
POINTS = PREDICTED | {Prediction.REFUTED: -3}
_AGAINST = (Prediction.MISSED, Prediction.REFUTED)
GROSS_CAUSES = ("missing-step", "wrong-factor", "wrong-operand", "wrong-index", "masking")


@dataclass(frozen=True)
class Probed:
    """A failure, and fresh inputs on which a suspect has to predict the kernel."""

    failure: Observation
    near: Sequence[Observation]  # changes to the failing values
    others: Sequence[Observation]
    far: Sequence[Observation]  # of other shapes, on which the kernel may take another path


def compare(suspect: Suspect, seen: Observation, format: Format) -> Prediction:
    predicted = seen.predicted(suspect)
    errors, modelled = seen.errors, seen.errors_of(predicted)
    error, expected = errors.max(), modelled.max()
    stark = max(format.gross, CLEAR)
    if seen.wrong and expected:
        # A gross change makes NaN of much, so it is held to the kernel's numbers alone.
        if suspect.cause in GROSS_CAUSES and not np.isfinite(seen.got[errors > 1]).any():
            return Prediction.RIGHT if expected == math.inf else Prediction.MISSED
        if error == expected == math.inf:
            same = np.array_equal(np.isinf(errors), np.isinf(modelled))
            return Prediction.EXACT if same else Prediction.LOST
        left = seen.apart(predicted, seen.got).max()
        if left <= CLOSE_SHARE * (error + 1) < math.inf and expected > error / 2:
            if left <= 0.5 + EXACT_SHARE * error:
                return Prediction.EXACT
            return Prediction.MISSED if suspect.cause in GROSS_CAUSES else Prediction.CLOSE
        if expected == math.inf and error > stark:  # kernels differ in what an overflow becomes
            return Prediction.SIZE
        at = errors.argmax()
        miss, modelled_miss = seen.got[at] - seen.true[at], predicted[at] - seen.true[at]
        # An error that takes half of a value away is no noise, and so has a direction.
        opposed = abs(miss) > abs(seen.true[at]) / 2 and miss * modelled_miss < 0
        alike = modelled[at] * CLEAR > error and expected / HIGH <= error <= expected * LOW
        if suspect.noise and alike and not opposed:
            return Prediction.SIZE
    elif FAINT < error <= 1 and np.array_equal(predicted, seen.got):
        return Prediction.EXACT
    if expected > LOW and error < max(1, min(expected, stark) / CLEAR):
        return Prediction.REFUTED
    return Prediction.MISSED if seen.wrong else Prediction.RIGHT


def _tally(suspect: Suspect, probed: Probed, format: Format) -> Counter[Prediction]:
    """Empty unless it predicts the failure and most others near it, and is seldom refuted."""
    failure, tally, nothing = probed.failure, Counter[Prediction](), Counter[Prediction]()
    if compare(suspect, failure, format) not in PREDICTED:
        return nothing
    odds, plain = NOISY_ODDS if suspect.noise else ODDS, min(failure.wrong, format.gross) / LOW
    for group in (probed.near, probed.others):
        for seen in group:
            prediction = compare(suspect, seen, format)
            # A far fainter error than the failure's may be another fault's, as may a lost value.
            alike = plain < seen.wrong and (seen.wrong < math.inf or failure.wrong == math.inf)
            tally[prediction] += prediction is not Prediction.MISSED or alike
            if tally[Prediction.REFUTED] * odds > len(probed.near) + len(probed.others):
                return nothing
        if 2 * tally[Prediction.MISSED] > sum(tally[each] for each in PREDICTED):
            return nothing
    far = (compare(suspect, seen, format) for seen in probed.far)
    tally.update(each for each in far if each in PREDICTED)
    predicted, by_size = sum(tally[each] for each in PREDICTED), tally[Prediction.SIZE]
    refuted = predicted < max(FEWEST_PREDICTED, odds * tally[Prediction.REFUTED])
    # Many a small mistake has errors of some size, so that alone must leave few unexplained.
    vague = tally[Prediction.MISSED] * 5 > predicted and 2 * by_size > predicted
    too_noisy = by_size > max(suspect.noise, LOST_OTHERWISE) * predicted
    return nothing if refuted or vague or too_noisy else tally


def _candidates(
    lineup: Lineup, probes: Sequence[Observation], most_work: int
) -> Iterator[tuple[Suspect, bool]]:
    """Each suspect, and whether it has a constant that was fitted to the failure."""
    failure = lineup.failure
    bounded = (each for family in lineup.families() for each in _bounded(lineup, family))
    resized = (_resized(place, failure, lineup.format) for place in lineup.with_epsilons())
    factors = (_scaled(place, failure, lineup.format) for place in lineup.scalable())
    for fitted, suspects in (
        # Epsilons go first, since before a norm any factor acts as another epsilon does.
        (False, lineup.misplaced_epsilons()),
        (True, resized),
        (False, lineup.fixed()),
        (True, bounded),
        (True, factors),
    ):
        for suspect in suspects:
            if sum(each.work for each in probes) > most_work:
                return
            if suspect:
                yield replace(suspect, has_softmax=lineup.has_softmax), fitted


def _bounded(lineup: Lineup, family: Family) -> list[Suspect]:
    """With the mildest constant that is as wrong as the kernel."""
    failure, goal = lineup.failure, lineup.failure.errors.max() * (1 - CLOSE_SHARE / 16)

    def as_wrong(c: float) -> bool:
        return bool(failure.errors_of(failure.predicted(family.suspect(c))).max() >= goal)

    if not (found := mildest(as_wrong, family.mildest, family.harshest)):
        return []
    # A programmer's constants are round, and a bound is where failures start.
    rounded = (10.0 ** round(math.log10(found)), *(float(f"{found:.{k}g}") for k in (1, 2)))
    likely = dict.fromkeys((*rounded, found, lineup.clues.onset or found))
    low, high = sorted((family.mildest, family.harshest))
    return [family.suspect(c) for c in likely if low <= c <= high]


def _fitted(
    suspect: Callable[[float], Suspect], starts: Sequence[float], seen: Observation, format: Format
) -> float | None:
    def misses(factor: float) -> Array:
        predicted = seen.predicted(suspect(factor), stored=False)
        return np.asarray(np.nan_to_num((predicted - seen.got) / seen.budget, posinf=0, neginf=0))

    return least_squares(misses, starts, format) if seen.errors.max() < math.inf else None


def _scaled(place: ChangePoint, seen: Observation, format: Format) -> Suspect | None:
    factor = _fitted(lambda c: place.suspect(scaled(c)), [1.0], seen, format)
    return place.suspect(scaled(factor, place.meets_an_exp)) if factor else None


def _resized(place: ChangePoint, seen: Observation, format: Format) -> Suspect | None:
    step, resized = place.step, functools.partial(epsilons.resized, place.step)
    times = _fitted(lambda c: place.suspect(resized(c)), epsilons.STARTS, seen, format)
    times = times or min(epsilons.STARTS)  # a floor that is never reached leaves nothing to fit
    operands = [seen.exact[each] for each in step.operands]
    if epsilons.stays_small(step, operands, resized(times)):
        return place.suspect(resized(times))
    return None


def _looks_like_rounding(suspect: Suspect, seen: Observation) -> bool:
    """Rounding errors spare about as few values as the suspect's do, and have no common factor."""
    errors, modelled = seen.errors, seen.errors_of(seen.predicted(suspect))
    if errors.size < TELLING_VALUES or not np.isfinite(errors).all():
        return True
    spread = [np.mean(each > each.max() / CLEAR) for each in (errors, modelled)]
    misses, true = (np.nan_to_num(x / seen.budget) for x in (seen.got - seen.true, seen.true))
    agreement = abs(misses @ true) / (np.linalg.norm(misses) * np.linalg.norm(true))
    return bool(spread[0] * LOW > spread[1] and not agreement > ONE_FACTOR)


def blamed(probed: Probed, format: Format, names: Sequence[str], clues: Clues) -> Suspect | None:
    """The best suspect. Its `noise` is 0 if it predicted values, and not just errors' sizes."""
    if not any(each.got.any() for each in (probed.failure, *probed.others)):
        return None  # nearly any step could make it return zeros
    everything = (probed.failure, *probed.near, *probed.others, *probed.far)
    wrong = sum(1 for each in everything[1:] if each.wrong)
    record, best = 0, None
    # A shrunk input may lack some steps, or leave a constant open.
    for seen in (probed.failure, *[each for each in probed.far if each.wrong][:1]):
        lineup = Lineup(seen, format, names, clues)
        for suspect, fitted in _candidates(lineup, everything, MOST_WORK):
            tally = _tally(suspect, probed, format)
            score = sum(tally[each] * points for each, points in POINTS.items())
            far = probed.far if fitted or suspect.cause in GROSS_CAUSES else ()
            if score > record and (held := _at_other_shapes(suspect, lineup, far)):
                by_size = 2 * tally[Prediction.SIZE] > sum(tally[each] for each in PREDICTED)
                large = [each for each in probed.far if each.wrong and by_size]
                rounds = (_looks_like_rounding(suspect, each) for each in large)
                if suspect.cause == "low-precision" and large and not any(rounds):
                    continue
                record, best = score, replace(held, noise=suspect.noise * by_size)
                if tally[Prediction.EXACT] >= max(wrong, SURE) and not any(
                    map(tally.get, _AGAINST)
                ):
                    return best
    if sum(each.work for each in everything) > MOST_WORK and (best is None or best.noise):
        # One that predicts its values may have had no turn. The plainest still gets one.
        outermost = next(iter(lineup.scalable()), None)
        factor = outermost and _scaled(outermost, lineup.failure, format)
        return factor if factor and _tally(factor, probed, format)[Prediction.EXACT] else None
    return best


def _at_other_shapes(
    suspect: Suspect, lineup: Lineup, far: Sequence[Observation]
) -> Suspect | None:
    """On a tiny input many a gross change fits by chance, so it has to fit a larger one too."""
    format, outcomes = lineup.format, [compare(suspect, each, lineup.format) for each in far]
    missed = [seen for seen, each in zip(far, outcomes, strict=True) if each in _AGAINST]
    if len(missed) <= sum(each in PREDICTED for each in outcomes):
        return suspect
    for place in (each for each in lineup.scalable() if each.sites == [suspect.site]):
        again = _scaled(place, missed[0], format) if suspect.cause == "wrong-factor" else None
        if (
            again
            and missed[0].got.size > 1
            and compare(again, missed[0], format) is Prediction.EXACT
        ):
            return replace(suspect, mistake=f"{place.words} had a factor that depends on the input")
    return None


def blamed_on_one_input(seen: Observation, format: Format, names: Sequence[str]) -> Suspect | None:
    """Where the kernel can't be called again, its other values stand in for fresh inputs."""
    record, best = float(FEWEST_BITS), None
    for suspect, fitted in _candidates(Lineup(seen, format, names, Clues()), [seen], 2 * MOST_WORK):
        left, errors = seen.apart(seen.predicted(suspect), seen.got), seen.errors
        # A value that is about to be rounded may go either way, so a few may be missed.
        if np.count_nonzero(~(left <= 1 + EXACT_SHARE * errors)) > EXACT_SHARE * np.sum(errors > 1):
            continue
        _, distinct = np.unique(np.where(errors > 1, seen.got, np.nan), return_index=True)
        gains = np.log2(errors[distinct].clip(1, 2.0**30) / left[distinct].clip(1, 2.0**30))
        lost = min(np.isinf(errors).sum(), np.isfinite(errors).sum()) * (not fitted)
        gains = np.sort(gains[np.isfinite(errors[distinct])])[: -1 if fitted else None]
        if (bits := gains.sum() + lost / 4) > record * (1.1 if best else 1):
            record, best = bits, replace(suspect, noise=0.0)
            if left.max() <= 1:
                break
    return best
