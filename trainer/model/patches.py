"""The one way in which the trainer alters a model's code. Every change is recorded, and can be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any, Self

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PretrainedConfig

from trainer import private


class Patches:
    """Changes are undone newest first, by `undo` or at the end of a `with` block."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        self._undo.close()

    def set(self, owner: object, name: str, value: Any) -> None:
        """An attribute that is neither a parameter nor a submodule, or a global of a model's file."""
        attributes = vars(owner)
        if name in attributes:
            self._undo.callback(attributes.__setitem__, name, attributes[name])
        else:
            self._undo.callback(attributes.pop, name)
        attributes[name] = value

    def override(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        """Sets a method: a closure or partial for each module would make `torch.compile` trace every layer anew."""
        self.set(module, "forward", MethodType(forward, module))

    def wrap(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the present forward pass, and then the call's arguments."""
        self.set(module, "forward", partial(wrapper, module.forward))

    def hook(self, handle: RemovableHandle) -> None:
        self._undo.callback(handle.remove)

    def attention(self, config: PretrainedConfig, name: str) -> None:
        self._undo.callback(private.set_attention, config, private.attention_of(config))
        private.set_attention(config, name)
