import pytest


@pytest.fixture(autouse=True)
def skip_curves(monkeypatch):
    """A plot takes longer than a tiny training run. Module fixtures and the contract test still draw it."""
    monkeypatch.setattr("lobule.training.export.plot_curves", lambda history, path: path.touch())
