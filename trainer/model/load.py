"""Loads the model that a recipe names, as the class that it was published as, and fits it to the tokenizer."""

import copy
import pickle
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.quantizers import AutoQuantizationConfig

from trainer.errors import UserError, first_line
from trainer.model.experts.layer import is_experts
from trainer.model.heads import Head
from trainer.model.quantize import bitsandbytes_config, move_quantized_layers
from trainer.model.quiet import quietly
from trainer.model.towers import is_multimodal
from trainer.recipe import ModelConfig, require


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)


def load_model(
    settings: ModelConfig,
    config: PretrainedConfig,
    head: Head,
    classes: Sequence[str],
    dtype: torch.dtype,
    device: torch.device,
    architecture: str | None = None,
) -> PreTrainedModel:
    """On the CPU and, where the dtype allows, as views of the weight files. Quantised layers go to `device`.

    `architecture` is the class that a checkpoint of this model was written with.
    """
    config = copy.deepcopy(config)
    head.configure(config, classes)
    name = config.name_or_path or settings.name
    kind = _model_class(config, head, architecture)
    options: dict[str, Any] = {"dtype": dtype if dtype == torch.float32 else "auto"}
    stored = getattr(config, "quantization_config", None)
    transformers.logging.disable_progress_bar()
    try:
        with quietly():  # the table of new weights is checked below instead
            if stored and hasattr(AutoQuantizationConfig.from_dict(stored), "dequantize"):
                stored["dequantize"] = True  # the kernels for MXFP4 and its like have no backward pass
                options["dtype"] = dtype
            elif stored:
                options = {"dtype": dtype, "device_map": {"": device}}
            elif settings.quantize:
                frame = _frame(kind, config, settings)
                quantization = bitsandbytes_config(frame, settings.quantize, dtype)
                # Experts are quantised later, and until then they may not fit the device.
                first_device = "cpu" if any(map(is_experts, frame.modules())) else device
                options = {"dtype": dtype, "device_map": {"": first_device}, "quantization_config": quantization}
            model, report = kind.from_pretrained(
                name,
                config=config,
                revision=settings.revision,
                trust_remote_code=settings.trust_remote_code,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=False,  # it would fetch code from the Hub
                **options,
            )
    except torch.OutOfMemoryError:
        raise
    except (SafetensorError, pickle.UnpicklingError, EOFError) as error:
        problem = f"model.name {settings.name} has a weight file that is cut short or damaged ({first_line(error)})"
        raise UserError(f"{problem}. Download or copy it again.") from error
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        is_gated = isinstance(error.__cause__, GatedRepoError)  # config.json may be public, or cached
        reason = "it is gated. Request access, then run `hf auth login`." if is_gated else first_line(error)
        raise UserError(f"model.name {settings.name} does not load for {head.pipeline}: {reason}") from error
    missing = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    missing = sorted(key for key in missing if not head.starts_fresh(model, key))
    problem = f"model.name {settings.name} has no weights for {', '.join(missing[:3])}"
    require(not missing, f"{problem}, which would start random. Check the model, and task.")
    if stored:  # transformers 5.17 dequantises MXFP4 to bf16, whatever the dtype
        for experts in filter(is_experts, model.modules()):
            experts.to(dtype)
    move_quantized_layers(model, device)
    return model


def _model_class(config: PretrainedConfig, head: Head, architecture: str | None) -> Any:
    """A model class, or an auto class. Given a multimodal model, the causal one refuses it or drops its towers."""
    auto_class = getattr(transformers, head.auto_class)
    if not head.predicts_next or not is_multimodal(config) or head.auto_class in getattr(config, "auto_map", {}):
        return auto_class
    for name in [architecture] if architecture else config.architectures or []:
        published = getattr(transformers, name, None)
        if published and published.config_class is type(config) and published.can_generate():
            return published
    return auto_class


def _frame(kind: Any, config: PretrainedConfig, settings: ModelConfig) -> PreTrainedModel:
    """The model without its weights."""
    with torch.device("meta"):
        if issubclass(kind, PreTrainedModel):
            return kind(copy.deepcopy(config))
        return kind.from_config(copy.deepcopy(config), trust_remote_code=settings.trust_remote_code)


def fit_vocabulary(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, added: Sequence[str]) -> None:
    """New rows are drawn close to the mean of the old ones, so they disturb no prediction at first."""
    needed = max(tokenizer.convert_tokens_to_ids(list(added)), default=0) + 1
    if needed > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(max(needed, len(tokenizer)), mean_resizing=True)
