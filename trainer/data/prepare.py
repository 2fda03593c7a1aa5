"""From a recipe to its prepared data: read, render, fit, check and cache."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.console import printable
from trainer.data.build import DOCUMENTS, Builder, Built, PictureSources, Render, embedding_rows
from trainer.data.lengths import length_limit
from trainer.data.pictures.embedded import Embedded
from trainer.data.pictures.processor import Processor
from trainer.data.read.formats import WEIGHT_NAMES
from trainer.data.read.options import ReadOptions
from trainer.data.read.sources import Source, check_mapped_columns, find_sources
from trainer.data.schema import ANSWERS, Schema
from trainer.data.store.cache import cached, digest_of
from trainer.data.store.keys import code_fingerprint, schema_fingerprint, template_date, tokenizer_fingerprint
from trainer.data.store.samples import Samples
from trainer.data.store.tally import Counts, Tally, amount, listing
from trainer.errors import UserError
from trainer.recipe import Recipe

CLASSES_LISTED = 100


@dataclass(frozen=True)
class Data:
    """A run's samples, and what is known about them.

    Attributes:
        evals: By source name.
        max_length: `batch.max_length`, or else the longest sample.
        stop_tokens: The ids that end a trained turn.
        classes: For classification, the name of each class.
        digests: For each training source, a hash of its tokens, labels and extras.
        tallies: For each source, what was found, cut and left out.
        has_pictures: Whether any record has one.
    """

    train: Samples
    evals: dict[str, Samples]
    max_length: int
    stop_tokens: list[int]
    classes: list[str]
    digests: dict[str, str]
    tallies: list[Tally]
    has_pictures: bool

    @property
    def counts(self) -> Counts:
        """Of the training data."""
        parts = [tally.counts for tally in self.tallies if not tally.evaluation]
        return Counts(*(sum(getattr(part, entry.name) for part in parts) for entry in fields(Counts)))

    def class_counts(self) -> dict[str, int]:
        """The training records of each class."""
        if len(self.classes) < 2:
            return {}
        counts = np.bincount(self.train.class_numbers(), minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def duplicates(self) -> dict[str, int]:
        """For each evaluation source, its samples that are also in the training data."""
        return {name: int(np.isin(held.hashes, self.train.hashes).sum()) for name, held in self.evals.items()}

    def summary(self, most: int = 10) -> str:
        return "\n".join(map(printable, self._lines(most)))

    def _lines(self, most: int) -> Iterator[str]:
        duplicates = self.duplicates()
        for tally in self.tallies:
            yield from tally.lines(most)
            if tally.evaluation and duplicates[tally.name]:
                yield f"  also in the training data: {duplicates[tally.name]:,} of its samples"
        if len(self.classes) > 1 and len(self.train):
            counts = sorted(self.class_counts().items(), key=lambda item: -item[1])
            named = [f"{name} ({count:,})" for name, count in counts]
            yield f"{len(named):,} classes, with their training records: {listing(named, max(most, CLASSES_LISTED))}"
            if len(named) > max(most, CLASSES_LISTED):
                yield f"  the rarest has {amount(counts[-1][1], 'record')}"


def prepare(
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerBase,
    config: PretrainedConfig,
    schema: Schema = ANSWERS,
    *,
    render: Render | None = None,
    processor: Processor | None = None,
    decodes_pictures: bool = False,
    base_stop_tokens: Sequence[int] = (),
    train_dataset: Any = None,  # a `datasets.Dataset`; importing that takes a second
    eval_dataset: Any = None,
) -> Data:
    """Every rank calls this. One of them does the work, and none needs a process group.

    Args:
        config: The model's, for its context length and vocabulary size.
        render: Takes the place of the built-in rendering. Its results are never reused by a later run.
        processor: The model's, if it can see.
        decodes_pictures: `render` calls user code, which gets a dataset's images decoded and may read any column.
        base_stop_tokens: A training sample whose last turn ends on none of these also trains the first of them.

    With evaluation data alone, `train` is empty.
    """
    try:
        sources, held = find_sources(recipe, train_dataset, eval_dataset, decodes_pictures)
        return _prepare(recipe, tokenizer, config, schema, render, processor, base_stop_tokens, sources, held)
    except UserError as error:
        error.args = (printable(str(error)),)  # it quotes the names and contents of files
        raise


def _prepare(
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerBase,
    config: PretrainedConfig,
    schema: Schema,
    render: Render | None,
    processor: Processor | None,
    base_stop_tokens: Sequence[int],
    sources: list[Source],
    held: list[Source],
) -> Data:
    limit = length_limit(recipe, config)
    settings = _settings(recipe)
    date = template_date(tokenizer)
    tokenizer_key = tokenizer_fingerprint(tokenizer)
    schema_key = schema_fingerprint(schema)
    options = ReadOptions.of(recipe.data, schema.formats)
    contents = [source.fingerprint() for source in sources + held]
    reusable = render is None and None not in (tokenizer_key, schema_key, *contents)
    key = digest_of(
        [code_fingerprint(), type(schema).__qualname__, getattr(render, "__qualname__", None)],
        [tokenizer_key, schema_key, contents, settings, recipe.data.documents, date],
        [limit, embedding_rows(config, tokenizer), recipe.model.add_tokens, getattr(config, "id2label", None)],
        [getattr(config, "problem_type", None), processor and processor.placeholder],
        [recipe.data.ambiguous, recipe.data.image_root, recipe.model.image_background, base_stop_tokens],
        [[(source.name, source.files, source.notes) for source in group] for group in (sources, held)],
    )

    def write(folder: Path) -> None:
        builder = Builder(recipe, tokenizer, config, schema, render, processor, not reusable, base_stop_tokens)
        mapping = recipe.data.columns or {}
        if not sources:  # evaluation data is often unweighted where the training data was weighted
            mapping = {name: column for name, column in mapping.items() if name not in WEIGHT_NAMES}
        check_mapped_columns(sources + held, mapping, options)
        built = builder.build(folder, sources, held)
        if reusable and contents != [source.fingerprint() for source in sources + held]:
            raise UserError("A data file changed while it was being read. Run again once it is complete.")
        if date and reusable:
            # Such a template writes today's date, and a run must be able to resume tomorrow: so hash the inputs.
            cut = limit if any(tally.counts.cut_tokens for tally in built.tallies) else None
            samples = Samples(folder / "train")
            for part, tally in enumerate(built.tallies[: len(sources)]):
                if set(tally.formats) != {DOCUMENTS}:
                    inputs = digest_of(tokenizer_key, contents[part], settings, cut)
                    built.digests[part] = inputs + samples.extras_digest(part)
        (folder / "data.json").write_text(json.dumps(asdict(built)))

    def is_current(folder: Path) -> bool:
        pictures = _read_built(folder / "data.json").pictures
        return pictures is None or pictures.are_current(processor)

    embedded = Embedded(sources + held, options)
    with cached(key, reusable, write, is_current) as folder:
        built = _read_built(folder / "data.json")
        train = Samples(folder / "train", embedded)
        evaluated = [tally.name for tally in built.tallies if tally.evaluation]
        evals = {name: Samples(folder / f"eval{number}", embedded) for number, name in enumerate(evaluated)}
    longest = max(int(samples.lengths.max(initial=1)) for samples in (train, *evals.values()))
    return Data(
        train=train,
        evals=evals,
        max_length=recipe.batch.max_length or longest,
        stop_tokens=built.stop_tokens,
        classes=built.classes,
        digests={source.name: digest for source, digest in zip(sources, built.digests, strict=True)},
        tallies=built.tallies,
        has_pictures=built.pictures is not None,
    )


def _settings(recipe: Recipe) -> list[Any]:
    """Those that decide the samples. Stored runs have hashed this, so a new setting appears only once it is set."""
    data = asdict(replace(recipe.data, path=None, eval_path=None, weights=None, chat_template=None))
    del data["documents"], data["ambiguous"], data["image_root"], data["train_base_stop"]
    if not recipe.data.eval_fraction or recipe.data.eval_duplicates == "independent":
        del data["eval_duplicates"]
    for name in ("system", "header"):
        if data[name] is None:
            del data[name]
    seed = recipe.seed if recipe.data.eval_fraction else None
    return [data, [recipe.task, recipe.batch.overlong, recipe.batch.mode == "blocks", seed]]


def _read_built(path: Path) -> Built:
    stored = json.loads(path.read_text())
    tallies = [Tally(**tally | {"counts": Counts(**tally["counts"])}) for tally in stored["tallies"]]
    pictures = stored["pictures"] and PictureSources(**stored["pictures"])
    return Built(**stored | {"tallies": tallies, "pictures": pictures})
