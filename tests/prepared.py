"""Prepares small data for the data tests, and reads samples back as text."""

import itertools
import json

import tiny
from transformers import LlamaConfig

from trainer.data.prepare import prepare
from trainer.data.render.renderer import Renderer
from trainer.recipe import BatchConfig, DataConfig, Recipe
from trainer.tasks import find_task

END, EOS = "<|im_end|>", "<|endoftext|>"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def chatml(*turns):
    """From alternating roles and contents."""
    return "".join(f"<|im_start|>{role}\n{text}{END}\n" for role, text in zip(turns[::2], turns[1::2], strict=True))


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def recipe(task="sft", seed=0, **settings):
    batch = {name: settings.pop(name) for name in list(settings) if name in BatchConfig.__dataclass_fields__}
    return Recipe(task=task, seed=seed, data=DataConfig(**settings), batch=BatchConfig(**batch))


def schema_of(task):
    return find_task(task).schema


def config(context=512):
    return LlamaConfig(vocab_size=tiny.VOCABULARY, max_position_embeddings=context)


def prepared(path=None, tokenizer=None, model=None, render=None, train_dataset=None, eval_dataset=None, **settings):
    given = {"render": render, "train_dataset": train_dataset, "eval_dataset": eval_dataset}
    schema = settings.pop("schema", None) or schema_of(settings.get("task", "sft"))
    return prepare(recipe(path=path, **settings), tokenizer or tiny.tokenizer(), model or config(), schema, **given)


def shown(samples, tokenizer=None):
    """Each sample as (its text, its runs of targets)."""
    tokenizer = tokenizer or tiny.tokenizer()
    result = []
    for sample in samples:
        runs = itertools.groupby(sample.labels.tolist()[1:], lambda label: label != -100)
        trained = [tokenizer.decode(list(run)) for target, run in runs if target]
        result.append((tokenizer.decode(sample.input_ids.tolist()), trained))
    return result


def rendered(record, tokenizer=None, **settings):
    tokenizer = tokenizer or tiny.tokenizer()
    return shown(Renderer(recipe(**settings), tokenizer, schema_of(settings.get("task", "sft")))(record), tokenizer)
