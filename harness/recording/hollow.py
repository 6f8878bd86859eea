"""Tensors with shapes and no values, so that recording a large reference takes no memory."""

from typing import Any

import torch

from .operators import instances, mapped, with_tensors


class ValuesNeededError(Exception):
    """The code reads values that were not worked out."""


class Hollow(torch.Tensor):
    """It seems to be on its device. Its `outline`, on the meta device, tracks views of it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    outline: torch.Tensor

    def __new__(cls, outline: torch.Tensor, device: torch.device) -> "Hollow":
        x = torch.Tensor._make_wrapper_subclass(
            cls,
            outline.shape,
            outline.stride(),
            outline.storage_offset(),
            dtype=outline.dtype,
            device=device,
        )
        torch._C._set_throw_on_mutable_data_ptr(x)  # or native code would follow a null pointer
        x.outline = outline
        return x

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return without_values(operator, args, kwargs or {})


def without_values(operator: Any, args: Any, kwargs: Any) -> Any:
    """Hollow results. An operand that it would overwrite is left as it is."""
    if torch.Tag.inplace_view in operator.tags:
        raise ValuesNeededError
    devices = [x.device for x in instances(torch.Tensor, [args, kwargs])]
    device = kwargs.get("device") or max(devices, key=lambda each: each.type != "cpu")
    originals = {}

    def outline(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return torch.device("meta") if isinstance(x, torch.device) else x
        meta = getattr(x, "outline", None)
        if meta is None:
            meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        originals[id(meta)] = x
        return meta

    outlines, named = mapped(outline, [args, kwargs])
    try:
        result = operator(*outlines, **named)
    except RuntimeError:
        raise ValuesNeededError from None
    placed = with_tensors(
        lambda y: originals[id(y)] if id(y) in originals else Hollow(y, device), result
    )
    return tuple(placed) if isinstance(result, tuple) else placed
