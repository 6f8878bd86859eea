import gc
import subprocess
import sys
import textwrap

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all of PyTorch and JAX
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def one_search(monkeypatch):
    """Spares a failing check the second search, which proves the options that it passes with."""
    monkeypatch.setattr("softfuzz.running.group.passing_options", lambda *given: "")


@pytest.fixture
def verdict_only(monkeypatch, one_search):
    """Spares a failing check its findings, which are made once the verdict is settled."""
    monkeypatch.setattr("softfuzz.running.verdict.findings_of", lambda *given: [])


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(textwrap.dedent(text), "utf-8")

    return write


@pytest.fixture
def cli():
    """Run the command as a user does."""

    def run(line, *more):
        command = [sys.executable, "-P", "-m", "softfuzz", *line.split(), *more]
        result = subprocess.run(command, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture
def run_snippet():
    """The last line that a finding's snippet prints, where softfuzz cannot be imported."""

    def run(finding):
        code = f"import sys; sys.modules['softfuzz'] = None\n{finding.snippet}"
        result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()[-1]

    return run
