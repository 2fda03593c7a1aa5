"""Gives Qwen3-VL's DeepStack features one row for each token, so their shape depends on the token count alone."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trainer.model.patches import Patches

FEATURES_KEYWORD = "deepstack_visual_embeds"
MASK_KEYWORD = "visual_pos_masks"
ADD_METHOD = "_deepstack_process"


def run_with_dense_features(text_model: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `forward` with zero features at text positions, which the model then adds without a boolean index."""
    if kwargs.get(FEATURES_KEYWORD) is None or kwargs.get(MASK_KEYWORD) is None or not hasattr(text_model, ADD_METHOD):
        return forward(*args, **kwargs)
    mask = kwargs[MASK_KEYWORD].flatten()
    rows = (mask.cumsum(0) - 1).clamp(min=0)
    kwargs[FEATURES_KEYWORD] = [table.index_select(0, rows) * mask[:, None] for table in kwargs[FEATURES_KEYWORD]]
    with Patches() as patches:
        patches.set(text_model, ADD_METHOD, _add_features)
        return forward(*args, **kwargs)


def _add_features(states: Tensor, _mask: Tensor, features: Tensor) -> Tensor:
    return states + features.to(states.dtype)
