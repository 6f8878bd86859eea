"""Work out a function's framework from the calls of the search, so that none goes unjudged."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ...core.dtypes import Array
from ...core.errors import SoftfuzzError, UnsupportedError
from ..kernel import Binding, LocalKernel, Outcome, Spec, T
from .compiled import is_compiled
from .frameworks import Function, differentiated, jax_precision

# What a function raises, as a rule, when it is given another framework's arrays.
_WRONG_KIND = ("TypeError", "AttributeError")


def package_of(value: Any) -> str:
    if is_compiled(value):
        return "torch"
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(module or type(value).__module__).partition(".")[0].replace("jaxlib", "jax")


def candidates(function: Function) -> list[str]:
    """The frameworks whose arrays it may take, the likeliest first."""
    loaded = [name for name in ("torch", "jax") if sys.modules.get(name)]
    if is_compiled(function):
        return ["torch", "numpy"]  # torch.compile traces NumPy code too
    owners = {package_of(function), *map(package_of, type(function).__mro__)}
    if own := [name for name in loaded if name in owners]:
        return own[:1]
    used = packages_used(function) if loaded else set()
    likely = [] if "numpy" in used else [name for name in loaded if name in used]
    return list(dict.fromkeys([*likely, "numpy", *loaded]))


def packages_used(function: Function) -> set[str]:
    try:
        names = inspect.getclosurevars(function)
    except (TypeError, ValueError):  # not a plain function
        return set()
    packages = {package_of(value) for value in (*names.globals.values(), *names.nonlocals.values())}
    return packages | {"numpy" for name in names.unbound if "numpy" in name}


class InferringKernel:
    """Offers each framework's arrays in turn, until a call returns. That call is the outcome."""

    def __init__(
        self, spec: Spec, frameworks: Sequence[str], bind: Callable[[Spec, str], Binding]
    ) -> None:
        self.spec, self._bind = spec, bind
        # Each is bound when its turn comes, as binding JAX starts its back end.
        self._kernel = functools.cache(lambda name: LocalKernel(spec, bind(spec, name)))
        self._chosen: LocalKernel | None = None
        self._numpy_refusal: SoftfuzzError | None = None
        self._frameworks = list(frameworks)
        try:
            self._kernel("numpy")
        except SoftfuzzError as error:  # it has no gradients and no devices
            self._numpy_refusal = error
            self._frameworks.remove("numpy")
        self.traits = self._kernel(self._frameworks[0]).traits

    def __call__(
        self, arguments: Sequence[Array], layouts: Sequence[str], span: float = 0
    ) -> Outcome:
        if span and not self._chosen:
            self(arguments, layouts)
        if self._chosen:
            return self._chosen(arguments, layouts, span)
        raised: dict[str, Outcome] = {}
        for name in self._frameworks:
            try:
                self._kernel(name)
            except SoftfuzzError:  # it lacks the device
                continue
            outcome, framework = self._try(name, arguments, layouts)
            if outcome.failure == "exception":
                raised[name] = outcome
                continue
            # If arrays that were refused are taken now, the exception was the kernel's own.
            for earlier, exception in raised.items():
                if self._kernel(earlier)(arguments, layouts).failure != "exception":
                    return self._choose(earlier, exception)
            return self._choose(framework, outcome)
        if self._numpy_refusal and self._takes_numpy(arguments, layouts):
            if isinstance(self._numpy_refusal, UnsupportedError):
                return Outcome((), "exception", f"NotImplementedError: {self._numpy_refusal}")
            raise self._numpy_refusal
        telling = min(raised, key=lambda name: raised[name].message.startswith(_WRONG_KIND))
        self.traits = self._kernel(telling).traits
        return raised[telling]

    def run(self, function: Callable[..., T], *arguments: Any, calls: float = 1) -> T | Outcome:
        if self._chosen:
            return function(self._chosen, *arguments)
        raised = []
        for name in self._frameworks:
            answer = function(self._kernel(name), *arguments)
            if not isinstance(answer, Outcome) or answer.failure != "exception":
                self._choose(name, Outcome())
                return answer
            raised.append(answer)
        return min(raised, key=lambda outcome: outcome.message.startswith(_WRONG_KIND))

    def restart(self) -> bool:
        return False

    def _choose(self, framework: str, outcome: Outcome) -> Outcome:
        self._chosen = self._kernel(framework)
        self.traits = self._chosen.traits
        return outcome

    def _try(
        self, name: str, arguments: Sequence[Array], layouts: Sequence[str]
    ) -> tuple[Outcome, str]:
        """JAX code takes NumPy's arrays too, and shows itself only by what it returns."""
        kernel = self._kernel(name)
        if name != "numpy" or "jax" not in self._frameworks:
            return kernel(arguments, layouts), name
        returned: set[str] = set()

        def watched(*arrays: Array) -> Any:
            with jax_precision(self.spec):
                result = kernel.binding.function(*arrays)
            returned.update(map(package_of, result if isinstance(result, tuple) else [result]))
            return result

        outcome = LocalKernel(self.spec, replace(kernel.binding, function=watched))(
            arguments, layouts
        )
        return outcome, "jax" if "jax" in returned else name

    def _takes_numpy(self, arguments: Sequence[Array], layouts: Sequence[str]) -> bool:
        """Whether the forward function runs on NumPy's arrays, and so cannot be tested as asked."""
        spec = replace(self.spec, settings=replace(self.spec.settings, grad=False, device=None))
        if differentiated(self.spec):
            spec = replace(spec, signature=spec.signature.forward or spec.signature)
        count = len(spec.signature.arguments)
        kernel = LocalKernel(spec, self._bind(spec, "numpy"))
        return kernel(arguments[:count], layouts[:count]).failure != "exception"
