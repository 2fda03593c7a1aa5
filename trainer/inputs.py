"""What a `Trainer` works on. Nothing loads until it is needed, so a mistake shows before the weights are read."""

import copy
import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, ClassVar

from accelerate import Accelerator
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from trainer.checkpoint.export_defaults import apply_export_defaults
from trainer.checkpoint.export_metadata import HEAD_FIELDS, ExportMetadata, require_unchanged_base
from trainer.checkpoint.migrations import apply_stored_settings
from trainer.checkpoint.system_prompt import remove_default_system_prompt
from trainer.data.base_stop import load_base_stop_tokens
from trainer.data.batching.order import Order
from trainer.data.batching.steps import Steps
from trainer.data.lengths import context_length
from trainer.data.pictures.processor import Processor, placeholder_of
from trainer.data.prepare import Data, prepare
from trainer.data.read.sources import Source, find_sources
from trainer.data.read.unsplit_sources import find_unsplit_sources
from trainer.data.render.renderer import Renderer
from trainer.data.render.tokenizer import load_config, load_tokenizer
from trainer.evaluation import Evaluator, require_metric
from trainer.generate.completion import CompletionParser
from trainer.generate.question import Question, question_of
from trainer.generate.scorers import SCORER_VERSION, Scorer
from trainer.model.adapter import SavedAdapter, require_same_lora
from trainer.parallel.launch import as_launched
from trainer.parallel.mesh import Mesh, connect, mesh_of
from trainer.recipe import ModelConfig, Recipe, require
from trainer.state import Job
from trainer.tasks import Task, find_task
from trainer.tasks.prompts import Prompter, Prompts
from trainer.tasks.records import rendered_records

NEEDS_EVALUATION = "needs evaluation data. Give data.eval_path or data.eval_fraction."


class Inputs:
    task_class: ClassVar[type[Task] | None] = None  # by default, the one that the recipe names

    def __init__(
        self,
        recipe: Recipe,
        model: PreTrainedModel | None = None,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        train_dataset: Any = None,  # a `datasets.Dataset`; importing that takes a second
        eval_dataset: Any = None,
    ) -> None:
        recipe = apply_stored_settings(recipe)
        self._train_dataset = train_dataset
        self._eval_dataset = eval_dataset
        self._has_training_data = bool(recipe.data.path) or train_dataset is not None
        self._adapter = SavedAdapter.named(recipe.model.name, recipe.model.revision) if model is None else None
        for adapter in (self._adapter, SavedAdapter.named(recipe.distill.teacher)):
            if adapter:
                require_unchanged_base(adapter)
        if model is None:
            command = "train" if self._has_training_data else "evaluate"
            find_data = partial(find_all_sources, train_dataset=train_dataset, eval_dataset=eval_dataset)
            recipe = apply_export_defaults(recipe, command, find_data, self.task_class)
        recipe = replace(recipe, trainer_class=get_subclass_name(type(self)))
        has_adapters = self._adapter is not None or hasattr(model, "peft_config")
        recipe.model.check_frozen_weights(has_adapters)
        self.task = find_task(recipe.task, self.task_class)(as_launched(recipe), has_adapters)
        self.recipe = self.task.recipe
        self.model: PreTrainedModel = model
        self._ready_model = model
        self._ready_processor = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
        self._ready_tokenizer = tokenizer
        if processor := self._ready_processor:
            processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
            self._ready_tokenizer = processor.tokenizer
        self._reads_data = True
        self._trains_adapter = has_adapters or bool(self.recipe.model.lora)
        # Only the built model shows whether an override has added adapters.
        settled = recipe.optim.lr is not None or self._trains_adapter
        self._lr_follows_model = not settled and self.own_hook("build_model") is not None
        if self.recipe.model.lora and has_adapters:
            config = self._adapter.config if self._adapter else next(iter(getattr(model, "peft_config", {}).values()))
            require_same_lora(config, self.recipe.model.lora, getattr(model, "packtune_lora", None))

    @property
    def _base(self) -> ModelConfig:
        """The recipe's model or, if that is an adapter, the one beneath."""
        return self._adapter.base(self.recipe.model) if self._adapter else self.recipe.model

    @cached_property
    def accelerator(self) -> Accelerator:
        return connect()

    @cached_property
    def mesh(self) -> Mesh:
        return mesh_of(self.accelerator.device, self.recipe.parallel.sequence)

    @cached_property
    def config(self) -> PretrainedConfig:
        if self.model is not None:
            return self.model.config
        config = load_config(self._base)
        if self._adapter and self._adapter.config.task_type == "SEQ_CLS":
            _describe_head(config, self._adapter)
        return config

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = load_tokenizer(replace(self.recipe, model=self._base), self._ready_tokenizer, self.task.schema)
        if self.recipe.data.system is not None and self._ready_tokenizer is None:
            remove_default_system_prompt(tokenizer)
        return tokenizer

    @cached_property
    def processor(self) -> Processor | None:
        """None for a model that cannot see."""
        if not self.task.head.predicts_next or placeholder_of(self.config) is None:
            return None
        return Processor(self._base, self.config, self.tokenizer, self._ready_processor)

    @property
    def data_processor(self) -> Processor | None:
        """The processor, if the data has pictures for it."""
        return self.processor if self.data.has_pictures else None

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.recipe, self.tokenizer, self.task.schema, processor=self.processor)

    @cached_property
    def order(self) -> Order:
        require(
            len(self.data.train), "There is no data to train on. Give --data.path a file, folder, glob or Hub data set."
        )
        return Order(self.data.train, self.recipe, self.task.schema.group_size, self.task.epochs)

    @cached_property
    def steps(self) -> Steps:
        return Steps(self.data.train, self.order, self.task.target_weights)

    @cached_property
    def data(self) -> Data:
        schema = self.task.schema
        config = copy.deepcopy(self.config)
        if self._adapter:  # it holds the rows of the tokens that it added
            text_config = config.get_text_config()
            text_config.vocab_size = max(text_config.vocab_size, len(self.tokenizer))
        # Only the supervised loss maximises the likelihood of a target.
        trains_base_stop = self.recipe.data.train_base_stop and self._trains_adapter and type(self.task) is Task
        data = prepare(
            self.recipe,
            self.tokenizer,
            config,
            schema,
            render=self.prompter(schema) if isinstance(schema, Prompts) else self.own_hook("render"),
            processor=self.processor,
            decodes_pictures=bool(self.own_hook("render")),
            base_stop_tokens=load_base_stop_tokens(self._base, config, self.model) if trains_base_stop else (),
            train_dataset=self._train_dataset,
            eval_dataset=self._eval_dataset,
        )
        idle = self.recipe.model.train_towers and len(data.train) and not data.counts.pictures
        require(not idle, "model.train_towers is set, and the training data has no pictures. Unset it, or add some.")
        self.task.adapt(self.config, data)
        return data

    @property
    def longest(self) -> int:
        """The most tokens in a sample, with the answer that the model may yet give it."""
        longest = int(max(held.lengths.max(initial=1) for held in (self.data.train, *self.data.evals.values())))
        if not self.task.on_policy:
            return longest
        return max(longest, min(longest + self.recipe.generate.max_tokens, context_length(self.config)))

    def do_without_data(self) -> None:
        """For a model that only answers. What the training data would say is then taken from its config."""
        self._reads_data = False
        self.task.adapt(self.config, None)

    @property
    def classes(self) -> list[str]:
        return self.data.classes if self._reads_data else getattr(self.task, "classes", [])

    @property
    def trained_stops(self) -> list[int]:
        return self.data.stop_tokens if self._reads_data else []

    def sources(self) -> tuple[list[Source], list[Source]]:
        """For training, and for evaluation."""
        return find_sources(self.recipe, self._train_dataset, self._eval_dataset, bool(self.own_hook("render")))

    def find_prediction_sources(self) -> list[Source]:
        """Returns `data.path` with the files of every split."""
        if self._train_dataset is not None:
            return self.sources()[0]
        return find_unsplit_sources(self.recipe, has_custom_render=bool(self.own_hook("render")))

    def prompter(self, schema: Prompts) -> Prompter:
        render = self.own_hook("render")
        return Prompter(self.recipe, self.tokenizer, schema, render, self.task.schema.group_size, self.processor)

    @cached_property
    def scorer(self) -> Scorer:
        """False if there is none."""
        scorer = Scorer(self.recipe.train.score, self.own_hook("score"), CompletionParser(self.tokenizer))
        problem = f"Task {self.task.name} generates no answers, so there are none to score"
        require(not scorer or self.task.head.predicts_next, f"{problem}. Drop train.score, or the score hook.")
        return scorer

    @cached_property
    def evaluator(self) -> Evaluator:
        scorer = self.scorer
        self.task.check(self.tokenizer, self.longest, bool(scorer))
        temperature = self.recipe.generate.temperature or 0.0
        if isinstance(self.task.schema, Prompts):
            scorer.check(map(question_of, self.data.train))
            temperature = 0.0  # the setting is that of training
        elif not self.data.evals:
            require(not scorer.kind, f"train.score {NEEDS_EVALUATION}")
        questions = self._questions() if scorer else {}
        if questions:
            scorer.check(chain(*questions.values()))
        return Evaluator(self.task, self.data, self.tokenizer, scorer, questions, temperature)

    def _questions(self) -> dict[str, list[Question]]:
        if isinstance(self.task.schema, Prompts):
            return {name: list(map(question_of, held)) for name, held in self.data.evals.items()}
        calls = self.recipe.train.score == "tool_call" and not self.scorer.hook
        schema = Prompts(self.task.schema.formats, open_ended=False, to_last_call=calls)
        prompter = self.prompter(schema)
        sources, held = self.sources()
        split = bool(self.recipe.data.eval_fraction)
        questions = {}
        for source in sources if split else held:
            rendered = rendered_records(source, self.recipe, schema, prompter, held_out=split)
            questions[source.name] = [question_of(sample) for _, sample in rendered if sample is not None]
        return questions

    def _best_by(self) -> str:
        """The metric's full name. One that code of the user's may log is checked at the first evaluation."""
        evaluator = self.evaluator
        asked = self.recipe.train.best_by
        if not asked:
            return "eval_loss" if self.task.has_eval_loss else "eval_score"
        require(self.data.evals, f"train.best_by {NEEDS_EVALUATION}")
        name = "eval_" + asked.removeprefix("eval_")
        own_task = not type(self.task).__module__.startswith("trainer.")
        if not (own_task or self.own_hook("sample_loss") or self.own_hook("evaluate")):
            require_metric(name, evaluator.known_metrics())
        return name

    def _scoring(self) -> list[Any]:
        """Empty by default, as for the runs that were stored without it."""
        train = self.recipe.train
        settings: list[Any] = [train.best_by] if train.best_by else []
        if self.scorer:
            settings += [
                train.score,
                bool(self.scorer.hook),
                self.recipe.generate.max_tokens,
                self.evaluator.temperature,
            ]
        return settings

    def own_hook(self, name: str) -> Callable[..., Any] | None:
        """A hook, if a user has overridden it."""
        hook = getattr(self, name)
        return None if getattr(hook, "__module__", None) == "trainer.loop" else hook

    def _with_lr(self, lr: float | None) -> Recipe:
        return replace(self.recipe, optim=replace(self.recipe.optim, lr=lr))

    def job(self) -> Job:
        return Job(
            recipe=self._with_lr(None) if self._lr_follows_model else self.recipe,
            task=self.task,
            accelerator=self.accelerator,
            mesh=self.mesh,
            config=self.config,
            tokenizer=self.tokenizer,
            processor=self.data_processor,
            data=self.data,
            order=self.order,
            adapter=self._adapter,
            ready_model=self._ready_model,
            own_build=self.own_hook("build_model") is not None,
            best_by=self._best_by(),
            scoring=self._scoring(),
            trains_on_answers=self.task.on_policy,
            scorer_version=SCORER_VERSION if self.scorer else 0,
        )


def find_all_sources(recipe: Recipe, train_dataset: Any = None, eval_dataset: Any = None) -> list[Source]:
    """Returns the training sources, then the evaluation sources."""
    has_data = recipe.data.path or recipe.data.eval_path or train_dataset is not None or eval_dataset is not None
    return list(chain(*find_sources(recipe, train_dataset, eval_dataset))) if has_data else []


def get_subclass_name(trainer_class: type) -> str | None:
    """Returns None for packtune's own trainer classes."""
    return None if trainer_class.__module__ == "trainer.loop" else trainer_class.__name__


def _describe_head(config: PretrainedConfig, adapter: SavedAdapter) -> None:
    """PEFT stores a classifier's head without its labels. They are in the metadata, or in the enclosing model."""
    metadata = ExportMetadata.load(str(adapter.folder))
    head_config = metadata.head_config if metadata else {}
    merged = adapter.folder.resolve().parent / "config.json"
    if not head_config and adapter.folder.resolve().name == "adapter" and merged.is_file():
        head_config = json.loads(merged.read_bytes())
    config.update({name: head_config[name] for name in HEAD_FIELDS if name in head_config})
    config.id2label = {int(index): name for index, name in config.id2label.items()}
    config.label2id = {name: index for index, name in config.id2label.items()}
