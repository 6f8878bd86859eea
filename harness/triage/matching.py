"""Find the model that predicts a kernel's outputs on probes that it was not fitted to."""

import enum
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from ..budgets.precision import Precision
from ..core.dtypes import Array, wide
from ..core.program import Opaque, Program
from ..judging.expectation import Measure
from ..search.space import Space
from ..search.trial import Trial, gross
from .models import Evidence, Family, Model, families, fixed_models
from .probes import Probes

CLOSE = 0.25  # of the kernel's error may be left over from a prediction of its values
# A prediction of the size of rounding noise may be this many times too low, or too high.
LOW, HIGH = 4, 16
CLEAR = 30  # a model is refuted where it errs this many times more than the kernel
FEWEST_PREDICTED = 3
# Predictions that it takes to outweigh a refutation. Noise often spares a kernel by luck.
ODDS, NOISY_ODDS = 5, 2
LOST_OTHERWISE = 0.5  # of the predictions may be of an overflow where the kernel gives a number
FITTING_STEPS = 20  # of bisection, which leave a constant within 0.1% over float64's whole range
LARGE = 2**14  # logits; constants are fitted on more only if no other model will do


class Prediction(enum.Enum):
    VALUES = enum.auto()  # the kernel is wrong, with the model's values
    LOST = enum.auto()  # both lose outputs to NaN or an infinity, but not the same ones
    SIZE = enum.auto()  # by about as much as the model
    MISSED = enum.auto()  # in a way that the model does not predict
    REFUTED = enum.auto()  # the model is wrong, and the kernel is not
    RIGHT = enum.auto()  # both are


POINTS = {Prediction.VALUES: 3, Prediction.LOST: 2, Prediction.SIZE: 1, Prediction.REFUTED: -2}
PREDICTED = (Prediction.VALUES, Prediction.LOST, Prediction.SIZE)


_RECORDS: WeakKeyDictionary[Trial, Program | Opaque] = WeakKeyDictionary()


def _apart(first: Array, second: Array, measure: Measure) -> Array:
    """In budgets, for each output. A value that is lost is infinitely far from any other."""
    budget = measure.budget.ravel()
    equal = (first == second) | (np.isnan(first) & np.isnan(second)) | np.isinf(budget)
    distance = np.abs(first - second) / budget
    return np.where(equal, 0, np.where(np.isnan(distance), np.inf, distance))


@dataclass(frozen=True)
class Matcher:
    space: Space

    def _errors(self, values: Array, measure: Measure) -> Array:
        true = measure.true.ravel()
        overflows = np.isinf(values)
        overflows[overflows] = values[overflows] == wide(self.space.format.round(true[overflows]))
        return np.where(overflows, 0, _apart(values, true, measure))

    def _predicted(self, model: Model, trial: Trial) -> Array:
        op, format = self.space.op, self.space.format
        if trial not in _RECORDS:
            _RECORDS[trial] = op.expect.record(op, Precision.of(format), trial.case)
        record = _RECORDS[trial]
        assert trial.measure is not None
        return (
            model.predict(record, format)
            if isinstance(record, Program)
            else trial.measure.true.ravel()
        )

    def compare(self, model: Model, trial: Trial) -> Prediction:
        measure = trial.measure
        if measure is None:
            return Prediction.MISSED
        got, predicted = measure.got.ravel(), self._predicted(model, trial)
        errors, modelled = self._errors(got, measure), self._errors(predicted, measure)
        error, expected = errors.max(), modelled.max()
        stark = max(gross(self.space.format), CLEAR)
        if measure.used.max() > 1:
            if error == expected == math.inf:
                same = np.array_equal(np.isinf(errors), np.isinf(modelled))
                return Prediction.VALUES if same else Prediction.LOST
            if error < math.inf and _apart(predicted, got, measure).max() <= CLOSE * (error + 1):
                return Prediction.VALUES
            # Kernels differ in what they make of an overflow.
            if expected == math.inf and error > stark:
                return Prediction.SIZE
            at = errors.argmax()
            miss, modelled_miss = (each[at] - measure.true.flat[at] for each in (got, predicted))
            # An error that takes half of a value away is no noise, and so has a direction.
            opposed = abs(miss) > abs(measure.true.flat[at]) / 2 and miss * modelled_miss < 0
            alike = modelled[at] * CLEAR > error and expected / HIGH <= error <= expected * LOW
            if model.noise and alike and not opposed:
                return Prediction.SIZE
        if expected > LOW and error < max(1, min(expected, stark) / CLEAR):
            return Prediction.REFUTED
        return Prediction.MISSED if trial.wrong else Prediction.RIGHT

    def fails_too(self, model: Model, trial: Trial) -> bool:
        assert trial.measure is not None
        return bool(self._errors(self._predicted(model, trial), trial.measure).max() > 1)

    def fitted(self, family: Family, trial: Trial) -> float | None:
        """The mildest constant with which the model is as wrong as the kernel on this failure."""
        measure = trial.measure
        assert measure is not None
        goal = self._errors(measure.got.ravel(), measure).max() * (1 - CLOSE / 16)

        def as_wrong(logarithm: float) -> bool:
            predicted = self._predicted(family.model(math.exp(logarithm)), trial)
            return bool(self._errors(predicted, measure).max() >= goal)

        mild, harsh = math.log(family.mildest), math.log(family.harshest)
        if not as_wrong(harsh):
            return None
        for _ in range(FITTING_STEPS):
            middle = (mild + harsh) / 2
            mild, harsh = (mild, middle) if as_wrong(middle) else (middle, harsh)
        return math.exp(harsh)

    def score(self, model: Model, probes: Probes) -> int:
        """0 unless it predicts the failure and most others near it, and is seldom refuted."""
        if self.compare(model, probes.failure) not in PREDICTED:
            return 0
        seen: Counter[Prediction] = Counter()
        odds = NOISY_ODDS if model.noise else ODDS
        for trials in (probes.near, probes.others):
            for trial in trials:
                prediction = self.compare(model, trial)
                if prediction is not Prediction.MISSED or self._alike(trial, probes.failure):
                    seen[prediction] += 1
                if seen[Prediction.REFUTED] * odds > len(probes.at_shape):
                    return 0
            if 2 * seen[Prediction.MISSED] > sum(seen[each] for each in PREDICTED):
                return 0
        long = (self.compare(model, trial) for trial in probes.long)
        seen.update(each for each in long if each in PREDICTED)
        predicted = sum(seen[each] for each in PREDICTED)
        if predicted < max(FEWEST_PREDICTED, odds * seen[Prediction.REFUTED]):
            return 0
        if seen[Prediction.SIZE] > max(model.noise, LOST_OTHERWISE) * predicted:
            return 0
        # Many a small mistake has errors of some size, so that alone must leave few unexplained.
        if seen[Prediction.MISSED] * ODDS > predicted and seen[Prediction.SIZE] * 2 > predicted:
            return 0
        return sum(seen[each] * points for each, points in POINTS.items())

    def _alike(self, trial: Trial, failure: Trial) -> bool:
        """A far fainter error than the failure's may be another fault's, as may a lost value."""
        plain = min(failure.wrong, gross(self.space.format)) / LOW
        return plain < trial.wrong and (trial.wrong < math.inf or failure.wrong == math.inf)

    def best(self, probes: Probes, evidence: Evidence) -> Model | None:
        space, logits = self.space, self.space.op.view.table(probes.failure.case)
        wrong = sum(1 for each in (*probes.at_shape, *probes.long) if each.wrong)
        record, best = 0, None

        def with_constants() -> Iterator[Model]:
            for family in families(space.format, logits.shape[1], evidence):
                if best and logits.size > LARGE:
                    return
                if (constant := self.fitted(family, probes.failure)) is None:
                    continue
                # A programmer's constants are round, and a bound is where failures start.
                likely = (float(f"{constant:.2g}"), constant, evidence.onset or constant)
                ends = sorted((family.mildest, family.harshest))
                yield from (
                    family.model(c) for c in dict.fromkeys(likely) if ends[0] <= c <= ends[1]
                )

        fixed = fixed_models(space.op, space.format, logits.shape, evidence)
        for model in itertools.chain(fixed, with_constants()):
            if (score := self.score(model, probes)) > record:
                record, best = score, model
            if record == wrong * POINTS[Prediction.VALUES]:  # none can do better
                break
        return best
