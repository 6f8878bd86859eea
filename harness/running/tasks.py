"""Pair KernelBench tasks with their solutions."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..core.errors import UsageError
from ..core.settings import Settings
from .job import Job

# KernelBench names a task `23_Softmax.py`, and a solution `level_1_problem_23_sample_0_kernel.py`.
_NUMBER = re.compile(r"(?:.*problem_)?(\d+)_")


def task_jobs(targets: Sequence[str], settings: Settings) -> list[Job]:
    """With no target, a task's own file is its solution. A folder stands for the files in it."""
    tasks = _files(settings.task or "")
    if not targets:
        return [Job(task, task, replace(settings, task=task)) for task in tasks]
    jobs = []
    for target in dict.fromkeys(file for place in targets for file in _files(place)):
        task = _task_for(target, tasks) if Path(settings.task or "").is_dir() else tasks[0]
        jobs.append(Job(target, target, replace(settings, task=task)))
    return jobs


def _number(file: str) -> int:
    match = _NUMBER.match(Path(file).name)
    return int(match[1]) if match else -1


def _files(place: str) -> list[str]:
    if not Path(place).is_dir():
        return [place]
    files = sorted(map(str, Path(place).glob("[!_.]*.py")), key=lambda file: (_number(file), file))
    if not files:
        raise UsageError(f"The folder {place} has no .py file.")
    return files


def _task_for(target: str, tasks: Sequence[str]) -> str:
    namesakes = [task for task in tasks if Path(task).name == Path(target).name.split(":")[0]]
    found = namesakes or [task for task in tasks if _number(task) == _number(target) >= 0]
    if len(found) != 1:
        raise UsageError(
            f"{target} matches {len(found)} of the tasks. Give a solution its task's file name or "
            "number, as in 23_Softmax.py or problem_23_mine.py."
        )
    return found[0]
