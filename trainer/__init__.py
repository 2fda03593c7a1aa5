"""packtune: an exact, fast and small fine-tuning trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer.commands.main import main
from trainer.errors import UserError
from trainer.recipe import (
    BatchConfig,
    CheckpointConfig,
    ClassifyConfig,
    DataConfig,
    DistillConfig,
    DpoConfig,
    GenerateConfig,
    GrpoConfig,
    LogConfig,
    LoraConfig,
    ModelConfig,
    OptimConfig,
    ParallelConfig,
    Recipe,
    TrainConfig,
)

if TYPE_CHECKING:
    from trainer.batch import Batch, Sample
    from trainer.data.batching.collate import Collator
    from trainer.data.render.tokenizer import register_tokenizer
    from trainer.data.schema import Schema
    from trainer.engine.sequence import SequenceParallel
    from trainer.loop import ClassifyTrainer, DpoTrainer, Trainer
    from trainer.tasks import Task
    from trainer.tasks.schemas import Feedback

__all__ = [
    "Batch", "BatchConfig", "CheckpointConfig", "ClassifyConfig", "ClassifyTrainer", "Collator", "DataConfig",
    "DistillConfig", "DpoConfig", "DpoTrainer", "Feedback", "GenerateConfig", "GrpoConfig", "LogConfig", "LoraConfig",
    "ModelConfig", "OptimConfig", "ParallelConfig", "Recipe", "Sample", "Schema", "SequenceParallel", "Task",
    "TrainConfig", "Trainer", "UserError", "main", "register_tokenizer",
]  # fmt: skip

# Imported on first use, so that a recipe is checked, and --help answered, before torch loads.
_HEAVY = {
    "Batch": "batch",
    "Sample": "batch",
    "Collator": "data.batching.collate",
    "register_tokenizer": "data.render.tokenizer",
    "Trainer": "loop",
    "SequenceParallel": "engine.sequence",
    "ClassifyTrainer": "loop",
    "DpoTrainer": "loop",
    "Task": "tasks",
    "Schema": "data.schema",
    "Feedback": "tasks.schemas",
}


def __getattr__(name: str) -> Any:
    if name not in _HEAVY:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(import_module(f"trainer.{_HEAVY[name]}"), name)
