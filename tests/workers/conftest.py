import pytest


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    """Drawing it is slow beside a tiny job, and no test here looks at it."""
    monkeypatch.setattr("jobs.releases.cards.quality_plot", lambda manifest: b"plot")
