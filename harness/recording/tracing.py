"""Find the first operator whose result for one item differs between two batches."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.origins import Origin
from .operators import Mode, Origins, instances, is_dense, name_of

Key = tuple[Origin, str, int]  # an operator's line, its name, and its turn there


class _Trace(Mode):
    def __init__(self, see: Callable[[Key, torch.Tensor], None]) -> None:
        super().__init__()
        self.see = see
        self.turns = Counter[object]()
        self.origins = Origins(first_difference.__code__)

    def called(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result, name = operator(*args, **kwargs), name_of(operator)
        first = next(iter(instances(torch.Tensor, result)), None)
        is_computed = not getattr(operator, "is_view", False) and "empty" not in name
        if first is not None and is_computed and is_dense(first) and first.is_floating_point():
            origin = self.origins.current()
            self.turns[origin, name] += 1
            self.see((origin, name, self.turns[origin, name]), first.detach())
        return result


def first_difference(
    call: Callable[[Sequence[Any]], object],
    alone: Sequence[Any],
    together: Sequence[Any],
    place: int,
    size: int,
) -> tuple[str, Origin] | None:
    """The item has this `place` among so many. None if no operator of PyTorch's shows it."""
    by_itself: dict[Key, torch.Tensor] = {}
    found: list[Key] = []

    def compare(key: Key, x: torch.Tensor) -> None:
        own = by_itself.get(key)
        # A batch may have been merged with later axes, but it comes first.
        if found or own is None or not key[0].file or x.numel() != size * own.numel():
            return
        if x.shape[1:] == own.shape[1:] and not x.reshape(size, -1)[place].equal(own.flatten()):
            found.append(key)

    with _Trace(lambda key, x: by_itself.update({key: x.clone()})):
        call(alone)
    with _Trace(compare):
        call(together)
    return (found[0][1], found[0][0]) if found else None
