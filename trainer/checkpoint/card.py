"""An export's model card. It gets published, so it holds no path and no data."""

import re
from pathlib import Path

import yaml

from trainer.checkpoint.blueprint import Blueprint
from trainer.checkpoint.fingerprint import without_adapter
from trainer.model.heads import Head
from trainer.report.progress import evaluation
from trainer.state import History

CARD = "README.md"
LOAD_ADAPTER = """from peft import AutoPeftModelForCausalLM
from transformers import GenerationConfig

model = AutoPeftModelForCausalLM.from_pretrained(folder)
model.generation_config = GenerationConfig.from_pretrained(folder)  # the trained stop tokens"""
LOAD_SEEING_ADAPTER = """from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

base = AutoModelForImageTextToText.from_pretrained(PeftConfig.from_pretrained(folder).base_model_name_or_path)
model = PeftModel.from_pretrained(base, folder)
model.generation_config = GenerationConfig.from_pretrained(folder)  # the trained stop tokens
processor = AutoProcessor.from_pretrained(folder)"""


def model_card(
    blueprint: Blueprint, history: History, head: Head, is_adapter: bool, has_scores: bool, note: str
) -> str:
    """`has_scores` says that the written model is known to score as the trained one did."""
    pipeline = "image-text-to-text" if blueprint.sees else head.pipeline
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": pipeline,
        "tags": ["packtune"],
    }
    base = Path(blueprint.base).name
    if blueprint.revision:
        header["base_model"] = blueprint.base
        base = blueprint.base
    base = re.sub(r"[^\w./-]", "_", base) or "a model"
    start = "" if without_adapter(history.model) == history.model else ", starting from an earlier adapter"
    paragraphs = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {'An adapter for' if is_adapter else 'A fine-tune of'} {base}",
        f"Trained with packtune for {history.step:,} steps ({history.tokens.get('real', 0):,} tokens){start}.",
    ]
    scores = {name: value for name, value in history.scores.items() if "/" not in name}  # the others name files
    if scores and has_scores:
        paragraphs.append(
            f"    Evaluation: {' '.join(evaluation(scores).split())}"
        )  # a line break would end the code block
    if note:
        paragraphs.append(note)
    load = f'from transformers import pipeline\n\nmodel = pipeline("{pipeline}", folder)'
    if is_adapter and head.predicts_next:
        load = LOAD_SEEING_ADAPTER if blueprint.sees else LOAD_ADAPTER
    settings = {key: history.recipe[key] for key in ("seed", "task", "batch", "optim", "train")}
    if best_by := settings["train"].get("best_by"):  # the part after a slash is the path of an evaluation file
        settings["train"] = settings["train"] | {"best_by": best_by.partition("/")[0]}
    settings_text = yaml.safe_dump(settings, default_flow_style=None, sort_keys=False)
    fence = "```" + max(re.findall("`+", settings_text), key=len, default="")
    paragraphs.append(f"```python\n{load}\n```")
    paragraphs.append(f"{fence}yaml\n{settings_text}{fence}")
    return "\n\n".join(paragraphs) + "\n"
