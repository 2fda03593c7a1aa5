import pytest


@pytest.fixture
def without_plots(monkeypatch):
    """Drawing the report's plots takes longer than a tiny run."""
    monkeypatch.setattr("trainer.report.page.svg", lambda *_: "")
