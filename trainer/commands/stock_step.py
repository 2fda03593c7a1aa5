"""What `verify` compares with: a step with each sample alone through the stock model, and plain products.

Every rank runs the whole step, so it owes nothing to the collator, the kernels or the reduction.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.batch import IGNORED, Sample, Step
from trainer.engine.arrange import arrange
from trainer.engine.engine import Engine
from trainer.model.network import layers
from trainer.model.patches import Patches
from trainer.parallel.gradients import local


@dataclass(frozen=True)
class Result:
    loss: float
    sample_losses: Tensor | None  # [samples] summed token losses, where a `sample_loss` reads them
    gradients: dict[str, Tensor]  # this rank's, on the host
    loss_scale: float  # which the gradients carry

    @classmethod
    def of(cls, model: nn.Module, loss: float, sample_losses: Tensor | None, loss_scale: float) -> "Result":
        gradients = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients[name] = local(gradient).detach().to("cpu", copy=True)
        return cls(loss, sample_losses, gradients, loss_scale)


@dataclass(frozen=True)
class StockStep:
    """A `sample_loss` is differentiated at the engine's `sample_losses`, which `verify` compares apart.

    A sum over hundreds of tokens is off by tenths in bf16, and DPO's sigmoid would scale a whole gradient by that.
    """

    engine: Engine
    step: Step
    loss_scale: float
    sample_losses: Tensor | None

    def run(self, jittered: bool = False) -> Result:
        """`jittered` moves the embeddings by about one rounding error, so that all later roundings fall anew."""
        network = self.engine.network
        plan = replace(self.engine.plan, tiled=False)
        if any(hasattr(module, "parameter_name") for module in network.model.modules()):
            plan = replace(plan, recomputed=len(layers(network.stock)))  # PEFT keeps a copy of adapted experts
        quantized = [module for module in network.model.modules() if _is_quantized(module)]
        network.model.zero_grad()
        with arrange(network.stock, plan), exact_products(quantized) as patches, network.attending(packed=False):
            if jittered:
                patches.hook(network.stock.get_input_embeddings().register_forward_hook(_Jitter(network.dtype)))
            return self._accumulate()

    def _accumulate(self) -> Result:
        objective = self.engine.objective
        total = 0.0
        all_losses = []
        for start in range(0, len(self.step.samples), objective.group_size):
            indices = range(start, start + objective.group_size)
            losses = torch.stack([self._summed_loss(self.step.samples[index]) for index in indices])
            all_losses.append(losses.detach())
            if self.sample_losses is not None:
                losses = losses - losses.detach() + self.sample_losses[indices.start : indices.stop]
            loss = objective.loss(losses, self.step, indices)
            (loss * self.loss_scale).backward()
            total += loss.item()
        return Result.of(self.engine.network.model, total, torch.cat(all_losses), self.loss_scale)

    def _summed_loss(self, sample: Sample) -> Tensor:
        network = self.engine.network
        objective = self.engine.objective

        def tensor(values: np.ndarray) -> Tensor:
            dtype = torch.float32 if values.dtype.kind == "f" else None
            return torch.tensor(values, dtype=dtype, device=network.device)

        extras = {}
        if objective.annotator and objective.annotation:
            extras[objective.annotation] = objective.annotator.alone(sample)
        with network.autocast():
            everywhere = network.stock(**network.stock_inputs(sample)).logits
        logits, labels = network.head.aligned(everywhere, tensor(sample.labels))
        trained = labels != IGNORED
        for name in objective.sample_extras:
            _, values = network.head.aligned(everywhere, tensor(sample.numbers(name)))
            extras[name] = values[trained]
        return objective.token_loss(logits[trained].float(), labels[trained], **extras).sum()


class _Jitter:
    def __init__(self, dtype: torch.dtype) -> None:
        self.size = torch.finfo(dtype).eps / 2
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, module: nn.Module, inputs: tuple[Tensor, ...], embeddings: Tensor) -> Tensor:
        noise = 2 * torch.rand(embeddings.shape, generator=self.generator).to(embeddings.device) - 1
        return (embeddings * (1 + self.size * noise)).to(embeddings.dtype)


def coarse_layers(model: nn.Module) -> list[nn.Linear]:
    """Those that round their inputs to 8 bits too: fp8's, and bitsandbytes' int8 ones."""
    linears = (module for module in model.modules() if isinstance(module, nn.Linear))
    return [layer for layer in linears if hasattr(layer, "fp8_weight") or hasattr(layer.weight, "SCB")]


def exact_products(linears: Iterable[nn.Module]) -> Patches:
    """The layers multiply by their dequantised weights, with none of their own code."""
    patches = Patches()
    for layer in linears:
        patches.override(layer, _dequantized_linear if _is_quantized(layer) else nn.Linear.forward)
    return patches


def _is_quantized(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module).__module__.startswith("bitsandbytes.")


def _dequantized_linear(layer: nn.Linear, states: Tensor) -> Tensor:
    from peft.utils.integrations import dequantize_bnb_weight

    def product(states: Tensor) -> Tensor:
        weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None)).to(states.dtype)
        return nn.functional.linear(states, weight, None if layer.bias is None else layer.bias.to(states.dtype))

    return checkpoint(product, states, use_reentrant=False)  # or backward would keep the whole model unquantised
