"""Settles which parameters train: not the towers unless asked, and not those that `model.freeze` names."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from transformers import PreTrainedModel

from trainer.errors import UserError
from trainer.model.network import unwrapped
from trainer.model.towers import put_towers_last, towers, vision_parameters
from trainer.recipe import ModelConfig, require


def freeze(model: PreTrainedModel, settings: ModelConfig, trained_before: Collection[str] = ()) -> None:
    """`trained_before` names the parameters that a resumed run's checkpoint trains."""
    stock = unwrapped(model)
    if not hasattr(model, "peft_config"):
        require(
            not getattr(stock, "is_quantized", False),
            "The model's weights are quantised, so they cannot train. Add --model.lora.rank 16, or give model.name "
            "the unquantised model.",
        )
    put_towers_last(stock)
    of_towers = {name: p for path, tower in towers(stock).items() for name, p in tower.named_parameters(path)}
    of_vision = vision_parameters(stock)
    for name, parameter in (of_towers | of_vision).items():
        if name not in trained_before and not (settings.train_towers and name in of_vision):
            parameter.requires_grad_(False)
    require(
        not settings.train_towers or any(parameter.requires_grad for parameter in of_vision.values()),
        "model.train_towers is set, but no weight of a vision tower can train. With LoRA, model.lora.targets or the "
        "adapter that is continued must name some of its layers.",
    )

    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in settings.freeze:
        matched = [name for name in parameters if _matches(name, pattern)]
        if not matched:
            examples = ", ".join(list(parameters)[:2])
            raise UserError(f"model.freeze has {pattern!r}, which matches no parameter. Names look like {examples}.")
        for name in matched:
            parameters[name].requires_grad_(False)


def _matches(name: str, pattern: str) -> bool:
    """A pattern matches whole parts of a dotted name, so `layers.1` leaves `layers.10` alone."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
