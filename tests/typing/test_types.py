"""mypy, run as a user would on code that calls the library."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["tests/typing/usage.py", "examples"])
def test_a_type_checker_agrees(path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)
    report, errors, status = api.run([path, "--config-file=tests/typing/mypy.ini"])
    assert status == 0, report + errors
