"""A saved PEFT adapter: continuing it, and the names of its weights."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainer.errors import UserError, first_line
from trainer.model.heads import Head
from trainer.model.hub import find_model_file, is_hub_name
from trainer.model.peft_methods import require_runnable_method
from trainer.recipe import LoraConfig, ModelConfig, require

CONFIG = "adapter_config.json"
HUB_FILE_PATTERNS = ["adapter_model.*", "*.json", "*.jinja", "*.model", "*.tiktoken", "vocab.txt", "merges.txt"]
WRAPPED = "base_model.model."  # starts the names in a PeftModel, but not those of an adapter put in by transformers


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    config: Any  # a `peft.PeftConfig`; importing that takes a second, which full training need not pay

    @classmethod
    def named(cls, name: str | None, revision: str | None = None) -> "SavedAdapter | None":
        """Returns the adapter if `name` is the directory or the Hub repository of one."""
        config_path = find_model_file(name, revision, CONFIG)
        if not name or config_path is None:
            return None
        folder = config_path.parent
        if is_hub_name(name):
            _download_adapter(name, commit=folder.name)
        if not any(folder.glob("adapter_model.*")) and (is_hub_name(name) or any(folder.glob("model*.safetensors"))):
            return None  # a merged model with a leftover adapter_config.json
        from peft import PeftConfig

        try:
            config = PeftConfig.from_pretrained(str(folder))
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UserError(f"{folder / CONFIG} cannot be read: {first_line(error)}. Check model.name.") from error
        require_runnable_method(config, f"The adapter {name}")
        return cls(folder, config)

    @property
    def revision(self) -> str | None:
        return self.config.revision

    def base(self, settings: ModelConfig) -> ModelConfig:
        """The settings that load the model beneath, and the adapter's own tokenizer if it has one."""
        name = self.config.base_model_name_or_path
        cure = f"Set base_model_name_or_path in {self.folder / CONFIG} to that model's name or folder."
        require(name, f"{self.folder} is an adapter that does not name its base model. {cure}")
        moved = name.startswith(("/", ".")) and not Path(name).is_dir()
        require(not moved, f"{self.folder} is an adapter for {name}, which is not there. {cure}")
        own_tokenizer = str(self.folder) if (self.folder / "tokenizer_config.json").is_file() else None
        return replace(settings, name=name, revision=self.revision, tokenizer=settings.tokenizer or own_tokenizer)

    def weights(self) -> dict[str, Tensor]:
        import peft

        has_file = any(self.folder.glob("adapter_model.*"))
        require(has_file, f"{self.folder} has no adapter_model.safetensors. Check model.name.")
        try:
            return peft.load_peft_weights(str(self.folder), device="cpu")
        except (OSError, SafetensorError) as error:
            raise UserError(f"The weights in {self.folder} cannot be read: {first_line(error)}.") from error

    def continued(
        self, base: PreTrainedModel, settings: ModelConfig, head: Head, tokenizer: PreTrainedTokenizerBase
    ) -> PreTrainedModel:
        """The base with this adapter, ready to train."""
        task_type = self.config.task_type
        other_task = f"model.name {self.folder} is an adapter for {task_type}, and this task needs {head.peft_task}"
        require(task_type in (None, head.peft_task), f"{other_task}. Merge it first, with export --merge.")
        rows = self.count_embedding_rows(base, len(tokenizer))
        added = tokenizer.convert_tokens_to_ids(list(settings.add_tokens))
        no_room = f"The adapter in {self.folder} has no rows for model.add_tokens"
        require(max(added, default=0) < rows, f"{no_room}. Merge it first, with export --merge.")
        if head.predicts_next and (self.folder / "generation_config.json").is_file():
            _apply_stop_tokens(base, GenerationConfig.from_pretrained(self.folder), tokenizer.eos_token_id)
        return self.loaded_onto(base, rows)

    def loaded_onto(self, base: PreTrainedModel, rows: int) -> PreTrainedModel:
        """With `rows` tokens, and every saved weight exact: PEFT alone would round some to the base's dtype."""
        import peft

        if base.get_input_embeddings().weight.shape[0] != rows:
            base.resize_token_embeddings(rows, mean_resizing=False)  # the adapter holds the new rows
        weights = self.weights()
        misfit = f"The adapter in {self.folder} does not fit {base.name_or_path or 'its base model'}"
        try:
            model = peft.PeftModel.from_pretrained(base, str(self.folder), is_trainable=True, torch_device="cpu")
            for name, parameter in model.named_parameters():
                if parameter.requires_grad or (name in weights and weights[name].dtype == torch.float32):
                    parameter.data = parameter.data.float()
            unused = peft.set_peft_model_state_dict(model, weights).unexpected_keys
        except (ValueError, RuntimeError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"{misfit}: {reason}. Check base_model_name_or_path in its {CONFIG}.") from error
        require(not unused, f"{misfit}, which has no place for {', '.join(unused[:2])}. Check its {CONFIG}.")
        return model

    def count_embedding_rows(self, base: PreTrainedModel, tokens: int) -> int:
        """The size of the vocabulary that the adapter was trained with."""
        table = base.get_input_embeddings()
        name = next(name for name, module in base.named_modules() if module is table)
        weights = self.weights()
        for suffix in ("weight", "base_layer.weight", "modules_to_save.weight", "token_adapter.base_layer.weight"):
            if f"{WRAPPED}{name}.{suffix}" in weights:
                return len(weights[f"{WRAPPED}{name}.{suffix}"])
        trained = getattr(self.config, "trainable_token_indices", None) or []
        if isinstance(trained, dict):
            trained = [index for indices in trained.values() for index in indices]
        return tokens if max(trained, default=0) >= len(table.weight) else len(table.weight)


def _apply_stop_tokens(base: PreTrainedModel, generation_config: GenerationConfig, eos_token_id: int | None) -> None:
    """PEFT keeps the base model's stop tokens, although an adapter may have been trained to end on another."""
    base_stops = np.atleast_1d(base.generation_config.eos_token_id)
    base.generation_config = generation_config
    if eos_token_id in np.atleast_1d(generation_config.eos_token_id) and eos_token_id not in base_stops:
        for config in (base.config, base.config.get_text_config()):
            if hasattr(config, "eos_token_id"):
                config.eos_token_id = eos_token_id


def _download_adapter(name: str, commit: str) -> None:
    try:
        snapshot_download(name, revision=commit, allow_patterns=HUB_FILE_PATTERNS, ignore_patterns=["*/*"])
    except OSError as error:
        raise UserError(f"The adapter {name} did not download ({first_line(error)}). Check the connection.") from error


def require_same_lora(config: Any, lora: LoraConfig, made_from: LoraConfig | None = None) -> None:
    """An adapter that exists trains on as it is, so `model.lora` must not describe another.

    `made_from` is the setting, if it is known, that the adapter was made from.
    """
    asked: dict[str, Any] = {"rank": lora.rank}
    found = {
        "rank": getattr(config, "r", None),
        "alpha": getattr(config, "lora_alpha", None),
        "dropout": getattr(config, "lora_dropout", None),
        "targets": made_from.targets if made_from else None,
    }
    if lora.alpha or made_from:
        asked["alpha"] = lora.alpha or 2 * lora.rank
    if lora.dropout or made_from:
        asked["dropout"] = lora.dropout
    if made_from:
        asked["targets"] = lora.targets
    elif lora.targets != LoraConfig.targets:
        targets = lora.targets.split(",") if isinstance(lora.targets, str) else lora.targets
        asked["targets"] = _last_names(targets)
        found["targets"] = _last_names(config.target_modules or ())
    for name, value in asked.items():
        problem = f"model.lora.{name} is {value}, but the model already has an adapter with {name} {found[name]}"
        cure = "Drop model.lora to train that adapter further, or load the model without it."
        require(found[name] == value, f"{problem}. {cure}")


def _last_names(targets: str | Collection[str]) -> list[str]:
    names = [targets] if isinstance(targets, str) else targets
    return sorted({name.strip().rpartition(".")[2] for name in names})


def adapter_keys(model: PreTrainedModel, whole_tables: bool, also: Collection[str] = ()) -> dict[str, str]:
    """Each key of PEFT's file, and the weight that it holds. PEFT names stand-ins, so that no shard is gathered.

    Args:
        whole_tables: Let PEFT add the embedding tables where it finds that they have changed.
        also: Keys to keep if they are the names of weights.
    """
    from peft import get_peft_model_state_dict

    (adapter,) = model.peft_config
    names = [name for name, _ in (*model.named_parameters(remove_duplicate=False), *model.named_buffers())]
    stand_ins = {name: torch.tensor(index) for index, name in enumerate(names)}
    saved = get_peft_model_state_dict(
        model, stand_ins, adapter, save_embedding_layers="auto" if whole_tables else False
    )
    keys = {key: names[int(index)] for key, index in saved.items()}
    # PEFT loads any other weight under its own name, which serves those that a subclass has unfrozen.
    others = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    others |= (stand_ins.keys() & also) - keys.keys()
    keys |= {name: name for name in sorted(others - set(keys.values()))}
    return {WRAPPED + key.removeprefix(WRAPPED): name.removeprefix(WRAPPED) for key, name in keys.items()}
