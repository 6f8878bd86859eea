"""Which step each PyTorch tensor holds, through views and in-place changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..core.errors import UsageError
from ..core.program import Kind, Step, given
from .operators import dtype_of, is_dense
from .storages import Place, Storages, is_whole, storage_of, whole_of


@dataclass
class Contents:
    """Of one storage."""

    varies: bool
    is_an_argument: bool = False
    unfilled: bool = False  # the operator that makes its values was recorded, but not run
    known: dict[Place, Step] = field(default_factory=dict)  # since it was last changed
    # What has been put into it, in order. With none, its real values are read as they are.
    writes: list[tuple[Place, Step]] = field(default_factory=list)

    @classmethod
    def of(cls, x: torch.Tensor) -> "Contents":
        # A wide buffer, such as a table of frequencies, is kept wide on purpose.
        held_narrow = isinstance(x, torch.nn.Parameter) or x.element_size() < 4
        return cls(varies=held_narrow and x.is_floating_point())


class Memory:
    def __init__(self, device: torch.device) -> None:
        """The program's values are kept on that device."""
        self.device, self._storages = device, Storages(Contents.of)
        self.has_copied_an_argument = False  # so a step other than the argument's holds its values

    def __getitem__(self, x: torch.Tensor) -> Contents:
        if not is_dense(x):
            raise UsageError("The reference uses a sparse, nested or quantised tensor.")
        return self._storages[x]

    def add_argument(self, x: torch.Tensor, place: int) -> None:
        self[x].varies = x.is_floating_point() or x.is_complex()
        self.read(x).argument = place
        self[x].is_an_argument = True

    def is_constant(self, x: torch.Tensor) -> bool:
        return not self[x].writes and not self[x].varies

    def given(self, x: torch.Tensor, varies: bool = False) -> Step:
        return given(x.detach().to(self.device), varies)

    def read(self, x: torch.Tensor) -> Step:
        contents, place = self[x], Place.of(x)
        if place not in contents.known:
            self.has_copied_an_argument |= contents.is_an_argument
            contents.known[place] = (
                _gathered(x, contents, place) if contents.writes else self.given(x, contents.varies)
            )
        return contents.known[place]

    def before_change(self, x: torch.Tensor, recorded: bool) -> None:
        """Steps have read its real values, which must stay for them."""
        contents = self[x]
        if contents.writes:
            return
        self.has_copied_an_argument |= contents.is_an_argument
        for step in contents.known.values():
            if step.kind is Kind.GIVEN:
                step.function = given(step.function().clone()).function
        if recorded and not is_whole(x):
            whole = whole_of(x)
            contents.writes = [(Place.of(whole), self.given(whole.clone(), contents.varies))]
        contents.known = {}

    def viewed(self, x: torch.Tensor, step: Step) -> None:
        self[x].known.setdefault(Place.of(x), step)

    def made(self, results: Sequence[torch.Tensor]) -> None:
        for x in results:
            self[x].varies = False

    def write(self, x: torch.Tensor, step: Step, unfilled: bool) -> None:
        contents, place = self[x], Place.of(x)
        contents.writes = [*([] if is_whole(x) else contents.writes), (place, step)]
        contents.known = {place: step}
        contents.varies |= step.varies
        contents.unfilled |= unfilled


def _gathered(x: torch.Tensor, contents: Contents, place: Place) -> Step:
    """Lay all that was written out flat, and read the tensor's place in that."""
    places, steps = zip(*contents.writes, strict=True)
    if any(each.dtype != x.dtype for each in places):
        raise UsageError("The reference reads the bits of floats as another dtype.")
    size = storage_of(x).nbytes() // x.element_size()

    def laid_out(*parts: torch.Tensor) -> torch.Tensor:
        flat = parts[0].new_zeros(size)
        for each, part in zip(places, parts, strict=True):
            each.within(flat).copy_(part)
        return flat

    flat = Step("overwrite", Kind.MOVE, laid_out, steps, (size,), dtype_of(x), operator="copy")
    contents.writes = [(Place(0, (size,), (1,), x.dtype), flat)]
    return Step("view", Kind.VIEW, place.within, [flat], place.shape, flat.dtype)
