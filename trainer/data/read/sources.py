"""An entry of `data.path` (a file, folder, glob or Hub data set), or a ready data set, as a stream of records."""

import copy
import hashlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.read.arrow import parquet_class_names, read_rows
from trainer.data.read.files import KINDS, kind_of, read_file
from trainer.data.read.folders import Selection, keep_evaluation, keep_training, select_folder, select_glob
from trainer.data.read.nested import has_column, list_columns
from trainer.data.read.options import ReadOptions
from trainer.data.read.records import Place, quote
from trainer.errors import UserError, first_line
from trainer.recipe import Recipe

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?::(?P<subset>[^@]+))?(?:@(?P<split>.+))?")
_HASHED_ROWS = 10_000  # at a time

# Of the file whose record is being rendered. It reaches the renderer even through a user's `render`.
DATA_FOLDER = ContextVar("data_folder", default="")


@dataclass
class Source:
    name: str
    files: list[str] = field(default_factory=list)
    dataset: Any = None  # a `datasets.Dataset`; importing that takes a second
    notes: list[str] = field(default_factory=list)
    has_custom_render: bool = False  # so any column may be used, and a dataset yields images instead of their bytes
    train_sources: list["Source"] = field(default_factory=list, repr=False, compare=False)  # the run's, in order
    record_hashes: np.ndarray | None = field(default=None, init=False, repr=False, compare=False)
    _class_names: dict[str, list[str]] = field(default_factory=dict, init=False)

    def rows(self, options: ReadOptions) -> Iterator[tuple[Place, Any]]:
        if isinstance(self.dataset, list):
            yield from ((Place(self.name, number), row) for number, row in enumerate(self.dataset, 1))
        elif self.dataset is not None:
            dataset = self.plain_dataset()
            schema = getattr(getattr(dataset, "features", None), "arrow_schema", None)
            yield from ((Place(self.name, number), row) for number, row in read_rows(lambda: dataset, schema, options))
        for path in self.files:
            folder = os.path.dirname(path)
            try:
                for line, record in read_file(path, options):
                    DATA_FOLDER.set(folder)
                    yield Place(path, line), record
            finally:
                DATA_FOLDER.set("")

    @property
    def _is_made_by_code(self) -> bool:
        return getattr(self.dataset, "format", {"type": "custom"})["type"] == "custom"

    def plain_dataset(self) -> Any:
        """Whose rows are Python's own values, unless a user's code makes them."""
        if self._is_made_by_code:
            return self.dataset
        # Both copy the features, and not the rows.
        dataset = self.dataset.with_format(None) if self.dataset.format["type"] else copy.deepcopy(self.dataset)
        if not self.has_custom_render:
            _leave_encoded(dataset.info.features)
        return dataset

    def fingerprint(self) -> str | None:
        """A hash of the content, or None where the records come from code."""
        digest = hashlib.sha256()
        if self.dataset is not None:
            if self._is_made_by_code:
                return None
            digest.update(repr(self.dataset.features).encode())
            for table in self.dataset.with_format("arrow").iter(_HASHED_ROWS):
                for batch in table.to_batches():
                    digest.update(batch.serialize())
        for path in self.files:
            try:
                with open(path, "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise UserError(f"{path} cannot be read ({error.strerror}). Check that it is there to read.") from None
        return digest.hexdigest()

    def class_names(self, column: str) -> list[str]:
        """The names that `datasets` keeps for the integers in a column, if any."""
        if column not in self._class_names:
            feature = (getattr(self.dataset, "features", None) or {}).get(column)
            names = getattr(getattr(feature, "feature", feature), "names", [])  # a list's are its element's
            if self.files and kind_of(self.files[0]) == ".parquet":
                names = parquet_class_names(self.files[0], column)
            self._class_names[column] = names
        return self._class_names[column]


def _leave_encoded(feature: Any) -> None:
    from datasets import Image

    if isinstance(feature, Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_encoded(inner)
    elif hasattr(feature, "feature"):  # a list
        _leave_encoded(feature.feature)


def find_sources(
    recipe: Recipe, train_dataset: Any, eval_dataset: Any, decodes_pictures: bool = False
) -> tuple[list[Source], list[Source]]:
    """For training, and for evaluation. A ready data set takes the place of the paths."""
    data = recipe.data
    if isinstance(train_dataset, dict):
        splits = quote(list(train_dataset))
        raise UserError(f"train_dataset has the splits {splits}. Pass one, such as dataset['train'].")
    for setting, paths in (("data.path", data.paths), ("data.eval_path", data.eval_paths)):
        if len(set(paths)) < len(paths):
            raise UserError(f"{setting} has an entry twice. List each once; data.weights repeats training data.")
    if train_dataset is None:
        sources = [find_source(name, recipe, evaluation=False) for name in data.paths]
    else:
        sources = [Source("train_dataset", dataset=train_dataset)]
    if eval_dataset is None:
        held = [find_source(name, recipe, evaluation=True) for name in data.eval_paths]
    elif isinstance(eval_dataset, dict):
        held = [Source(str(name), dataset=split) for name, split in eval_dataset.items()]
    else:
        held = [Source("eval_dataset", dataset=eval_dataset)]
    if not sources and not held:
        raise UserError("There is no data to train on. Give --data.path a file, folder, glob or Hub data set.")
    if held and data.eval_fraction:
        raise UserError("Pass eval_dataset or set data.eval_fraction, not both.")
    for source in sources + held:
        source.has_custom_render = decodes_pictures
        source.train_sources = sources
    return sources, held


def check_mapped_columns(sources: list[Source], mapping: dict[str, str], options: ReadOptions) -> None:
    """Raises UserError if no record has a column that `mapping` names. It stops reading once all have occurred."""
    missing = {name: column for name, column in mapping.items() if column}
    if not missing or options.accept_ambiguous or any(source.has_custom_render for source in sources):
        return
    first_row = None
    for source in sources:
        for location, record in source.rows(options):
            if isinstance(record, dict):
                first_row = first_row or (location, record)
                missing = {name: column for name, column in missing.items() if not has_column(record, column)}
                if not missing:
                    return
    if first_row:
        name, column = next(iter(missing.items()))
        raise UserError(
            f"{first_row[0]}: data.columns names {quote(column)} for {name}, but no record has that column. "
            f"The columns are {quote(list_columns(first_row[1]))}. Correct data.columns."
        )


def find_source(name: str, recipe: Recipe, evaluation: bool) -> Source:
    setting = "data.eval_path" if evaluation else "data.path"
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        return Source(name, [path])
    if Path(path, "dataset_dict.json").exists() or Path(path, "state.json").exists():
        from datasets import load_from_disk

        return _split_of(name, load_from_disk(path), evaluation)
    if os.path.isdir(path):
        return _files_of(name, select_folder(path, recipe.output_dir), recipe, evaluation)
    if os.path.exists(path):
        raise UserError(f"{setting} {name} is a pipe or a device, which cannot be read twice. Save it to a file.")
    if (selection := select_glob(path, recipe.output_dir)).names:
        return _files_of(name, selection, recipe, evaluation)
    hub = _HUB_NAME.fullmatch(name)
    if not hub or kind_of(name) in KINDS or os.path.isdir(name.partition("/")[0]):
        raise UserError(f"{setting}: {quote(name)} matches no file (from {os.getcwd()}). Check the path.")
    from datasets import load_dataset
    from datasets.exceptions import DatasetsError
    from datasets.table import CastError

    try:
        loaded = load_dataset(hub["repository"], hub["subset"], split=hub["split"])
    except (OSError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        hint = "Check the path, or write owner/name[:subset][@split]."
        if "gated dataset" in reason:
            hint = "Request access on its Hub page, then run `hf auth login`."
        raise UserError(
            f"{setting}: {name} is no file here, and did not load from the Hub ({reason}). {hint}"
        ) from None
    except DatasetsError as error:
        cause = error.__cause__ or error.__context__ or error
        reason = f"in one file, {cause.details()}" if isinstance(cause, CastError) else first_line(cause)
        raise UserError(
            f"{setting}: the files of {name} do not load as one table ({reason}). Download them with "
            f"`hf download --repo-type dataset {hub['repository']} --local-dir DIRECTORY`, and give that directory."
        ) from None
    return _split_of(name, loaded, evaluation)


def _files_of(name: str, selection: Selection, recipe: Recipe, evaluation: bool) -> Source:
    if evaluation:
        keep_evaluation(selection, also_trained=_real(name) in map(_real, recipe.data.paths))
    else:
        keep_training(selection, os.path.expanduser(name), set(map(_real, recipe.data.eval_paths)))
    return Source(name, selection.paths, notes=selection.notes)


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _split_of(name: str, loaded: Any, evaluation: bool) -> Source:
    if not isinstance(loaded, dict):
        return Source(name, dataset=loaded)
    for split in ("validation", "dev", "test") if evaluation else ("train",):
        if split in loaded:
            return Source(name, dataset=loaded[split], notes=[f"read the split {split!r}"])
    raise UserError(f"{name} has the splits {quote(list(loaded))}. Name one: NAME@SPLIT, or FOLDER/SPLIT on disk.")
