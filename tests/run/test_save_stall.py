"""The benchmark of saves builds a run from its parts, so a change to those can break it unseen."""

import runpy
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "save_stall.py"


def test_it_runs_on_a_tiny_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--folder", str(tmp_path), "--repeats", "1"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PACKTUNE_CACHE", str(tmp_path / "cache"))  # the script sets it too, and does not restore it
    script = runpy.run_path(str(SCRIPT))
    script["SHAPE"].clear()
    script["HEADS"].clear()
    script["main"]()
    assert "a background save stalls training" in capsys.readouterr().out
