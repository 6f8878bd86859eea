"""The results of a run, as they are stored in run.json."""

import enum
import hashlib
import math
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from .dtypes import FORMATS, Array, bits, runs
from .layouts import CONTIGUOUS, arrange
from .settings import Settings

Verdict = Literal["pass", "fail", "untested"]
Status = Literal["new", "known", "grown"]
# The symptoms, most serious first.
KINDS = (
    "crash",
    "timeout",
    "exception",
    "wrong-output",
    "nonfinite",
    "inaccurate",
    "special-value",
    "mutated-input",
)
REALISTIC = 200.0  # no realistic logit is larger; GPT-2's reach −165
REALISTIC_COTANGENT = 2.0**18  # a few units, times the usual loss scale of 2**16
SCAN = "scan"  # in the place of an op, for a whole model
SITE_LIMIT = 0.05  # of its result is the error at which a site or a layer fails
OUTPUT_LIMIT = 0.2  # likewise a whole model, in which sound layers' errors add up to 4%
VALUES = "values"  # the family of the three kinds of wrong value
# A few bytes of run lengths in a damaged file must not be able to exhaust memory.
LARGEST_STORED = 2**25
INTEGERS = [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]


class Trigger(enum.StrEnum):
    """Each completes "it goes away when"."""

    EARLIER_CALL = "no other call comes first"
    STRIDES = "the arguments are contiguous"
    NAN = "no logit is NaN"
    INFINITE_ROWS = "each row has a finite maximum"
    MASKS = "no logit is masked"
    OFFSET = "each row's maximum is subtracted from it beforehand"
    GAPS = "the logits of a row are closer together"
    OTHER_ARGUMENTS = "the other arguments are of ordinary size"
    LONG_ROWS = "the row is shorter"
    SHORT_ROWS = "the row is longer"
    BATCH = "there is only one row"
    NOT_SQUARE = "there are as many queries as keys"


@dataclass(frozen=True)
class Stored:
    """One argument, exactly: hexadecimal bit patterns in row order, `3c00*5` for a run of five."""

    dtype: str
    shape: tuple[int, ...]
    layout: str
    bits: str

    @classmethod
    def of(cls, array: Array, layout: str = CONTIGUOUS) -> Self:
        values, counts = runs(bits(array.ravel()))
        pairs = zip(values.tolist(), counts.tolist(), strict=True)
        text = " ".join(f"{value:x}*{count}".removesuffix("*1") for value, count in pairs)
        return cls(array.dtype.name, array.shape, layout, text)

    def values(self) -> Array:
        """The contiguous array. Raises ValueError or OverflowError if the record is damaged."""
        if self.dtype not in (*FORMATS, *INTEGERS, "bool"):
            raise ValueError(f"an array of {self.dtype!r}")
        parts = [run.partition("*") for run in self.bits.split()]
        counts = [int(count or 1) for _, _, count in parts]
        if not 0 < sum(counts) == math.prod(self.shape) <= LARGEST_STORED or min(counts) < 1:
            raise ValueError(f"{sum(counts)} values for an array of shape {self.shape}")
        dtype = FORMATS[self.dtype].dtype if self.dtype in FORMATS else np.dtype(self.dtype)
        patterns = np.array([int(value, 16) for value, _, _ in parts], f"u{dtype.itemsize}")
        return patterns.repeat(counts).view(dtype).reshape(self.shape)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault, on the smallest input found for it."""

    op: str
    dtype: str
    kind: str
    cause: str | None = None
    symptom: str
    remedy: str = ""
    shown: dict[str, str]  # each argument, as a reader would write it
    position: str = ""  # the output at fault, such as "y[0, 1]"
    got: float | None = None
    expected: float | None = None
    allowed: float | None = None
    budget_used: float = math.inf
    onset: int | None = None  # the shortest failing length, for a fault of size
    origin: str  # the regime, or the row of a file, in which it was met
    snippet: str = ""
    axis: int = -1
    arguments: tuple[Stored, ...]
    before: tuple[Stored, ...] = ()  # an earlier call that the fault needs
    worst: tuple[Stored, ...] = ()  # the input before shrinking, unless it was very large
    worst_budget_used: float = math.inf
    status: Status = "new"
    change: str = ""  # what the baseline recorded, if it is by that alone that this is new
    repeatable: bool = True
    shape: tuple[int, ...] = ()  # under --like, that in which the kernel got its rows of logits
    triggers: tuple[str, ...] = ()  # the interventions that each remove the failure
    magnitude_onset: float | None = None  # the least size of logit at which it fails
    realistic_error: float | None = None  # the largest absolute error on realistic logits
    inside: str | None = None  # the steps' dtype, if it is a baseline that holds them to it
    realistic: bool = False  # it was seen to fail on realistic logits
    longest: int | None = None  # the greatest failing length, if longer rows pass
    hints: tuple[str, ...] = ()  # options that name the other function which the kernel computes
    ordinary: bool | None = None  # whether it fails on random normal values of that shape too
    mistake: str = ""  # a sentence on the changed step that gives what the kernel gave
    step: str = ""  # that step's expression in the reference, or in the op's formula
    line: str = ""  # where the reference has it, as file:line
    file: str = ""  # the .npz from which the snippet loads a large input
    stage: str = ""  # what was being tried after the search, if it was met there
    tiled: tuple[str, ...] = ()  # the arguments that are repeated, in the place of large examples

    @property
    def input_text(self) -> str:
        return "; ".join(f"{name} = {text}" for name, text in self.shown.items())

    @property
    def inputs(self) -> tuple[Array, ...]:
        """The shrunk arguments as the kernel got them, strides included."""
        return tuple(
            arrange(item.values(), item.layout, self.axis, self.shape) for item in self.arguments
        )


def fault_text(fault: "Finding | Reproducer", input_text: str) -> str:
    """How a fault that is gone is listed in `Cell.fixed`."""
    return f"{fault.kind}, {fault.cause or 'cause unknown'}: {input_text}"


@dataclass(frozen=True)
class Statistics:
    """The errors in a set of rows. ULP, absolute and relative errors cover finite outputs."""

    rows: int = 0
    nonfinite_rows: int = 0
    elements: int = 0
    max_ulp: float = math.nan
    p99_ulp: float = math.nan
    median_ulp: float = math.nan
    budget_used: float = math.nan
    max_abs_error: float = math.nan
    max_rel_error: float = math.nan


@dataclass(frozen=True)
class Group:
    regime: str
    n: int
    statistics: Statistics


@dataclass(frozen=True)
class Overflow:
    overflow_onset: float | None = None
    underflow_onset: float | None = None
    length_onset: int | None = None
    nan_outputs: int = 0
    inf_outputs: int = 0
    lost_to_zero_outputs: int = 0


@dataclass(frozen=True)
class Reproducer:
    """What a baseline keeps of a finding."""

    kind: str
    cause: str | None
    input: str  # for the reader only
    budget_used: float
    arguments: tuple[Stored, ...]
    before: tuple[Stored, ...] = ()
    onset: int | None = None


@dataclass(frozen=True)
class Region:
    """Rows on which a kernel may fail: all those that reach each of these bounds."""

    kind: str  # or VALUES
    n: int = 0
    high: float = 0.0  # the row's maximum
    low: float = 0.0  # minus its lowest finite logit
    gap: float = 0.0  # its maximum less its minimum
    special: bool = False  # it has no finite maximum
    strided: bool = False
    budgets: float = math.inf  # the most that the error may be
    others: float = 0.0  # the size of the largest value in its other arguments


# By kind and regime: the lengths that failed (as in "1-9 33"), the rows, and the most budgets.
Swept = dict[str, dict[str, tuple[str, int, float]]]


@dataclass(frozen=True)
class Known:
    """A baseline's entry: how one cell failed under some limits. All else passed."""

    target: str
    op: str
    dtype: str
    limits: tuple[str, ...] | None = None  # None if it comes from format 1: reproducers only
    reproducers: tuple[Reproducer, ...] = ()
    regions: tuple[Region, ...] = ()
    onsets: dict[str, float] = field(default_factory=dict)
    # The first sweep: a checksum of its inputs, the rows that got an answer, and the failures.
    inputs: str = ""
    answered: int = 0
    swept: Swept = field(default_factory=dict)
    rows: str = ""  # its first rows, in hexadecimal: a bit is set for each that got a wrong value
    inside: str | None = None  # float32, if a half-precision kernel's steps were
    by_noise: bool = False  # its shares of budget may come from the noise test, as since format 3
    stages: dict[str, float] = field(default_factory=dict)  # that failed, with their budgets

    @property
    def cell(self) -> tuple[str, str, str]:
        return self.target, self.op, self.dtype


@dataclass(frozen=True)
class Site:
    """One softmax of a model, with the steps around it: all calls from one module and line."""

    module: str
    line: str  # of the step to blame, if it fails
    kind: str
    dtype: str
    calls: int = 1
    shape: tuple[int, ...] = ()  # of its scores
    largest_score: float = math.nan
    headroom: float = math.nan
    error: float = math.nan
    input_error: float = math.nan
    verdict: Verdict = "untested"
    cause: str | None = None
    masked_mass: float = math.nan  # the most that a row gives to positions which are masked
    site_line: str = ""  # of its softmax
    step: str = ""  # the expression to blame
    symptom: str = ""  # or why it is untested
    remedy: str = ""
    scores: Stored | None = None  # a few of its failing rows, before they were rounded

    @property
    def file(self) -> str:
        """Where a report keeps those rows."""
        digest = hashlib.sha256(repr(self.scores).encode()).hexdigest()[:12]
        return f"scores-{digest}.npz" if self.scores else ""


@dataclass(frozen=True)
class Layer:
    """One module of a model: its result against a wider one from the same inputs."""

    module: str
    error: float  # the mean over rows, each as a share of its own size; of its worst call
    verdict: Verdict = "pass"
    cause: str | None = None
    line: str = ""  # of the step to blame
    step: str = ""
    symptom: str = ""


@dataclass(frozen=True)
class ModelOutput:
    """What a whole model returns, against its wide run. The later figures are of logits."""

    error: float  # as a layer's
    divergence: float = math.nan  # Kullback-Leibler, for each token
    top_agreement: float = math.nan
    loss: float = math.nan
    true_loss: float = math.nan

    @property
    def harm(self) -> float:
        """As a share of the limit. Logits are judged by their distribution, and not their size."""
        if math.isnan(self.divergence):
            return self.error / OUTPUT_LIMIT
        return self.divergence / math.log1p(SITE_LIMIT)


@dataclass(frozen=True)
class Fix:
    """Modules to keep in float32, and the model's output with that done."""

    modules: tuple[str, ...]
    code: str
    output: ModelOutput


@dataclass(frozen=True)
class Timing:
    """Of one call on random normal values. Its rivals share its op, dtype and shape."""

    shape: tuple[int, int]  # rows, and their length
    median_us: float
    low_us: float  # the quartiles
    high_us: float
    speed: float = 1.0  # as a share of the fastest rival's
    unbeaten: bool = False  # no rival is both faster and as accurate on realistic logits


@dataclass(frozen=True)
class Cell:
    """The verdict on one implementation, op and dtype."""

    implementation: str
    op: str
    dtype: str
    target: str | None  # None for a callable that cannot be imported again
    settings: Settings
    verdict: Verdict
    reason: str = ""  # why it is untested
    findings: tuple[Finding, ...] = ()
    fixed: tuple[str, ...] = ()  # the baseline's faults that are gone
    statistics: Statistics = Statistics()
    groups: tuple[Group, ...] = ()
    by_size: tuple[tuple[float, float], ...] = ()  # logit size, and the worst ULP error there
    overflow: Overflow = Overflow()
    conventions: tuple[str, ...] = ()
    untested: tuple[str, ...] = ()
    untested_rows: int = 0
    seconds: float = 0.0
    notes: tuple[str, ...] = ()  # lines to show under the verdict
    inside: str | None = None  # the narrowest dtype that its steps were seen to use
    passes_with: str = ""  # options under which it would pass
    realistic_error: float | None = None  # the largest absolute error on realistic logits
    recorded: Known | None = None  # its new entry, in a run that updates a baseline
    sites: tuple[Site, ...] = ()  # if its op is SCAN
    layers: tuple[Layer, ...] = ()
    output: ModelOutput | None = None
    fix: Fix | None = None
    text: str | None = None  # that a scan gave its model
    against: str | None = None  # the target that it was held to
    attention: str | None = None  # transformers' attn_implementation
    gated: bool = False  # it was run with a baseline
    timing: Timing | None = None  # in a comparison
    baseline_untested: bool = False  # some of the old entries' reproducers could not be run


@dataclass(frozen=True)
class Run:
    versions: dict[str, str]
    hardware: str
    cells: tuple[Cell, ...]

    @property
    def is_a_scan(self) -> bool:
        return self.cells[0].op == SCAN

    @property
    def exit_status(self) -> int:
        verdicts = {cell.verdict for cell in self.cells}
        return 1 if "fail" in verdicts else 0 if verdicts == {"pass"} else 2


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what had been found by then."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
