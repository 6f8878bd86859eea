from softfuzz.cli import check_command
from softfuzz.reports.storage import read_baseline


def test_a_target_listed_under_two_limits_has_a_baseline_entry_for_each(write):
    write(
        "pyproject.toml",
        """
        [tool.softfuzz]
        dtype = "float32"
        n = 2
        targets = ["naive", { target = "naive", max-abs = 5 }]
        """,
    )
    check_command.check([], {"baseline": "b.json", "update_baseline": True}, "out")
    faulty = {entry.limits: bool(entry.regions) for entry in read_baseline("b.json")}
    assert faulty == {("--n 2",): True, ("--max-abs 5.0", "--n 2"): False}
