"""How a checkpoint's model was built. A run that goes on builds the same one, whatever the defaults are today."""

from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoint.blueprint import MODEL, Blueprint
from trainer.checkpoint.format import Checkpoint


@dataclass(frozen=True)
class Built:
    """Empty for a new run."""

    architecture: str | None = None
    adapter: Path | None = None  # the folder with PEFT's config
    trained: frozenset[str] = frozenset()  # names of parameters

    @classmethod
    def stored_in(cls, checkpoint: Checkpoint) -> "Built":
        blueprint = Blueprint.stored_in(checkpoint)
        return cls(
            architecture=blueprint.architecture,
            adapter=checkpoint.folder / MODEL if blueprint.adapter else None,
            trained=frozenset(key.removeprefix("weights/") for key in checkpoint.state["training"]["trained"]),
        )
