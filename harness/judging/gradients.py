"""Send one seeded cotangent back through a PyTorch kernel's results, and through its reference."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..core.arrays import is_tensor, windows
from ..core.errors import UsageError, require
from ..core.program import Program
from .comparison import Comparison
from .pairing import Output

SEED = 20210831  # no user's, or the cotangent would equal their input, and a norm's gradient be 0
MOST_DRAWN = 2**20  # values of a cotangent; a larger one's rows overlap within so many


def of_gradients(forward: Comparison) -> Comparison:
    __tracebackhide__ = True
    results = {at: output.value for at, output in forward.outputs.items() if output.format}
    if not any(map(is_tensor, results.values())):
        raise UsageError(
            "grad=True needs PyTorch results, which remember how they were made. In JAX, compare "
            "jax.grad(kernel)(*arguments) with jax.grad(reference), or use softfuzz.check."
        )
    from .parameters import Parameters

    torch, arguments, reference = require("torch", "torch"), forward.arguments, forward.reference
    assert reference
    # The kernel's graph has one gradient for a tensor that it was given twice.
    first = [next(at for at, x in enumerate(arguments) if x is each) for each in arguments]
    by = [at for at in dict.fromkeys(first) if getattr(arguments[at], "requires_grad", False)]
    inputs, generator = [arguments[at] for at in by], torch.Generator().manual_seed(SEED)
    cotangents = {at: _cotangent(torch.as_tensor(y), generator) for at, y in results.items()}

    def tied(*given: Any) -> Any:
        return reference.call(*(given[at] for at in first))

    tied.__wrapped__ = reference.call  # type: ignore[attr-defined]
    parameters = Parameters(reference.module)
    backward = replace(reference, call=tied).differentiated(len(arguments), by, parameters.find)
    # Some kernels work out their gradient in the memory of an argument or a cotangent.
    given = [x.detach().clone() if at in by else x for at, x in enumerate(arguments)]
    given += [cotangents.get(at) for at in range(len(forward.record.shapes))]
    if not by and reference.library != "torch":
        raise UsageError("grad=True, but no argument or parameter requires a gradient.")
    record = backward.record(given)[1]

    attached = {at: y for at, y in results.items() if getattr(y, "requires_grad", False)}
    for at in results.keys() - attached.keys() - parameters.constant_results:
        name = forward.outputs[at].name
        raise AssertionError(f"grad=True, but {name} does not require a gradient: it is detached.")
    own = parameters.of_the_kernel(list(attached.values()), inputs)
    seeds = [cotangents[at].clone() for at in attached]
    found = _gradients(list(attached.values()), inputs, own, seeds)
    if isinstance(record, Program):
        found[len(by) :] = parameters.in_their_order(found[len(by) :], record.outputs[len(by) :])
    labels = [*(forward.names[at] for at in by), *parameters.names]
    outputs = [Output(f"{name}.grad", x) for name, x in zip(labels, found, strict=True)]
    names = [*forward.names, *["grad_output"] * (len(given) - len(arguments))]
    return Comparison(
        record,
        dict(enumerate(outputs)),
        forward.precision,
        names,
        reference=backward,
        arguments=given,
    )


def _cotangent(y: Any, generator: Any) -> Any:
    torch = require("torch", "torch")
    if y.numel() <= MOST_DRAWN:
        return torch.randn(y.shape, generator=generator, device="cpu").to(y)
    count = MOST_DRAWN + math.prod(y.shape[:-1]) + y.shape[-1]
    return windows(torch.randn(count, generator=generator, device="cpu").to(y), y.shape)


def _gradients(
    results: Sequence[Any], arguments: Sequence[Any], weights: Sequence[Any], seeds: Sequence[Any]
) -> list[Any]:
    """The kernel's own. Its graph is kept if it can be."""
    from ..recording.restoring import as_found

    torch = require("torch", "torch")
    backward = functools.partial(
        torch.autograd.grad,
        results,
        [*arguments, *weights],
        [each.contiguous() for each in seeds],
        materialize_grads=True,
    )
    with contextlib.ExitStack() as undo:
        undo.enter_context(as_found(arguments, results, watching=False))
        for x in (each for each in arguments if each.grad_fn):
            undo.enter_context(x.grad_fn.register_prehook(functools.partial(_stop, x.output_nr)))
        try:
            return list(backward(retain_graph=True))
        except RuntimeError as error:
            if "donated buffers" in str(error):  # compiled code reuses what it has saved
                return list(backward())
            if "a second time" not in str(error):
                raise
    raise UsageError(
        "The graph behind got was freed by an earlier backward pass. Call assert_close before "
        "that, or give that pass retain_graph=True."
    )


def _stop(at: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """An argument is an input of its own, so its gradient goes no further, as to another one."""
    return *gradients[:at], None, *gradients[at + 1 :]
