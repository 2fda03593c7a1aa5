"""A stock transformers model in two halves: the body, which sees rows, and the head, which sees only targets."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PretrainedConfig, PreTrainedModel

from trainer import private
from trainer.batch import Batch, PictureInputs, Sample, Segments
from trainer.data.pictures.processor import Processor
from trainer.model.attention import interface
from trainer.model.attention.by_segment import without_cudnn
from trainer.model.attention.rule import Choice, Rule
from trainer.model.heads import Head
from trainer.model.indexers import Indexers
from trainer.model.mixer import Operation
from trainer.model.patches import Patches
from trainer.model.recurrent.interface import Recurrence
from trainer.model.vision.inputs import Vision
from trainer.recipe import require

T = TypeVar("T")


class Hidden(NamedTuple):
    states: Tensor  # [positions, width]; logits where the head cannot run apart
    balance_loss: Tensor | None = None  # weighted


def unwrapped(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model inside a PEFT one. Adapters live in its layers, so they still apply."""
    require(hasattr(model, "base_model"), f"The model is a {type(model).__name__}; give a transformers or PEFT model.")
    if not hasattr(model, "get_base_model"):
        return model
    require(not model.active_peft_config.is_prompt_learning, "Prompt-learning adapters cannot be packed; use LoRA.")
    return model.get_base_model()


def text_model(model: nn.Module) -> nn.Module:
    """The innermost transformers model around the token embeddings. Towers and heads lie outside it."""
    nested = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not nested:
        return model
    embeddings = nested[0].get_input_embeddings()
    return next(inner for inner in reversed(nested) if embeddings in inner.modules())


def layers(model: nn.Module) -> list[nn.Module]:
    """The text model's repeated blocks: its list of modules that holds the most parameters."""
    lists = [module for module in text_model(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=[]))


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Training or evaluation mode, and then each module's own mode again."""
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def evaluating(model: nn.Module) -> AbstractContextManager[None]:
    return in_mode(model, training=False)


@dataclass(frozen=True)
class Network:
    """`Network.plain` is right for any model. The probe returns one with all that it has checked turned on."""

    model: PreTrainedModel  # or a PEFT model around one
    stock: PreTrainedModel
    body: PreTrainedModel  # all but the head: the text model, or what joins it to its towers
    config: PretrainedConfig  # of the text model
    head: Head
    device: torch.device
    dtype: torch.dtype  # to compute in
    stock_attention: str
    token_inputs: tuple[str, ...]  # the extras that the model takes
    first_position: int
    balance: float  # the weight of the experts' balance loss
    recurrence: Recurrence
    indexers: Indexers
    vision: Vision | None  # if it is to see pictures

    body_output: type | None = None  # what the body returns, if the head can run apart from it
    packed: bool = False  # samples can share a row
    attention_choices: tuple[Choice, ...] = ()

    @classmethod
    def plain(
        cls,
        model: PreTrainedModel,
        head: Head,
        dtype: torch.dtype | None = None,
        balance: float | None = None,
        processor: Processor | None = None,
    ) -> "Network":
        stock = unwrapped(model)
        # With kernels from the Hub, each change between training and evaluation would swap the code that was probed.
        stock.use_kernels = False
        body = getattr(stock.base_model, "decoder", stock.base_model)
        config = stock.config.get_text_config()
        text = text_model(stock)
        weight = next(parameter for parameter in text.parameters() if parameter.is_floating_point())
        if balance is None and getattr(config, "output_router_logits", False):
            balance = getattr(config, "router_aux_loss_coef", None)
        # SDPA has no way to cap scores, and transformers then leaves the cap out.
        capped = getattr(config, "attn_logit_softcapping", None)
        positions = getattr(getattr(body, "embeddings", None), "position_embeddings", None)
        padding = getattr(positions, "padding_idx", None)
        accepted = inspect.signature(stock.forward).parameters
        blind = f"The data has pictures, and a {type(stock).__name__} cannot see"
        require(not processor or "pixel_values" in accepted, f"{blind}. Give the class that has the vision tower.")
        dtype = dtype or weight.dtype
        return cls(
            model=model,
            stock=stock,
            body=body,
            config=config,
            head=head,
            device=weight.device,
            dtype=dtype,
            stock_attention="eager" if capped else private.attention_of(config),
            token_inputs=tuple(name for name in head.token_inputs if name in accepted),
            first_position=0 if padding is None else padding + 1,  # RoBERTa counts from after its padding index
            balance=balance if balance and hasattr(config, "output_router_logits") else 0.0,
            recurrence=Recurrence(body),
            indexers=Indexers(text, config),
            vision=Vision(stock, processor, weight.device, dtype) if processor else None,
        )

    @property
    def chunked(self) -> bool:
        return self.body_output is not None

    @property
    def routes(self) -> bool:
        """Whether it is a mixture of experts."""
        return hasattr(self.config, "output_router_logits")

    @property
    def sharded(self) -> bool:
        return isinstance(self.stock, FSDPModule)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)

    @contextmanager
    def attending(self, packed: bool, segments: Segments | None = None) -> Iterator[None]:
        """With our kernels, or the model's own. A backward pass belongs inside too, since it may recompute.

        Convolutions and scans need the row's `segments` from here, and stay the model's own without them.
        """
        with Patches() as patches, without_cudnn():
            patches.attention(self.config, interface.NAME if packed else self.stock_attention)
            trains_on_gpu = segments is not None and torch.is_grad_enabled() and self.device.type == "cuda"
            if not packed and not trains_on_gpu:
                self.recurrence.use_reference_functions(patches)
            self.recurrence.apply(patches, segments if packed else None, self.device)
            if packed:
                self.indexers.skip(patches)
            yield

    @contextmanager
    def as_stock(self) -> Iterator[None]:
        """For calling the model itself, or its `generate`."""
        with self.attending(packed=False), self.autocast():
            yield

    def whole(self, work: Callable[[], T]) -> T:
        """Runs `work` with the embeddings and the head in place, which FSDP otherwise keeps in shards."""
        if not self.sharded:
            return work()
        result = self.stock.run(work)
        if not torch.is_grad_enabled():
            self.stock.reshard()
        return result

    def options(self, routed: bool = False) -> dict[str, bool]:
        options = {}
        if self.routes:
            options["output_router_logits"] = routed
        if hasattr(self.config, "use_cache"):
            options["use_cache"] = False
        return options

    def inputs(self, batch: Batch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, **self.options(routed=bool(self.balance))}
        inputs |= {name: batch.extras[name] for name in self.token_inputs if name in batch.extras}
        if self.packed:
            inputs["position_ids"] = batch.position_ids + self.first_position
            inputs["segments"] = batch.segments
            inputs["attention_choices"] = self.attention_choices
        else:
            inputs["attention_mask"] = batch.attention_mask
        return inputs

    def stock_inputs(self, sample: Sample) -> dict[str, Any]:
        """For one sample alone through the stock model."""
        arrays = {name: sample.extras[name] for name in self.token_inputs if name in sample.extras}
        arrays["input_ids"] = sample.input_ids
        inputs = {name: torch.tensor(array, device=self.device)[None] for name, array in arrays.items()}
        if self.vision and sample.pictures:
            inputs |= self.vision.stock_inputs(sample)
        return inputs | self.options()

    def seeing(self, inputs: PictureInputs | None) -> AbstractContextManager[dict[str, Any]]:
        """Gives the keywords for a pass's pictures, if it has any."""
        return self.vision.keywords(inputs) if self.vision and inputs else nullcontext({})

    def hidden(self, batch: Batch, **more_inputs: Any) -> Hidden:
        balanced = self.balance and len(batch.targets) and torch.is_grad_enabled()
        with self.seeing(batch.picture_inputs) as seen, self.attending(self.packed, batch.segments), self.autocast():
            inputs = self.inputs(batch) | seen
            if self.chunked:
                output = self.body(**inputs, **more_inputs)
                states = output.last_hidden_state
                if balanced:
                    output.last_hidden_state = states[:, :1]
                    output = self._head(output, attention_mask=batch.attention_mask, **self.options(routed=True))
            else:
                output = self.stock.forward(**inputs)
                states = output.logits
        return Hidden(states.flatten(0, -2), self.balance * output.aux_loss if balanced else None)

    def mix_row(self, segments: Segments, operation: Operation, tensors: Sequence[Tensor]) -> Tensor:
        """Runs a redirected operation as `hidden` would have, inside `attending` with the same `segments`."""
        if isinstance(operation, Rule):
            return interface.attend_row(segments, self.attention_choices, operation, *tensors)
        return self.recurrence.mix_row(operation, tensors)

    def features(self, batch: Batch, states: Tensor, sum_shards: Callable[[Tensor], Tensor]) -> Tensor:
        """[targets, width]. `sum_shards` sums a tensor over the ranks that share the row."""
        if not self.chunked:
            return self.head.target_logits(batch, states)
        return self.head.features(self.config, batch, states, sum_shards)

    def logits(self, features: Tensor) -> Tensor:
        """[n, vocabulary or classes]. The model's own code runs, so its scaling and capping of logits apply."""
        if self.body_output is None:
            return features
        with self.autocast():
            output = self._head(self.body_output(**self.head.body_output(self.body, features)), **self.options())
        return output.logits.flatten(0, -2)

    def _head(self, body_output: Any, **inputs: Any) -> Any:
        ids = torch.zeros(body_output.last_hidden_state.shape[:2], dtype=torch.long, device=self.device)
        with Patches() as patches:
            patches.override(self.body, lambda *_, **__: body_output)
            return self.stock.forward(input_ids=ids, **inputs)
