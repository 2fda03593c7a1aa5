"""`export`: any checkpoint as a Hugging Face folder or PEFT adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedModel

from trainer.checkpoint.adapter_merge import write_merged_adapter
from trainer.checkpoint.blueprint import Blueprint
from trainer.checkpoint.export import Export
from trainer.checkpoint.fingerprint import with_adapter, without_adapter
from trainer.checkpoint.format import SUMS, Checkpoint, folder_of, newest_whole, saved_steps
from trainer.commands.folders import export_command, is_run, run_around
from trainer.console import say
from trainer.errors import UserError
from trainer.files import remove_partial_outputs, staged
from trainer.loop import Trainer
from trainer.model.adapter import SavedAdapter
from trainer.parallel.mesh import connect
from trainer.recipe import ModelConfig, Recipe, require
from trainer.run.lock import lock_output

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MODEL_FILES = (".gguf", ".safetensors", ".onnx", ".bin", ".pt", ".pth")


def export(
    recipe: Recipe, kind: type[Trainer] | None, source: str | None, to: str | None, merge: bool, dtype: str | None
) -> None:
    """`kind` is a recipe file's trainer class. Only a merge needs it, and only if it builds its own model."""
    run = Path(recipe.output_dir).expanduser()
    flags = ["--merge"] if merge else []  # for a command that an error suggests
    adapter = SavedAdapter.named(recipe.model.name, recipe.model.revision)  # a later stage names the one before
    weight_dtype = DTYPES[dtype] if dtype else None
    has_checkpoints = (run / "checkpoints").is_dir() or bool(source and Path(source).expanduser().is_dir())
    names_run = bool(source) or recipe.output_dir != Recipe.output_dir
    if merge and adapter and not (names_run or run_around(adapter.folder) or _is_continued_in(run, adapter, recipe)):
        return _merge_adapter(adapter, recipe, to, weight_dtype)
    if not has_checkpoints:
        _point_to_run(run, recipe.model.name, flags)
    checkpoint = _find(run / "checkpoints", source)
    blueprint = Blueprint.stored_in(checkpoint)
    target = Path(to).expanduser() if to else checkpoint.folder.resolve().parents[1] / "export"
    require(blueprint.adapter or not merge, f"{checkpoint.folder} holds a whole model and no adapter; drop --merge.")

    if adapter:
        _require_same_run(adapter, checkpoint, recipe, flags)
    settings = adapter.base(recipe.model) if adapter else recipe.model
    build = partial(_build, recipe, kind, blueprint) if kind and blueprint.own_build else None
    with _stage_export(target) as folder:
        Export(checkpoint, settings, connect().device, build).write(folder, merge, weight_dtype)
    say(f"Wrote step {checkpoint.history.step:,} to {target}.")


def _merge_adapter(adapter: SavedAdapter, recipe: Recipe, to: str | None, dtype: torch.dtype | None) -> None:
    if not to:
        raise UserError(f"Give --to, the directory in which to write the merge of {recipe.model.name}.")
    trainer = Trainer(Recipe(model=replace(recipe.model, lora=None, use_export_settings=False)))
    with _stage_export(Path(to).expanduser()) as directory:
        write_merged_adapter(adapter, recipe.model, trainer.config, trainer.tokenizer, directory, dtype)
    say(f"Merged {recipe.model.name} into {trainer.config.name_or_path}, and wrote {to}.")


@contextmanager
def _stage_export(target: Path) -> Iterator[Path]:
    """Yields the temporary directory that becomes `target`."""
    if target.suffix.lower() in MODEL_FILES and not target.is_dir():
        problem = f"--to {target} names a file, but export writes a Hugging Face folder"
        raise UserError(f"{problem}. Name a folder; docs/serving.md has the steps from there to GGUF.")
    require(_is_free(target), f"{target} already exists. Remove it, or name another folder with --to.")
    target = target.resolve()
    with lock_output(target):
        remove_partial_outputs(target)
        with staged(target) as directory:
            yield directory


def _point_to_run(output_dir: Path, model_name: str | None, flags: list[str]) -> None:
    """Other commands take a run's model, so that is what gets named here too."""
    named = [output_dir]
    if model_name and output_dir == Path(Recipe.output_dir):
        named.append(Path(model_name).expanduser())
    for path in named:
        run = path if is_run(path) else run_around(path)
        if run:
            raise UserError(f"export takes the folder of a run as output_dir: {export_command(run, *flags)}")


def _is_continued_in(run: Path, adapter: SavedAdapter, recipe: Recipe) -> bool:
    """Whether the run in `run` started from the adapter."""
    checkpoint = newest_whole(run / "checkpoints")
    return checkpoint is not None and _started_from(checkpoint, adapter, recipe)


def _started_from(checkpoint: Checkpoint, adapter: SavedAdapter, recipe: Recipe) -> bool:
    history = checkpoint.history
    same_name = history.recipe["model"]["name"] == recipe.model.name
    return same_name or with_adapter(without_adapter(history.model), adapter.folder) == history.model


def _require_same_run(adapter: SavedAdapter, checkpoint: Checkpoint, recipe: Recipe, flags: list[str]) -> None:
    """Only the adapter's base is used. If it is meant as the thing to export, the wrong one would be written."""
    run = checkpoint.folder.resolve().parents[1]
    if _started_from(checkpoint, adapter, recipe) or adapter.folder.resolve().is_relative_to(run):
        return
    problem = f"export writes the run in {run}, which has nothing to do with the adapter in {adapter.folder}."
    if other := run_around(adapter.folder):
        raise UserError(f"{problem} For that one: {export_command(other, *flags)}")
    raise UserError(f"{problem} Drop model.name.")


def _is_free(target: Path) -> bool:
    """A fresh clone or disk counts as empty."""
    if not target.is_dir():
        return not target.exists()
    return all(path.name.startswith(".") or path.name == "lost+found" for path in target.iterdir())


def _build(recipe: Recipe, kind: type[Trainer], blueprint: Blueprint, source: ModelConfig) -> PreTrainedModel:
    """The subclass's model, in the run's precision and without its adapters."""
    precision: Any = next(name for name, dtype in DTYPES.items() if dtype == getattr(torch, blueprint.compute_dtype))
    settings = replace(recipe.model, name=source.name, revision=source.revision, quantize=None, precision=precision)
    trainer = kind(replace(recipe, model=settings))
    vars(trainer)["data"] = SimpleNamespace(classes=blueprint.classes, stop_tokens=blueprint.stop_tokens)
    model = trainer.build_model()
    return (model.unload() if hasattr(model, "peft_config") else model).cpu()


def _find(root: Path, source: str | None) -> Checkpoint:
    if not source:
        newest = _newest(root)
        best_step = newest.history.best_final_step  # after early stopping, the default is the step in final/
        return _find(root, str(best_step)) if best_step else newest
    if source == "best":
        best = _newest(root).history.best
        if best is None:
            raise UserError("--from best needs an evaluation, and this run has had none. Drop it to export the newest.")
        folder = _of_step(root, best.step)
    elif source.isdecimal():
        folder = _of_step(root, int(source))
    else:
        folder = Path(source).expanduser()
        require((folder / SUMS).exists(), f"--from {source} is no checkpoint; give its folder, its step, or best.")
    damage = Checkpoint(folder).damage()
    require(not damage, f"{folder} is damaged: {damage}. Choose another with --from.")
    return Checkpoint(folder)


def _newest(root: Path) -> Checkpoint:
    newest = newest_whole(root)
    if newest is None:
        raise UserError(f"{root} holds no whole checkpoint. Give --output_dir the folder of a run.")
    return newest


def _of_step(root: Path, step: int) -> Path:
    steps = saved_steps(root)
    kept = f"--from can be {', '.join(map(str, steps))}" if steps else "give --output_dir the folder of a run"
    require(step in steps, f"{root} has no checkpoint of step {step}; {kept}.")
    return folder_of(root, step)
