"""The fewest modules that mend a model if they are kept in float32. Each set is tried on it."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence

from torch.nn import Module

from ..core.records import Fix, ModelOutput
from ..recording.restoring import as_found

# It is run as it is printed.
CODE = """\
import copy, torch
from torch.utils._pytree import tree_map

def cast(values, dtype):
    floats = lambda x: torch.is_tensor(x) and x.is_floating_point()
    return tree_map(lambda x: x.to(dtype) if floats(x) else x, values)

for name, returns in {modules}.items():
    wide = copy.deepcopy(model.get_submodule(name)).float()
    wide.register_forward_pre_hook(
        lambda _, *given: cast(given, torch.float32), with_kwargs=True)
    wide.register_forward_hook(lambda _, x, y, to=returns: cast(y, to))
    model.set_submodule(name, wide)"""
SLACK = 2  # a smaller set mends the model if it leaves at most this many times the least harm
ENOUGH = 0.25  # or at most this share of the limit, and of the harm without it
MOST_PRUNED = 12  # modules, each of which is left out in turn
Returning = dict[str, str]  # by the name of each module, the dtype of its results


def fix_for(
    model: Module,
    suspects: Sequence[str],
    dtype: str,
    harm: float,
    run: Callable[[], ModelOutput | None],
) -> Fix | None:
    """`suspects` are the modules at fault, the worst first. `run` gives the model's output."""

    @functools.cache
    def tried(modules: tuple[tuple[str, str], ...]) -> Fix | None:
        listed = "".join(f"\n    {name!r}: torch.{returns}," for name, returns in modules)
        code = CODE.format(modules=f"{{{listed}\n}}")
        try:
            with as_found(model, watching=False):
                exec(code, {"model": model})
                output = run()
        except Exception:  # the next layer may not take float32
            return None
        return Fix(tuple(name for name, _ in modules), code, output) if output else None

    def harm_with(modules: Returning) -> float:
        fix = tried(tuple(modules.items()))
        return fix.output.harm if fix else math.inf

    names, best = [name for name in suspects if name], Returning()
    # If the modules at fault are not enough, those around them may be.
    while names and (not best or harm_with(best) > min(1, harm) * ENOUGH):
        modules = _with_results(_outermost(names), dtype, harm_with)
        best = modules if not best or SLACK * harm_with(modules) < harm_with(best) else best
        names = [
            *filter(None, (_caller(model, name) for name in names)),
            *(x for x in names if "." not in x),
        ]
        if set(names) <= set(modules):
            break
    if not best or harm_with(best) > min(1, harm / SLACK):
        return None
    goal = min(1, max(SLACK * harm_with(best), min(1, harm) * ENOUGH))
    fewest = _fewest(list(best), lambda some: harm_with({x: best[x] for x in some}) <= goal)
    return tried(tuple((name, best[name]) for name in fewest))


def _outermost(names: Sequence[str]) -> list[str]:
    return [x for x in dict.fromkeys(names) if not any(x.startswith(f"{y}.") for y in names)]


def _caller(model: Module, name: str) -> str:
    """The module around it, past any list of modules."""
    while (name := name.rpartition(".")[0]) and type(
        model.get_submodule(name)
    ).forward is Module.forward:
        pass
    return name


def _with_results(
    names: Sequence[str], dtype: str, harm_with: Callable[[Returning], float]
) -> Returning:
    """A result has to stay wide if it is the one that overflows, or is the model's logits."""
    narrow = dict.fromkeys(names, dtype)
    last = [narrow | {name: "float32"} for name in names[-1:]]
    return min([narrow, *last, dict.fromkeys(names, "float32")], key=harm_with)


def _fewest(names: list[str], mends: Callable[[Sequence[str]], bool]) -> list[str]:
    names = names[: bisect.bisect_left(range(len(names)), True, 1, key=lambda n: mends(names[:n]))]
    for name in names[::-1] if len(names) <= MOST_PRUNED else ():
        if (others := [each for each in names if each != name]) and mends(others):
            names = others
    return names
