"""The files that define a model's modules. Layers look a file's functions up at every call, so those can be patched."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from trainer.model.patches import Patches


class Sources:
    def __init__(self, model: nn.Module) -> None:
        self._names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}

    def defining(self, function: str) -> list[Any]:
        files = filter(None, map(sys.modules.get, self._names))
        return [file for file in files if callable(vars(file).get(function))]

    def replace(self, patches: Patches, functions: Mapping[str, Callable[..., Any]]) -> None:
        for name, function in functions.items():
            for file in self.defining(name):
                patches.set(file, name, function)
