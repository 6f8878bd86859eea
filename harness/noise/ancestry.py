"""What a program's steps come from, which decides how each is rounded."""

from dataclasses import dataclass, field

from ..core.program import EXACT_KINDS, Kind, Program, Step


@dataclass(frozen=True)
class Ancestry:
    computed: set[Step] = field(default_factory=set)  # it, or some step before it, has rounded
    multiplied: set[Step] = field(default_factory=set)  # it, or some step before it, is a product
    masks: set[Step] = field(default_factory=set)
    in_float8: set[Step] = field(default_factory=set)  # it holds such values, perhaps scaled

    @classmethod
    def of(cls, program: Program) -> "Ancestry":
        ancestry = cls()
        for step in program.steps:
            exact, operands = step.kind in EXACT_KINDS, step.operands
            if not exact or not ancestry.computed.isdisjoint(operands):
                ancestry.computed.add(step)
            if step.kind is Kind.PRODUCT or not ancestry.multiplied.isdisjoint(operands):
                ancestry.multiplied.add(step)
            if ancestry._is_a_mask(step):
                ancestry.masks.add(step)
            keeps_values = exact or step.name in ("mul", "div", "cast")
            if "float8" in step.dtype or (keeps_values and ancestry.in_float8 & set(operands)):
                ancestry.in_float8.add(step)
        return ancestry

    def _is_a_mask(self, step: Step) -> bool:
        """Whether it comes from constants, integers and arrays of zeros and ones alone."""
        if step.kind is Kind.GIVEN:
            return not step.varies or step.holds_zeros_and_ones
        is_a_choice = step.kind in (Kind.CHOICE, Kind.RANKING) or not step.holds_floats
        return is_a_choice or self.masks.issuperset(step.operands)

    def is_a_recomputed_total(self, step: Step) -> bool:
        """A fused backward pass takes such a sum from saved results, and not from its own terms."""
        adds = step.name in ("sum", "softmax_backward")
        return adds and step.is_backward and step in self.multiplied
