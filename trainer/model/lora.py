"""LoRA through PEFT, so that adapters save and load as plain PEFT ones."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from trainer.console import say
from trainer.errors import UserError, first_line
from trainer.model.heads import Head
from trainer.model.load import fit_vocabulary
from trainer.model.lora_targets import find_targets
from trainer.model.network import unwrapped
from trainer.model.peft_methods import require_runnable_adapters
from trainer.model.quantize import keep_differentiable, quantize_experts
from trainer.recipe import LoraConfig, ModelConfig

HEAD_BLOCK = 8192  # rows that are in fp32 at a time
TWIN_SIMILARITY = 0.99
SMALL_ROW = 0.05  # of the median row's norm


def adapted(
    model: PreTrainedModel,
    settings: ModelConfig,
    head: Head,
    tokenizer: PreTrainedTokenizerBase,
    stop_tokens: Sequence[int],
    saved_adapter: Path | None = None,
) -> PreTrainedModel:
    """The model with the recipe's new tokens and adapters. One that has adapters keeps them.

    `saved_adapter` is the folder with a resumed run's adapter config, which decides what is adapted.
    """
    require_runnable_adapters(model)
    keep_differentiable(model)
    if not hasattr(model, "peft_config"):
        fit_vocabulary(model, tokenizer, settings.add_tokens)
        if settings.lora:
            added = tokenizer.convert_tokens_to_ids(list(settings.add_tokens))
            model = add_adapters(model, settings.lora, head, added, stop_tokens, saved_adapter, settings.train_towers)
    if settings.lora and settings.lora.dropout:
        _add_dropout(model, settings.lora.dropout)
    if settings.quantize:
        quantize_experts(unwrapped(model), settings.quantize)  # only now, since PEFT reads the shapes of the stacks
    return model


def add_adapters(
    model: PreTrainedModel,
    lora: LoraConfig,
    head: Head,
    added_tokens: Sequence[int],
    stop_tokens: Sequence[int],
    saved_adapter: Path | None = None,
    in_towers: bool = False,
) -> PreTrainedModel:
    import peft  # takes a second, which full training need not pay

    if saved_adapter:
        config = peft.LoraConfig.from_pretrained(str(saved_adapter))
        config.inference_mode = False
        config.base_model_name_or_path = None
    else:
        whole = head.modules_to_save(model)
        targets = find_targets(model, lora.targets, whole, in_towers)
        config = peft.LoraConfig(
            task_type=head.peft_task,
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * lora.rank,
            lora_dropout=0.0 if targets.parameters else lora.dropout,  # see _add_dropout
            target_modules=targets.modules,
            target_parameters=targets.parameters or None,
            exclude_modules=targets.excluded,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
            modules_to_save=whole or None,
            trainable_token_indices=_trained_rows(model, added_tokens, stop_tokens),
        )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        problem = f"model.lora.targets does not fit this model ({first_line(error)[:200]})"
        raise UserError(f"{problem}. Name linear layers, or leave the setting out.") from error


def _add_dropout(model: PreTrainedModel, probability: float) -> None:
    """PEFT refuses a config that has both dropout and experts, so the layers get it directly."""
    from peft.tuners.lora import LoraLayer

    for name, config in model.peft_config.items():
        if getattr(config, "target_parameters", None):
            for layer in model.modules():
                if isinstance(layer, LoraLayer) and name in layer.lora_dropout:
                    layer.lora_dropout[name] = nn.Dropout(probability)


def _trained_rows(
    model: PreTrainedModel, added_tokens: Sequence[int], stop_tokens: Sequence[int]
) -> dict[str, list[int]] | None:
    """For each embedding table, the rows of added tokens, and of stop tokens that the model has never learnt."""
    inputs = model.get_input_embeddings()
    outputs = model.get_output_embeddings()
    untrained = [token for token in stop_tokens if _is_untrained(outputs.weight, token)]
    if untrained:
        say(f"The model never learnt to stop with token {untrained[0]}, so that embedding trains beside the adapters.")
    rows = sorted({*added_tokens, *untrained})
    if not rows:
        return None
    tables = [inputs] if outputs is None or outputs.weight is inputs.weight else [inputs, outputs]
    return {name: rows for name, module in model.named_modules() if module in tables}


def _is_untrained(head: Tensor, token: int) -> bool:
    """Rows that were never targets get the same updates as each other: they stay near zero, or end up as twins."""
    blocks = head.detach().split(HEAD_BLOCK)
    mean = sum(block.float().sum(0) for block in blocks) / len(head)
    row = head[token].detach().float()
    similarity = torch.cat([torch.cosine_similarity(block.float() - mean, row - mean) for block in blocks])
    _itself, nearest = similarity.topk(2).values
    return bool(nearest > TWIN_SIMILARITY or row.norm() < SMALL_ROW * blocks[0].float().norm(dim=1).median())
