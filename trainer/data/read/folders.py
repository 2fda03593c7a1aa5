"""Which files of a folder or glob are data, and for which split."""

import glob
import itertools
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainer.data.read.files import DOCUMENT_KINDS, KINDS, kind_of
from trainer.data.store.tally import listing
from trainer.errors import UserError

_LISTED = 10
_HIDDEN = (".", "~$", "__MACOSX")  # ~$ marks a workbook that is open
_ABOUT_DATA = re.compile(r"_|(readme|licen[cs]e|dataset_infos?)\.", re.IGNORECASE)
_RUN_FILES = {"run.json", "recipe.yaml", "metrics.jsonl", "reference.json", "report.html"}
_RUN_FOLDERS = {"checkpoints", "final", "export"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|测试|验证|训练")
_SUFFIX = r"(set|data|dataset|split|file)?s?"
_TRAINING = re.compile(rf"train(ing)?{_SUFFIX}|训练")
_HELD_OUT = re.compile(
    rf"(test(ing|mini|[ab])?|dev(test|el|elopment)?|eval(uation)?|(mini)?val|valid(ate|ation)?|h[eo]ldout){_SUFFIX}"
    "|测试|验证"
)


@dataclass
class Selection:
    """Files by their path from the folder, or from the part of a glob before its first wildcard."""

    root: str
    names: list[str]
    notes: list[str] = field(default_factory=list)

    @property
    def paths(self) -> list[str]:
        return [os.path.join(self.root, name) for name in self.names]

    def leave_out(self, names: Collection[str], reason: str) -> None:
        if names:
            self.notes.append(f"left out, {reason}: {listing(sorted(names), _LISTED)}")
            self.names = sorted(set(self.names).difference(names))


def says(pattern: re.Pattern[str], name: str) -> bool:
    """Whether a word of the name matches, however the words are joined: test_data, TestData, testdata, held-out."""
    words = [word.lower() for word in _WORD.findall(name)]
    pairs = [first + second for first, second in itertools.pairwise(words) if second == "out"]
    return any(map(pattern.fullmatch, words + pairs))


def select_folder(folder: str, output_dir: str) -> Selection:
    """Its data files, of any split."""
    names = sorted(_walk(folder))
    selection = Selection(str(Path(folder)), [name for name in names if not _of_a_run(folder, name, output_dir)])
    other = {name for name in selection.names if kind_of(name) not in KINDS}
    about = {name for name in selection.names if any(map(_ABOUT_DATA.match, Path(name).parts))}
    selection.leave_out(other | about, "as no data")
    if not selection.names:
        raise UserError(f"{folder} holds no data file. Add files that end in one of {', '.join(KINDS)}.")
    if any(kind_of(name) not in DOCUMENT_KINDS for name in selection.names):
        documents = [name for name in selection.names if kind_of(name) in DOCUMENT_KINDS]
        notes = [name for name in documents if not _names_split(name)]
        selection.leave_out(notes, "as notes beside the data (name them in data.path to read them)")
    return selection


def select_glob(pattern: str, output_dir: str) -> Selection:
    root = pattern
    while glob.has_magic(root):
        root = os.path.dirname(root)
    matches = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    names = [os.path.relpath(path, root or ".") for path in matches]
    return Selection(root, [name for name in names if not _of_a_run(root, name, output_dir)])


def keep_training(selection: Selection, name: str, evaluated: Collection[str]) -> None:
    """Leaves out what is named as held out, unless a glob asks for that, and the real paths in `evaluated`."""
    asked_for = glob.has_magic(name) and says(_HELD_OUT, name.removeprefix(selection.root))
    held_out = [file for file in selection.names if says(_HELD_OUT, file) and not asked_for]
    if len(held_out) == len(selection.names):
        raise UserError(
            f"data.path {name} has only files that are named as test or validation data: {listing(held_out, _LISTED)}. "
            "To train on such a file, name it itself."
        )
    selection.leave_out(held_out, "as test or validation data")
    paths = dict(zip(selection.names, map(os.path.realpath, selection.paths), strict=True))
    shared = [file for file, path in paths.items() if path in evaluated]
    if len(shared) < len(paths):
        selection.leave_out(shared, "as data.eval_path names them")


def keep_evaluation(selection: Selection, also_trained: bool) -> None:
    """Where training data lies beside held-out files, only those are for evaluation."""
    others = [file for file in selection.names if not says(_HELD_OUT, file)]
    if len(others) < len(selection.names) and (also_trained or any(says(_TRAINING, file) for file in others)):
        selection.leave_out(others, "as training data")


def _names_split(name: str) -> bool:
    """Whether a file is called train.txt or the like, which training_notes.txt is not."""
    words = [word.lower() for word in _WORD.findall(Path(name).name.partition(".")[0]) if word.lower() != "data"]
    return bool(words) and all(_TRAINING.fullmatch(word) or _HELD_OUT.fullmatch(word) for word in words)


def _walk(folder: str) -> Iterator[str]:
    """Follows links to folders, but into none twice."""
    seen = {os.path.realpath(folder)}

    def unreadable(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.")

    for parent, folders, files in os.walk(folder, onerror=unreadable, followlinks=True):
        entered = []
        for name in sorted(folders, key=lambda name: (os.path.islink(os.path.join(parent, name)), name)):
            real = os.path.realpath(os.path.join(parent, name))
            if real not in seen and not name.startswith(_HIDDEN) and not Path(folder).resolve().is_relative_to(real):
                seen.add(real)
                entered.append(name)
        folders[:] = entered
        paths = (os.path.join(parent, name) for name in files if not name.startswith(_HIDDEN))
        # A broken link is kept, to be reported. A pipe is not, since reading it might never end.
        yield from (os.path.relpath(path, folder) for path in paths if os.path.isfile(path) or not os.path.exists(path))


def _of_a_run(root: str, name: str, output_dir: str) -> bool:
    """Whether the file is in a run's folder, so that a run inside the data's folder does not change its own data.

    Where the data's folder is the run's, only what runs write is left out.
    """
    path = Path(name)
    if path.parts[0] in _RUN_FILES | _RUN_FOLDERS and _holds_run(Path(root), output_dir):
        return True
    return any(_holds_run(Path(root, parent), output_dir) for parent in path.parents[:-1])


def _holds_run(folder: Path, output_dir: str) -> bool:
    started = (folder / "run.json").exists() and any((folder / name).exists() for name in (".lock", "recipe.yaml"))
    return started or folder.resolve() == Path(output_dir).expanduser().resolve()
