"""What a program's steps come from, which decides how each is rounded."""

from dataclasses import dataclass, field

from ..core.program import EXACT_KINDS, Kind, Program, Step, viewed

FEWEST_TURNS = 6  # a gradient's two or three products with an exp are no recurrence


@dataclass(frozen=True)
class Ancestry:
    computed: set[Step] = field(default_factory=set)  # it, or some step before it, has rounded
    multiplied: set[Step] = field(default_factory=set)  # it, or some step before it, is a product
    sorted: set[Step] = field(default_factory=set)  # it, or some step before it, is a sort
    masks: set[Step] = field(default_factory=set)
    in_float8: set[Step] = field(default_factory=set)  # it holds such values, perhaps scaled
    weights: set[Step] = field(default_factory=set)  # it holds a softmax's results
    decays: set[Step] = field(default_factory=set)  # exps that multiply the state of a recurrence

    @classmethod
    def of(cls, program: Program) -> "Ancestry":
        ancestry = cls(
            computed=program.downstream(x for x in program.steps if x.kind not in EXACT_KINDS),
            multiplied=program.downstream(x for x in program.steps if x.kind is Kind.PRODUCT),
            sorted=program.downstream(x for x in program.steps if x.name == "sort" and x.varies),
            decays=_decays(program),
        )
        for step in program.steps:
            exact, operands = step.kind in EXACT_KINDS, step.operands
            if ancestry._is_a_mask(step):
                ancestry.masks.add(step)
            keeps_values = exact or step.name in ("mul", "div", "cast")
            if "float8" in step.dtype or (keeps_values and ancestry.in_float8 & set(operands)):
                ancestry.in_float8.add(step)
            if step.name == "softmax" or (keeps_values and ancestry.weights & set(operands)):
                ancestry.weights.add(step)
        return ancestry

    def _is_a_mask(self, step: Step) -> bool:
        """Whether it comes from constants, integers and arrays of zeros and ones alone."""
        if step.kind is Kind.GIVEN:
            return not step.varies or step.holds_zeros_and_ones
        if step.is_backward and step.kind is Kind.SUM:
            return False  # a kernel may scale a cotangent of ones before it adds that up
        is_a_choice = step.kind in (Kind.CHOICE, Kind.RANKING) or not step.holds_floats
        return is_a_choice or self.masks.issuperset(step.operands)

    def is_a_recomputed_total(self, step: Step) -> bool:
        """A fused backward pass takes such a sum from saved results, and not from its own terms."""
        # Where tokens are sorted by their experts, a turned choice moves each to another row.
        adds = step.name == "softmax_backward" or (step.name == "sum" and step not in self.sorted)
        return adds and step.is_backward and step in self.multiplied


def _decays(program: Program) -> set[Step]:
    """An online softmax rescales its totals too, but by exps of maxima."""
    turns: dict[Step, int] = {}  # of a recurrence, up to this step
    found: set[Step] = set()
    for step in program.steps:
        if step.name in ("amax", "maximum", "max"):
            return set()
        factors = map(viewed, step.operands) if step.name == "mul" else ()
        exps = {each for each in factors if each.name == "exp"}
        turns[step] = max((turns[each] for each in step.operands), default=0) + bool(exps)
        found |= exps
    return found if max(turns.values(), default=0) >= FEWEST_TURNS else set()
