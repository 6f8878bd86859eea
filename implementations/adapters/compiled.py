"""Keep torch.compile from running eager code in place of the code under test."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

from ...core.errors import UnsupportedError, describe

# It gives up on a function after 8 compilations by default. A search never comes near this many.
MOST_COMPILATIONS = 2**20
_LIMIT_ERRORS = ("FailOnRecompileLimitHit", "FailOnCacheLimitHit")
_LIMIT_MET = re.compile("(recompile|cache_size).limit")


def is_compiled(value: Any) -> bool:
    return "_torchdynamo_orig_callable" in getattr(value, "__dict__", ())


def is_within_compiled_code() -> bool:
    """Whether the caller is in a function that torch.compile wraps, compiled now or not."""
    frame = sys._getframe().f_back if "torch._dynamo" in sys.modules else None
    # A kernel is entered through `native`, so the frames beyond that are ours.
    while frame and frame.f_code.co_name not in ("compile_wrapper", "native"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name != "native"


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compiled code runs as plain PyTorch, as it must under a dispatch mode."""
    with contextlib.ExitStack() as stack:
        # FlexAttention loads the compiler only as it is first called.
        if sys.modules.keys() & {"torch._dynamo", "torch.nn.attention.flex_attention"}:
            stack.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))
        if bias := sys.modules.get("torch.nn.attention.bias"):
            # Its inherited constructor fails under any dispatch mode. It never uses its own values.
            blank, kind = bias.torch.empty(0), bias.CausalBias
            if "__new__" not in vars(kind):
                kind.__new__ = lambda kind, *sizes, **named: kind._make_subclass(kind, blank)
                stack.callback(delattr, kind, "__new__")
        yield


@contextlib.contextmanager
def without_fallback() -> Iterator[None]:
    """For one call, at whatever depth it reaches compiled code. The user's settings come back."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is None:
        yield
        return
    _forget_earlier_fallbacks(dynamo)
    suppressed = dynamo.exc.TorchDynamoException if dynamo.config.suppress_errors else ()
    try:
        with _strict_settings(dynamo):
            yield
    except Exception as error:
        if not (type(error).__name__ in _LIMIT_ERRORS or isinstance(error, suppressed)):
            raise
        cause = describe(error).splitlines()[0]
        raise UnsupportedError(f"torch.compile would fall back to eager code ({cause})") from None


@functools.cache  # making one takes longer than a small kernel does
def _strict_settings(dynamo: Any) -> Any:
    """By the names that every supported version knows."""
    return dynamo.config.patch(
        cache_size_limit=MOST_COMPILATIONS,
        accumulated_cache_size_limit=MOST_COMPILATIONS,
        fail_on_cache_limit_hit=True,
        suppress_errors=False,
    )


def _forget_earlier_fallbacks(dynamo: Any) -> None:
    """A function that has once met the limit stays eager until the compiler's caches are reset."""
    refusals = dynamo.utils.counters.get("unimplemented", {})
    limits_met = [reason for reason in refusals if _LIMIT_MET.search(reason)]
    if limits_met:
        dynamo.reset()
    for reason in limits_met:
        del refusals[reason]
