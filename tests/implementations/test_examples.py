from pathlib import Path

import pytest

import softfuzz

pytestmark = pytest.mark.usefixtures("one_search")

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("file", "sound", "faulty", "options"),
    [
        (
            "torch_log_softmax.py",
            "log_softmax",
            "via_logsumexp",
            {"op": "log_softmax", "grad": True},
        ),
        (
            "linear_classifier.py",
            "loss_and_gradient",
            "forgets_the_mean",
            {"op": "linear_classifier"},
        ),
    ],
)
def test_each_example_has_a_sound_and_a_faulty_version(file, sound, faulty, options):
    targets = {name: f"{EXAMPLES / file}:{name}" for name in (sound, faulty)}
    summary = softfuzz.compare(targets, dtype="float32", max_n=9, **options).summary
    verdicts = summary.groupby("implementation").verdict.agg(set).to_dict()
    assert verdicts == {sound: {"pass"}, faulty: {"fail"}}
