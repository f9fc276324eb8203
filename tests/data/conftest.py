import pytest


@pytest.fixture(autouse=True)
def fresh_home(tmp_path_factory, monkeypatch):
    """No test finds another's store, and none can reach an official address."""
    monkeypatch.setenv("HPCFL_HOME", str(tmp_path_factory.mktemp("stores")))
    monkeypatch.setenv("HPCFL_MIRRORS", "unreachable://")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
