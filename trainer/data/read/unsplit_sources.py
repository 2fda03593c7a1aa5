"""Sources for inference, where a file named as test or validation data is input like any other."""

import json
import os
from dataclasses import replace
from pathlib import Path

from trainer.data.read.folders import select_folder, select_glob
from trainer.data.read.sources import Source, find_sources
from trainer.recipe import Recipe


def find_unsplit_sources(recipe: Recipe, has_custom_render: bool = False) -> list[Source]:
    """Returns a source for each file or saved split under `data.path`."""
    paths: list[str] = []
    warnings: list[str] = []
    for name in recipe.data.paths:
        path = Path(name).expanduser()
        if (path / "dataset_dict.json").is_file():
            paths += [str(path / split) for split in json.loads((path / "dataset_dict.json").read_bytes())["splits"]]
        elif os.path.exists(path) and (not path.is_dir() or (path / "state.json").exists()):
            paths.append(name)
        else:
            selection = (select_folder if path.is_dir() else select_glob)(str(path), recipe.output_dir)
            paths += selection.paths or [name]  # a Hub dataset matches no file
            warnings += selection.notes
    if not paths:
        return []
    data = replace(recipe.data, path=tuple(paths), weights=None, eval_path=None)
    sources, _ = find_sources(replace(recipe, data=data), None, None, has_custom_render)
    sources[0].notes += warnings
    return sources
