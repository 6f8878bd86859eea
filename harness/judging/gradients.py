"""Send one seeded cotangent back through a PyTorch kernel's results, and set its reference to."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.errors import UsageError, require
from ..references.examples import argument_names
from ..references.reference import Reference
from ..references.results import flattened

SEED = 0


def gradients(
    reference: Reference, arguments: Sequence[Any], results: Mapping[int, Any], count: int
) -> tuple[Reference, list[Any], dict[str, Any]]:
    """The reference's gradient function, its arguments, and the kernel's gradients by name.

    `results` go by their places among the reference's `count` outputs.
    """
    __tracebackhide__ = True
    torch = require("torch", "torch")
    if not any(isinstance(each, torch.Tensor) for each in results.values()):
        raise UsageError(
            "grad=True needs PyTorch results, which remember how they were made. In JAX, compare "
            "jax.grad(kernel)(*arguments) with jax.grad(reference), or use softfuzz.check."
        )
    results = {at: each for at, each in results.items() if each.requires_grad}
    by = [at for at, each in enumerate(arguments) if getattr(each, "requires_grad", False)]
    wanted = [arguments[at] for at in by]
    weights = (
        _parameters(flattened(reference.call(*arguments))[1], wanted)
        if reference.library == "torch"
        else []
    )
    if not by and not weights:
        raise UsageError("grad=True, but no argument or parameter requires a gradient.")
    if not results:
        raise AssertionError("grad=True, but got does not require a gradient: it is detached.")
    own = _matching(weights, _parameters(list(results.values()), wanted))
    generator = torch.Generator().manual_seed(SEED)
    cotangents = {
        at: torch.randn(each.shape, generator=generator, device="cpu").to(each)
        for at, each in results.items()
    }
    # Some kernels work out their gradient in the memory of an argument or a cotangent.
    given = [each.clone() if at in by else each for at, each in enumerate(arguments)]
    seeds = [each.clone() for each in cotangents.values()]
    found = torch.autograd.grad(
        list(results.values()), [*wanted, *own], seeds, retain_graph=True, materialize_grads=True
    )
    names = argument_names(reference.call, len(arguments))
    known = (
        {id(each): name for name, each in reference.module.named_parameters()}
        if reference.module
        else {}
    )
    labels = [names[at] for at in by]
    labels += [known.get(id(each), f"parameter {at}") for at, each in enumerate(weights)]
    return (
        reference.differentiated(len(arguments), by, weights),
        [*given, *map(cotangents.get, range(count))],
        {f"{label}.grad": each for label, each in zip(labels, found, strict=True)},
    )


def _parameters(results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """The tensors that require a gradient behind these results, but not through the arguments."""
    torch = require("torch", "torch")
    seen = {torch.autograd.graph.get_gradient_edge(each).node for each in arguments}
    found, waiting = [], [getattr(each, "grad_fn", None) for each in results]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            waiting += [each for each, _ in node.next_functions]
    return found


def _matching(weights: Sequence[Any], own: list[Any]) -> list[Any]:
    """The kernel's parameter for each of the reference's: the same tensor, or an equal one.

    One that the kernel lacks stands for itself, and gets a gradient of zeros.
    """
    copies = [each for each in own if not any(each is weight for weight in weights)]
    matched, lacking = [], []
    for weight in weights:
        equal = (
            at
            for at, each in enumerate(copies)
            if each.shape == weight.shape and bool((each == weight.to(each)).all())
        )
        shared = any(each is weight for each in own)
        at = None if shared else next(equal, None)
        matched.append(weight if at is None else copies.pop(at))
        lacking += [weight] if at is None and not shared else []
    if lacking and copies:
        raise UsageError(
            f"The reference has a parameter of shape {tuple(lacking[0].shape)} that equals none of "
            "the kernel's, so their gradients can't be paired. Pass the weights as arguments."
        )
    return matched
