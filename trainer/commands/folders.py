"""A run's folder, its checkpoints and its model are easily taken for one another. This says which a command wants."""

import os
import shlex
from pathlib import Path

from trainer.errors import UserError


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / "run.json") and os.path.isdir(folder / "checkpoints")


def run_around(path: Path) -> Path | None:
    """The run in whose folder a path lies, as `final/`, `final/adapter/` or a checkpoint does."""
    return next(filter(is_run, path.parents[:2]), None) if os.path.isdir(path) else None


def export_command(run: Path, *flags: str) -> str:
    return shlex.join(["packtune", "export", "--output_dir", str(run), *flags])


def require_model(setting: str, name: str | None) -> None:
    """Refuses a run's folder or a checkpoint where a model is wanted."""
    folder = Path(name or "").expanduser()
    if not name or any(os.path.isfile(folder / config) for config in ("config.json", "adapter_config.json")):
        return
    if is_run(folder):
        problem = f"{setting} {name} is a run's folder, and not a model."
        if (folder / "final").is_dir():
            raise UserError(f"{problem} Give {folder / 'final'}.")
        raise UserError(f"{problem} The run has not finished; for its newest checkpoint: {export_command(folder)}")
    run = run_around(folder)
    if run and os.path.isfile(folder / "state.json"):
        command = export_command(run, "--from", str(folder))
        raise UserError(f"{setting} {name} is a checkpoint, and not a model. Export it first: {command}")
