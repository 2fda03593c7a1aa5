"""Whether a command continues the run in its folder, or would mix two runs."""

import json
import uuid
from dataclasses import asdict
from pathlib import Path

import numpy as np

from trainer.checkpoint.fingerprint import (
    compute_model_fingerprint,
    source_fingerprint,
    weights_fingerprint,
    with_adapter,
)
from trainer.data.store.cache import digest_of
from trainer.recipe import ModelConfig
from trainer.run.hook_code import compute_hook_fingerprint
from trainer.state import History, Job, lower_is_better

# A setting that is in none of these groups may not change.
FREE = (
    *("output_dir", "parallel.", "checkpoint.", "log.", "train.eval_every", "train.patience", "data.eval_path"),
    "train.best_by",
    *("model.precision", "model.activation_checkpointing", "model.compile", "model.memory_limit_gib"),
    *("model.picture_cache_gib", "model.cuda_graphs", "model.use_export_settings", "trainer_class"),
    *("model.trust_remote_code", "batch.tokens_per_device", "batch.pad_to_multiple_of", "batch.share_prefixes"),
)
ANSWERS = ("generate.", "train.score")  # free unless the run trains on its own answers
# These are judged by their effect, so that files may move.
MODEL = ("model.name", "model.revision")
TEACHER = ("distill.teacher",)
DATA = (
    *("data.path", "data.eval_fraction", "data.columns", "data.encoding", "data.chat_template", "data.train_on"),
    *("data.bad_records", "data.system", "data.documents", "data.header"),
    *("data.eval_duplicates", "data.ambiguous", "data.image_root"),
    *("model.tokenizer", "batch.mode", "batch.max_length", "batch.overlong"),
)
LENGTH = ("train.epochs", "train.max_steps")
NO_EVALUATION = digest_of([])


def describe(job: Job) -> History:
    """The history of a run that starts now."""
    if job.ready_model is not None:
        model = weights_fingerprint(job.ready_model)
    elif job.adapter:
        model = with_adapter(source_fingerprint(job.config.name_or_path, job.adapter.revision), job.adapter.folder)
    else:
        model = source_fingerprint(job.config.name_or_path, job.recipe.model.revision)
    teacher = ModelConfig(job.recipe.distill.teacher, trust_remote_code=job.recipe.model.trust_remote_code)
    data = job.data
    held = [held.digest(int(part), data.classes) for held in data.evals.values() for part in np.unique(held.parts)]
    return History(
        id=uuid.uuid4().hex[:12],
        recipe=json.loads(json.dumps(asdict(job.recipe))),
        model=model,
        data=data.digests,
        eval_data=digest_of(held + job.scoring if held else []),
        steps=job.order.steps,
        best_by=job.best_by,
        lower_is_better=lower_is_better(job.task, job.best_by),
        trains_on_answers=job.trains_on_answers,
        teacher=compute_model_fingerprint(teacher) if teacher.name else None,
        hook_code=compute_hook_fingerprint(job.hooks),
        scorer_version=job.scorer_version,
        extensions=[],
        zero_gradient_steps=0,
    )


def differences(old: History, new: History) -> list[str]:
    """What forbids `new` to continue `old`."""
    before = old.settings
    after = new.settings
    free = FREE if new.trains_on_answers else FREE + ANSWERS
    lines = {}
    for name in before | after:
        if before.get(name) == after.get(name) or name.startswith(free):
            continue
        # A setting that only one version of packtune knows is no change, unless it is one that is off by default.
        in_both = name in before and name in after
        turned_on = name in ("model.freeze", "model.train_towers") and after.get(name)
        if in_both or turned_on or name.startswith(("model.lora.", "model.image_processor.", *DATA)):
            lines[name] = f"{name} was {before.get(name)!r}, and is now {after.get(name)!r}"

    def among(group: tuple[str, ...]) -> list[str]:
        return [line for name, line in lines.items() if name.startswith(group)]

    found = [line for name, line in lines.items() if not name.startswith(MODEL + TEACHER + DATA + LENGTH)]
    if old.teacher is None:
        found += among(TEACHER)
    elif old.teacher != new.teacher:
        found += [*among(TEACHER), f"the teacher had {old.teacher}, and now has {new.teacher}"]
    if old.model != new.model:
        found += [*among(MODEL), f"the starting model had {old.model}, and now has {new.model}"]
    if list(old.data.values()) != list(new.data.values()):
        changed = [name for name, digest in new.data.items() if old.data.get(name) != digest]
        found += [*among(DATA), f"the training data gives other samples: {', '.join(changed or new.data)}"]
        maybe_text = any(".txt" in name or not Path(name).suffix for name in changed)
        if "data.documents" not in before and maybe_text:
            found.append("if this run read each line of a .txt file as a document, add --data.documents line")
    if new.steps < old.steps and (among(LENGTH) or not found):
        found += [*among(LENGTH), f"the run had {old.steps:,} steps and would have {new.steps:,}; it can only grow"]
    return found
