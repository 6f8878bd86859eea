"""One call of a site while it runs: its steps, and some rows of what each really gave."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..core.dtypes import Array
from ..core.origins import Origin
from ..core.program import Kind, Step
from .lineage import FirstOverflow
from .sampling import SampledRows, row_count

VOCABULARY = 1000  # a row of this many scores is over tokens or classes, and not over experts
SOFTMAXES = {"_softmax", "_safe_softmax", "_log_softmax", "logsumexp"}
RANKINGS = {"topk", "sort"}
EXPONENTIALS = {"exp", "exp2"}


@dataclass(frozen=True)
class SampledResult:
    """Rows of a tensor that a site's step gave."""

    step: Step
    rows: SampledRows
    values: Array
    overflow: FirstOverflow | None


@dataclass(eq=False)
class SiteCall:
    module: str
    origin: Origin
    scores: Step
    depth: int  # of the module call that it ends with
    is_judged: bool  # of a loop's many calls, most are only counted
    kind: str = ""  # if that does not follow from its operators
    names: set[str] = field(default_factory=set)  # of those operators
    results: dict[Step, SampledResult] = field(default_factory=dict)  # that it has not read itself
    rows: SampledRows | None = None  # of its scores
    calls: int = 1  # of its softmax
    is_unshifted: bool = False  # it takes exp of its scores as they are

    def add(self, step: Step, x: torch.Tensor, overflow: FirstOverflow | None) -> None:
        if not self.is_judged and not overflow:
            return
        self.is_judged, count = True, row_count(self.scores.shape)
        # It has a row, or one value, for each row of the scores.
        aligned = count in (row_count(step.shape), step.size)
        if overflow and aligned and not any(each.overflow for each in self.results.values()):
            spoilt = ~(x.reshape(count, -1).amax(-1) < torch.inf)
            self.rows = SampledRows.among(self.scores.shape, int(spoilt.int().argmax()))
        self.rows = self.rows or SampledRows.among(self.scores.shape)
        rows = self.rows if aligned else SampledRows.among(step.shape)
        self.results[step] = SampledResult(step, rows, rows.of(x), overflow)

    def forget(self, read: Sequence[Step]) -> None:
        for step in read:
            self.results.pop(step, None)

    def absorb(self, other: "SiteCall") -> None:
        """Their results meet, as those of a divergence or of a loss in chunks do."""
        self.names |= other.names
        self.calls += other.calls * (other.origin == self.origin)
        self.is_judged |= other.is_judged
        self.results |= other.results

    def described(self) -> str:
        """Its kind; empty if its exp or its sort has turned out to be part of no softmax."""
        names, wide = self.names, self.scores.shape[-1:] >= (VOCABULARY,)
        normalised = {"sum", "cumsum"} & names and {"div", "log", "log2", "reciprocal"} & names
        if self.kind or not (names & {*SOFTMAXES, "topk"} or (names & EXPONENTIALS and normalised)):
            return self.kind
        if names & {"bmm", "mm", "baddbmm"}:
            return "attention"
        if names & {"cumsum", "multinomial"} or (wide and names & RANKINGS):
            return "sampler"
        if names & {*RANKINGS, "argmax"}:
            return "router"
        return "loss" if names & {"_log_softmax", "logsumexp", "log", "log2"} else "softmax"


def scores_of(name: str, operand: Step) -> Step:
    """The scores that an operator works on. Those of an exp may have had a shift taken off."""
    shifted = name in EXPONENTIALS and operand.name == "sub" and operand.operands[1].varies
    return (
        operand.operands[0] if shifted and operand.operands[0].shape == operand.shape else operand
    )


def is_a_choice(step: Step) -> bool:
    return step.kind in (Kind.CHOICE, Kind.RANKING) and not step.holds_floats
