"""Which PEFT methods can be run, and which can also be trained and exported."""

from typing import Any

from torch import nn

from trainer.errors import UserError

# The engine calls the transformers model directly, so it skips whatever `PeftModel.forward` adds to the inputs.
_WRAPPER_METHODS = ("XLORA", "POLY", "SHADOW", "ADAPTION_PROMPT")
_WRAPPER_OPTIONS = {"alora_invocation_tokens": "activated LoRA", "arrow_config": "Arrow routing"}
# These keep all of their state in dense parameters of the adapted layers, and add no term to the loss.
TRAINABLE_METHODS = (
    *("LORA", "IA3", "LOHA", "LOKR", "LN_TUNING", "BEFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "GLORA", "GRALORA"),
    *("HIRA", "HRA", "LILY", "MISS", "PACA", "PEANUT", "RANDLORA", "ROAD", "SUPERTUNING", "WAVEFT"),
)


def require_runnable_method(config: Any, subject: str) -> None:
    """`config` is a `peft.PeftConfig`, and `subject` names the adapter in the error message."""
    method = _get_method_name(config)
    unsupported = [f"{name} ({option})" for option, name in _WRAPPER_OPTIONS.items() if getattr(config, option, None)]
    if config.is_prompt_learning or method in _WRAPPER_METHODS:
        unsupported.append(f"the PEFT method {method}")
    if unsupported:
        raise UserError(
            f"{subject} uses {unsupported[0]}, which packtune cannot run, since it depends on PeftModel.forward. "
            "Use that adapter with PEFT, or train a new one on its base model with model.lora."
        )


def require_runnable_adapters(model: nn.Module) -> None:
    for config in getattr(model, "peft_config", {}).values():
        require_runnable_method(config, "The model's adapter")


def require_trainable_adapters(model: nn.Module) -> None:
    for config in getattr(model, "peft_config", {}).values():
        method = "MonteCLoRA" if getattr(config, "monteclora_config", None) else _get_method_name(config)
        if method not in TRAINABLE_METHODS:
            raise UserError(
                f"The model's adapter uses the PEFT method {method}, which packtune cannot train. Merge it with PEFT "
                f"and train the merged model, or use one of {', '.join(TRAINABLE_METHODS)}."
            )


def _get_method_name(config: Any) -> str:
    return str(getattr(config.peft_type, "value", config.peft_type))
