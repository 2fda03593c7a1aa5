"""A model's config and tokenizer, loaded without its weights. A thin layer over transformers."""

import os
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import GatedRepoError
from transformers import (
    CONFIG_MAPPING,
    AddedToken,
    AutoConfig,
    AutoTokenizer,
    BertConfig,
    BertTokenizer,
    PretrainedConfig,
    PreTrainedTokenizerBase,
)

from trainer.data.pictures.load import processor_source
from trainer.data.pictures.processor import placeholder_of
from trainer.data.render.named_templates import TEMPLATES, named_template
from trainer.data.render.template import Template
from trainer.data.schema import ANSWERS, Schema
from trainer.errors import UserError, first_line
from trainer.recipe import ModelConfig, Recipe

# Lower-cased BERT tokenizers with a limit of 512, and the Hub repository of each that has one.
TINYBERT = {
    "tinybert-4l-312d": "huawei-noah/TinyBERT_General_4L_312D",
    "tinybert-6l-768d": "huawei-noah/TinyBERT_General_6L_768D",
    "tinybert-4l-312d-v2": None,
    "tinybert-6l-768d-v2": None,
    "tinybert-4l-312d-zh": "huawei-noah/TinyBERT_4L_zh",
    "tinybert-6l-768d-zh": "huawei-noah/TinyBERT_6L_zh",
}

_registered: dict[str, type[PreTrainedTokenizerBase]] = {}  # model_type -> tokenizer class


def model_path(model: ModelConfig) -> str:
    """What to hand to `from_pretrained`: the model's name, or the repository that a preset stands for."""
    if not model.name:
        raise UserError("There is no model to train. Give --model.name a Hugging Face model name or a folder.")
    if model.name not in TINYBERT or os.path.isdir(model.name):
        return os.path.expanduser(model.name)
    if repository := TINYBERT[model.name]:
        return repository
    raise UserError(
        f"{model.name} has no weights on the Hub. Give model.name a folder with its weights and vocab.txt, "
        f"and set model.tokenizer to {model.name}."
    )


def load_config(model: ModelConfig) -> PretrainedConfig:
    name = model_path(model)
    if name.startswith((".", "/")) and not Path(name, "config.json").is_file():
        raise UserError(f"model.name: {name} is no folder with a config.json. Check the path.")
    try:
        stated, _ = PretrainedConfig.get_config_dict(name, revision=model.revision)
        # TinyBERT's configs are older than `model_type`. Only BERT's family has token types.
        if "model_type" not in stated and "type_vocab_size" in stated:
            return BertConfig.from_dict(stated, name_or_path=name)
        return AutoConfig.from_pretrained(name, revision=model.revision, trust_remote_code=model.trust_remote_code)
    except (OSError, ValueError) as error:
        raise _not_loaded("model.name", name, error) from None


def load_tokenizer(
    recipe: Recipe, ready: PreTrainedTokenizerBase | None = None, schema: Schema = ANSWERS
) -> PreTrainedTokenizerBase:
    """The recipe's tokenizer, or the ready one, with the recipe's new tokens and a chat template."""
    tokenizer = _load(recipe.model) if ready is None else ready
    choice = recipe.data.chat_template
    if ready is None and schema.uses_chat_template and not (choice or tokenizer.chat_template):
        tokenizer.chat_template = _processor_template(recipe.model)
    if choice and choice not in TEMPLATES:
        try:
            tokenizer.chat_template = Path(choice).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            cure = f"Give a UTF-8 file, or one of {', '.join(TEMPLATES)}."
            raise UserError(f"data.chat_template cannot be read ({error}). {cure}") from None
    elif schema.uses_chat_template and (choice or not tokenizer.chat_template):
        tokenizer.chat_template = named_template(choice or "plain", tokenizer)
    if recipe.model.add_tokens:
        _add_tokens(tokenizer, tuple(recipe.model.add_tokens))
    return tokenizer


def register_tokenizer(config_class: type, tokenizer_class: type | None = None) -> None:
    """Makes recipes and `AutoTokenizer` use your tokenizer class, fast or pure-Python, for models of your config."""
    if not (isinstance(config_class, type) and issubclass(config_class, PretrainedConfig)):
        raise UserError(f"register_tokenizer takes a subclass of PreTrainedConfig first, not {config_class!r}.")
    if not (isinstance(tokenizer_class, type) and issubclass(tokenizer_class, PreTrainedTokenizerBase)):
        raise UserError(
            f"register_tokenizer takes a tokenizer class second, not {tokenizer_class!r}. "
            "Subclass PreTrainedTokenizerFast or PreTrainedTokenizer."
        )
    kind = config_class.model_type  # type: ignore[attr-defined]
    if not kind or (kind in CONFIG_MAPPING and _built_in(CONFIG_MAPPING[kind])):
        raise UserError(
            f"{config_class.__name__} has the model_type {kind!r}, which is built into transformers. "
            "Subclass it with a model_type of your own, or pass a ready tokenizer to Trainer."
        )
    name = tokenizer_class.__name__
    if not _built_in(tokenizer_class) and hasattr(transformers, name):
        raise UserError(f"transformers has its own {name}, which yours would replace for every model. Rename yours.")
    AutoConfig.register(kind, config_class, exist_ok=True)
    AutoTokenizer.register(config_class, tokenizer_class, exist_ok=True)
    _registered[kind] = tokenizer_class


def _processor_template(model: ModelConfig) -> str | None:
    """Some multimodal models keep their only template in a file of their processor's."""
    if not model.name or placeholder_of(config := load_config(model)) is None:
        return None
    name, revision = processor_source(model, config)
    return transformers.ProcessorMixin.get_processor_dict(name, revision=revision)[0].get("chat_template")


def _built_in(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")


def _add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: tuple[str, ...]) -> None:
    """Those that the template uses to open or close turns become special. Words follow the tokenizer's casing."""
    if not all(token.strip() for token in tokens):
        raise UserError("model.add_tokens has an empty token. Remove it.")
    known = tokenizer.get_vocab()
    template = Template(tokenizer) if tokenizer.chat_template else None
    for token in tokens:
        if token not in known:
            special = template is not None and template.is_control(token)
            tokenizer.add_tokens(AddedToken(token, special=special, normalized=token[0].isalnum() and not special))


def _not_loaded(setting: str, name: str, error: Exception) -> UserError:
    if isinstance(error.__cause__ or error, GatedRepoError):
        return UserError(
            f"{setting}: {name} is a gated model. Request access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    reason = first_line(error)
    remote = "trust_remote_code" in str(error)
    cure = "To run its code, set model.trust_remote_code." if remote else "Check the name, or give a local folder."
    return UserError(f"{setting}: {name} did not load ({reason}). {cure}")


def _tokenizer_path(model: ModelConfig) -> str:
    if not (model.name or model.tokenizer):
        raise UserError("There is no tokenizer. Give model.name or model.tokenizer, or pass a ready one to Trainer.")
    if model.tokenizer not in TINYBERT:
        return os.path.expanduser(model.tokenizer) if model.tokenizer else model_path(model)
    if model.name and Path(model_path(model), "vocab.txt").is_file():
        return model_path(model)
    if repository := TINYBERT[model.tokenizer]:
        return repository
    raise UserError(f"{model.tokenizer} has no Hub repository. Give model.name a folder with weights and vocab.txt.")


def _load(model: ModelConfig) -> PreTrainedTokenizerBase:
    setting = "model.tokenizer" if model.tokenizer else "model.name"
    name = _tokenizer_path(model)
    config = load_config(model) if model.name and name == model_path(model) else None
    loader = AutoTokenizer
    options = {"config": config} if config else {}
    if model.tokenizer in TINYBERT or name in TINYBERT.values():
        loader = BertTokenizer
        options = {"do_lower_case": True, "model_max_length": 512}
    elif config and config.model_type in _registered:
        loader = _registered[config.model_type]
        options = {}
    elif Path(name, "vocab.txt").is_file():
        options |= _implied_settings(Path(name), config)
        loader = AutoTokenizer if config or Path(name, "tokenizer_config.json").is_file() else BertTokenizer
    options |= {"revision": model.revision if config else None, "trust_remote_code": model.trust_remote_code}
    try:
        tokenizer = loader.from_pretrained(name, **options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise _not_loaded(setting, name, error) from None
    # Given no vocabulary file, transformers builds a tokenizer of the special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{setting}: {name} has no tokenizer files. Name a tokenizer with model.tokenizer.")
    return tokenizer


def _implied_settings(folder: Path, config: PretrainedConfig | None) -> dict[str, Any]:
    """What vocab.txt and the model imply and the folder does not state. Unless told, BERT's tokenizer lower-cases."""
    words = [word for word in (folder / "vocab.txt").read_bytes().split() if not word.startswith((b"[", b"<"))]
    implied: dict[str, Any] = {}
    if sum(word != word.lower() for word in words) > len(words) // 1000:
        implied["do_lower_case"] = False
    if positions := getattr(config, "max_position_embeddings", None):
        implied["model_max_length"] = positions
    settings = folder / "tokenizer_config.json"
    stated = settings.read_bytes() if settings.is_file() else b""
    return {key: value for key, value in implied.items() if key.encode() not in stated}
