import pytest


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The folder of Minari's data sets."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path
