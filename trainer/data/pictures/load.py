"""Loads a model's processor, as far as pictures need it."""

import copy
import inspect
import os
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoTokenizer, PretrainedConfig, PreTrainedTokenizerBase

from trainer.errors import UserError, first_line
from trainer.recipe import ModelConfig, require


def load_processor(
    settings: ModelConfig, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, ready: Any = None
) -> Any:
    """The model's or the ready one, around `tokenizer` and with `model.image_processor` applied."""
    changes = settings.image_processor or {}
    if ready is None:
        processor = _load(settings, config, tokenizer)
    else:
        processor = copy.copy(ready)
        processor.tokenizer = tokenizer
        processor.chat_template = tokenizer.chat_template
    require(
        hasattr(processor, "image_processor") and getattr(processor, "image_token", None),
        f"The model's {type(processor).__name__} has no image processor or image token. Choose another model.",
    )
    if changes:
        images = processor.image_processor
        known = {*images.to_dict(), *images.valid_kwargs.__annotations__}
        for name in changes.keys() - known:
            choices = ", ".join(sorted(images.to_dict()))
            raise UserError(f"model.image_processor has {name!r}, which this model's lacks. Choose from {choices}.")
        processor.image_processor = type(images).from_dict(images.to_dict() | changes)
    return processor


def processor_source(settings: ModelConfig, config: PretrainedConfig) -> tuple[str, str | None]:
    """The name and revision. An adapter's folder holds the tokenizer and processor that it was trained with."""
    folder = os.path.expanduser(settings.tokenizer or "")
    if folder and any(Path(folder).glob("*processor_config.json")):
        return folder, None
    return os.path.expanduser(config.name_or_path or settings.name or ""), settings.revision


def _load(settings: ModelConfig, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Any:
    name, revision = processor_source(settings, config)
    require(name, "A model that was built in code has no processor's files. Pass its processor as the tokenizer.")
    options = {"revision": revision, "trust_remote_code": settings.trust_remote_code}
    try:
        stated, _ = transformers.ProcessorMixin.get_processor_dict(name, revision=revision)
        kind = getattr(transformers, stated.get("processor_class") or "", None)
        kind = kind or transformers.PROCESSOR_MAPPING.get(type(config), None)
        if kind is None:
            return transformers.AutoProcessor.from_pretrained(name, chat_template=tokenizer.chat_template, **options)
        # Its other parts are left out: the one for videos would need torchvision.
        parts: dict[str, Any] = dict.fromkeys(kind.get_attributes())
        parts["tokenizer"] = tokenizer
        parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(name, **options)
        unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        # A template that has replaced the tokenizer's replaces the processor's too, as it will in the export.
        own_template = stated.get("chat_template") != tokenizer.chat_template
        if own_template and AutoTokenizer.from_pretrained(name, **options).chat_template != tokenizer.chat_template:
            stated["chat_template"] = tokenizer.chat_template
        return unchecked(**_accepted(kind, stated) | parts)
    except ImportError as error:
        problem = " ".join(str(error).split()).partition(". ")[0]
        raise UserError(f"The processor of {name} did not load: {problem}. Install that with pip.") from None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"The processor of {name} did not load ({first_line(error)}). Pictures need its preprocessor_config.json "
            "or processor_config.json, and the model's own tokenizer."
        ) from None


def _accepted(kind: type, stated: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(kind).parameters
    return {name: value for name, value in stated.items() if name in parameters}
