import pytest
from support.methods import simulate_volumes


@pytest.fixture
def volumes(tmp_path_factory):
    return simulate_volumes(tmp_path_factory.getbasetemp())


@pytest.fixture
def no_charts(monkeypatch):
    """Skip the figures of `compare`, which take longer than a tiny training run."""
    monkeypatch.setattr("lobule.evaluation.comparison.page.create_charts", lambda comparison: [])
