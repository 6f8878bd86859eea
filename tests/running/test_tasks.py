import json
import runpy
from pathlib import Path

import pytest

import softfuzz

pytestmark = pytest.mark.usefixtures("one_search")

TASK = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear, self.norm = nn.Linear(features, 9), nn.LayerNorm(9)

    def forward(self, x):
        return torch.softmax(self.norm(self.linear(x)), dim=1)

batch_size, features = {batch}, 12

def get_inputs():
    return [torch.rand(batch_size, features)]

def get_init_inputs():
    return [features]
"""
# Its weights have other names than the task's, as a solution's may.
SOLUTION = """
import torch
from torch import nn

class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.first = nn.Linear(features, 9)
        self.bias, self.gain = nn.Parameter(torch.zeros(9)), nn.Parameter(torch.ones(9))

    def forward(self, x):
        h = nn.functional.layer_norm(self.first(x.view(-1).view(x.shape)), [9])
        return {result}
"""
SOUND = "torch.softmax(h * self.gain + self.bias, 1)"


@pytest.fixture
def check(write):
    def check(result, batch=4, **options):
        write("task.py", TASK.format(batch=batch))
        write("solution.py", SOLUTION.format(result=result))
        return softfuzz.check("solution.py", task="task.py", quick=True, **options)

    return check


@pytest.mark.parametrize(
    ("result", "passes"),
    [
        (SOUND, True),
        (f"{SOUND} * 1.01", False),
        ("h * 0", False),
        ("torch.softmax(h + self.bias, 1)", False),
        ("torch.softmax(h * self.gain, 1)", False),
    ],
)
@pytest.mark.usefixtures("verdict_only")
def test_a_solution_must_use_the_weights_that_start_as_ones_and_zeros(check, result, passes):
    (cell,) = check(result).run.cells
    assert cell.verdict == ("pass" if passes else "fail")


def test_a_batch_that_would_fill_the_memory_is_untested_until_it_is_cut(check):
    (cell,) = check(SOUND, batch=2**40).run.cells
    assert (cell.verdict, "--max-rows" in cell.reason) == ("untested", True)
    assert check(SOUND, batch=2**40, max_rows=5000).passed


@pytest.mark.parametrize(
    ("wrong", "passes"),
    [
        ("torch.arange(len(x))[:, None] == 99999", False),  # the last row of its own batch
        ("len(x) != batch_size", True),  # at a shape that the task does not promise
        ("torch.is_grad_enabled() or not self.training", True),
    ],
)
@pytest.mark.usefixtures("verdict_only")
def test_a_task_is_judged_at_its_own_batch_and_in_its_own_mode(check, wrong, passes):
    result = check(f"{SOUND} * (1 + 0.1 * torch.as_tensor({wrong}))", batch=100000)
    assert result.run.cells[0].verdict == ("pass" if passes else "fail")
    assert ("does not promise" in " ".join(repr(result).split())) == ("len(x) !=" in wrong)


@pytest.mark.parametrize("falls_back", [True, False])
def test_a_solution_that_runs_only_pytorch_gets_a_note(check, falls_back):
    result = check(SOUND if falls_back else f"torch.from_numpy({SOUND}.numpy())")
    (cell,) = result.run.cells
    assert cell.verdict == "pass"
    assert ("the solution ran only PyTorch's own operators" in cell.notes) == falls_back


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.0001, False)])
@pytest.mark.usefixtures("verdict_only")
def test_a_task_that_gets_few_inputs_still_shows_a_small_error(write, factor, passes):
    write("task.py", TASK.format(batch=4).replace(", 12", ", 2**18"))
    write("solution.py", SOLUTION.format(result=f"{SOUND} * {factor}"))
    result = softfuzz.check("solution.py", task="task.py", quick=True)
    assert "inputs were tried" in " ".join(repr(result).split())
    assert result.passed == passes


def test_a_fault_at_another_length_is_noted_and_does_not_fail(check):
    result = check(f"{SOUND} * (1 if len(x) == 4 else 2)")
    assert result.passed
    assert "wrong at (3, 12)" in repr(result)
    assert "right at 1 other" in repr(check(SOUND))


def test_a_finding_runs_as_a_snippet_and_replays(check, run_snippet, cli):
    (finding, *_) = check("torch.softmax(h + self.bias, 1)", out="report").findings
    assert float(run_snippet(finding)) == pytest.approx(finding.got)
    assert cli("replay report/run.json").returncode == 1


def test_a_folder_gets_a_line_for_each_task_and_one_bad_file_ends_nothing(write, cli):
    for folder in ("tasks", "mine"):
        Path(folder).mkdir()
    write("tasks/1_Broken.py", "import torch")
    write("tasks/2_Norm.py", TASK.format(batch=4))
    write("mine/1_Broken.py", SOLUTION.format(result=SOUND))
    write("mine/level_1_problem_2_sample_0_kernel.py", SOLUTION.format(result=SOUND))
    result = cli("check mine --task tasks --quick --json")
    broken, sound = map(json.loads, result.stdout.splitlines())
    assert (broken["verdict"], sound["verdict"], result.returncode) == ("untested", "pass", 2)
    assert "tasks/1_Broken.py has no Model" in broken["message"]


def test_what_a_task_cannot_go_with_is_refused_by_name(check):
    with pytest.raises(softfuzz.UsageError, match="so --op logsumexp cannot apply"):
        check(SOUND, op="logsumexp")
    built = runpy.run_path("solution.py")["ModelNew"](12)
    with pytest.raises(softfuzz.UsageError, match="pass the module's class"):
        softfuzz.check(built, task="task.py")
