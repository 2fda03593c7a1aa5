"""The parts of a multimodal model beside its language model: vision and audio towers, and their projectors."""

from torch import nn
from transformers import GradientCheckpointingLayer, PretrainedConfig, PreTrainedModel


def is_multimodal(config: PretrainedConfig) -> bool:
    return not config.is_encoder_decoder and config.get_text_config() is not config


def towers(stock: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules beside the language model, by name."""
    if not is_multimodal(stock.config):
        return {}
    embeddings = stock.get_input_embeddings()
    paths = {module: path for path, module in stock.named_modules()}
    parent = stock.base_model  # heads stand outside it
    if parent is stock.get_decoder():
        return {}
    beside = [child for child in parent.children() if embeddings not in child.modules()]
    return {paths[child]: child for child in beside if child is not stock.get_output_embeddings()}


def vision_towers(stock: PreTrainedModel) -> dict[str, nn.Module]:
    return {path: tower for path, tower in towers(stock).items() if "audio" not in path}


def vision_blocks(stock: PreTrainedModel) -> list[nn.Module]:
    modules = (module for tower in vision_towers(stock).values() for module in tower.modules())
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def vision_parameters(stock: PreTrainedModel) -> dict[str, nn.Parameter]:
    """With those that stand beside the towers, such as an embedding for the end of a row of patches."""
    found = {name: p for path, tower in vision_towers(stock).items() for name, p in tower.named_parameters(path)}
    if found:
        found.update(stock.base_model.named_parameters(stock.base_model_prefix, recurse=False))
    return found


def idle_parameters(stock: PreTrainedModel) -> set[nn.Parameter]:
    """Those of frozen towers, which can stay on the host. Projectors are small, and some models run them on text."""
    idle: set[nn.Parameter] = set()
    for tower in towers(stock).values():
        parameters = set(tower.parameters())
        if isinstance(tower, PreTrainedModel) and not any(parameter.requires_grad for parameter in parameters):
            idle |= parameters
    return idle


def put_towers_last(stock: PreTrainedModel) -> None:
    """`model.device` and `model.dtype` are those of the first parameter, which must be one that runs."""
    for path, tower in towers(stock).items():
        parent_path, _, name = path.rpartition(".")
        parent = stock.get_submodule(parent_path)
        delattr(parent, name)
        parent.add_module(name, tower)
