"""A finding before it is put into words."""

from dataclasses import dataclass

from ..search.trial import Trial


@dataclass(frozen=True)
class Found:
    kind: str
    cause: str | None
    trial: Trial  # shrunk, and judged by mpmath
    unshrunk: Trial
    origin: str
    onset: int | None = None  # the least length at which it fails, if that is a trigger
    longest: int | None = None  # the greatest, if longer rows pass
    triggers: tuple[str, ...] = ()
    magnitude_onset: float | None = None
    realistic_error: float | None = None
    realistic: bool = False  # it fails on realistic logits
    mistake: str = ""  # a sentence on the model that predicts the kernel's outputs
    hints: tuple[str, ...] = ()  # options that name the other function which it computes
    note: str = ""
    repeatable: bool = True
