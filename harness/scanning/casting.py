"""A model and its inputs in another dtype, with a note of what each was before."""

import copy
import re
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from ..core.arrays import as_array
from ..core.errors import UsageError, describe
from ..recording.operators import dtype_of, is_plain
from .layers import float_tensors_in
from .lineage import Lineage, by_a_cast

FEWEST_LEVELS = 8  # distinct values in a buffer whose repeats show that it was rounded


def converted(model: Module, dtype: str) -> tuple[Module, dict[torch.Tensor, torch.Tensor]]:
    """Itself, or a copy in that dtype, with no second set of wide weights; and their originals."""
    kept, copies, originals = _kept_wide(model, dtype), dict[int, Any](), {}
    named = (*model.named_parameters(), *model.named_buffers())
    wanted = {x: "float32" if name in kept else dtype for name, x in named if x.is_floating_point()}
    if all(dtype_of(x) == own for x, own in wanted.items()):
        return model, {}
    for x, own in wanted.items():
        cast = x.detach().to(getattr(torch, own), copy=True)
        is_parameter = isinstance(x, torch.nn.Parameter)
        copies[id(x)] = torch.nn.Parameter(cast, x.requires_grad) if is_parameter else cast
        originals[cast] = x.detach()
    try:
        return copy.deepcopy(model, copies), originals
    except (TypeError, RuntimeError) as error:
        raise UsageError(
            f"dtype needs a copy of the model, but that raised {describe(error)}"
        ) from None


def _kept_wide(model: Module, dtype: str) -> set[str]:
    """What transformers leaves in float32 as it loads a model in that dtype."""
    kept: set[str] = set()
    for prefix, part in model.named_modules():
        if not hasattr(part, "_keep_in_fp32_modules") or not dtype.endswith("16"):
            continue
        patterns = [*(getattr(part, "_keep_in_fp32_modules_strict", None) or ())]
        patterns += (part._keep_in_fp32_modules or ()) if dtype == "float16" else ()
        saved = part.state_dict(prefix=prefix and f"{prefix}.").keys()
        # It casts only what it loads, and not the buffers that it works out, such as frequencies.
        kept |= {name for name, _ in part.named_buffers(prefix) if name not in saved}
        kept |= {x for x in saved if any(re.search(p.replace("*", ".*"), x) for p in patterns)}
    return kept


def cast_inputs(lineage: Lineage, inputs: Any, dtype: str) -> Any:
    def cast(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point() or dtype_of(x) == dtype:
            return x
        # A mask at the lowest value of its dtype stays at the lowest.
        lowest, narrow = torch.finfo(x.dtype).min, getattr(torch, dtype)
        result = x.to(narrow).masked_fill(x == lowest, torch.finfo(narrow).min)
        lineage.storage(result).maker = by_a_cast(result, x.detach(), is_buffer=False)
        return result

    # A list may be a cache that the model adds to, so none is copied without need.
    is_cast = all(dtype_of(x) == dtype for x in float_tensors_in(inputs))
    return inputs if is_cast else tree_map_only(torch.Tensor, cast, inputs)


def note_rounded_buffers(lineage: Lineage, model: Module, running: Module) -> None:
    """A table of biases or positions may have lost its values to a narrow dtype."""
    for original, x in zip(model.buffers(), running.buffers(), strict=True):
        if not is_plain(x) or not x.is_floating_point() or x.element_size() > 2:
            continue
        true = original if original.element_size() > 2 else _before_rounding(x)
        if true is not None and not torch.equal(true.clamp(min=-1e4), x.to(true).clamp(min=-1e4)):
            lineage.storage(x).maker = by_a_cast(x, true, is_buffer=True)


def _before_rounding(x: torch.Tensor) -> torch.Tensor | None:
    """A ramp that has turned into stairs was rounded, and is smoothed again. All else is exact."""
    values = as_array(torch.atleast_1d(x)).astype(np.float32)
    rises = np.abs(np.diff(values))
    spacing = np.ldexp(torch.finfo(x.dtype).eps, np.frexp(values)[1] - 1)
    flat, least = (rises == 0) & (values[..., 1:] != 0), rises == spacing[..., 1:]
    if min(flat.sum(), least.sum()) < FEWEST_LEVELS or len(np.unique(values)) < FEWEST_LEVELS:
        return None
    noise = np.random.default_rng(0).random(values.shape, np.float32) - np.float32(0.5)
    return torch.from_numpy(values + spacing * noise * (values != 0)).reshape(x.shape).to(x.device)
