"""From jobs to the plan of each cell, and the groups in which those are searched."""

from collections import defaultdict
from collections.abc import Sequence

from ..baseline.store import namesake_error
from ..core.errors import InapplicableError, UnsupportedError, UsageError
from ..core.records import Cell
from ..implementations.isolation import Kernels
from ..implementations.kernel import Target
from ..implementations.loading import declares_dtypes
from .job import Job, Plan
from .resolving import ops_for


def refuse_namesakes(plans: Sequence[Plan]) -> None:
    targets: dict[object, Target] = {}
    for plan in plans:
        if targets.setdefault(plan.blank_entry.cell, plan.spec.target) != plan.spec.target:
            raise namesake_error(plan.name)


def plan_each(
    jobs: Sequence[Job], kernels: Kernels, default_dtypes: Sequence[str]
) -> list[Plan | Cell]:
    """A target that can't be loaded is untested, and the rest run. If none loads, it raises."""
    planned: list[Plan | Cell] = []
    errors = []
    for job in jobs:
        try:
            planned += _plan(job.settled(), kernels, default_dtypes)
        except UsageError as error:
            errors.append(error)
            planned.append(job.unloadable(str(error), default_dtypes))
    if len(errors) == len(jobs):
        raise errors[0]
    return planned


def _plan(job: Job, kernels: Kernels, default_dtypes: Sequence[str]) -> list[Plan | Cell]:
    """Load each cell's kernel. One that the target lacks has its record already."""
    planned: list[Plan | Cell] = []
    if (job.settings.device or "").startswith("mps"):  # it has no float64
        default_dtypes = [dtype for dtype in default_dtypes if dtype != "float64"]
    for op in ops_for(job.settings):
        own_dtype = not job.settings.dtype and declares_dtypes(job.target)
        entries: list[Plan | Cell] = []
        for dtype in job.settings.dtype or (
            ("float64", "float32", "float16") if own_dtype else default_dtypes
        ):
            plan = Plan.of(job.name, job.target, op, dtype, job.settings)
            try:
                kernels.open(plan.spec)
                entries.append(plan)
            except InapplicableError:
                continue
            except UnsupportedError as error:
                entries.append(plan.untested(str(error)))
        plans = [entry for entry in entries if isinstance(entry, Plan)]
        planned += plans if own_dtype and plans else entries
    return planned


def grouped(plans: Sequence[Plan], kernels: Kernels) -> list[list[Plan]]:
    """The plans of a group can share their inputs, and what is expected of those."""
    groups = defaultdict[object, list[Plan]](list)
    for plan in plans:
        spec = plan.spec
        traits = kernels.open(spec).traits.of_its_inputs
        groups[spec.op, spec.dtype, spec.settings, traits].append(plan)
    return list(groups.values())
