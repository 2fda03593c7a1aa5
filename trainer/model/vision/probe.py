"""Checks the fast path for pictures against the model's own forward pass over its processor's output."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.batch import IGNORED, Batch, Sample
from trainer.data.render.pictures import made_up_sample
from trainer.errors import UserError, first_line
from trainer.model import probe
from trainer.model.attention.choose import Call
from trainer.model.kernel_check import Gather
from trainer.model.network import Network, evaluating, layers, text_model
from trainer.model.patches import Patches
from trainer.model.quiet import quietly
from trainer.model.vision.features import TOGETHER
from trainer.model.vision.inputs import Vision

Shard = Callable[[Batch], Batch]


@quietly()
def probe_pictures(
    findings: probe.Findings, vision: Vision, shard: Shard, sum_shards: probe.SumShards, all_gather: Gather
) -> probe.Findings:
    """`findings` are those for text. On the plain path, samples with pictures are not even padded."""
    trial = Trial(findings.network, vision)
    obstacle = findings.obstacle or _obstacle(findings, vision, trial, shard, sum_shards)
    if obstacle := next(filter(None, all_gather(obstacle)), None):
        vision.fast = False
        return probe.Findings(replace(findings.network, packed=False, attention_choices=()), obstacle, alone=True)
    vision.start_caching()
    return findings


def _obstacle(
    findings: probe.Findings, vision: Vision, trial: "Trial", shard: Shard, sum_shards: probe.SumShards
) -> str | None:
    vision.fast = True
    try:
        vision.two_way = trial.two_way(findings.calls)
        shards = list(map(shard, trial.batches(findings.shares)))
        vision.expect([own.picture_inputs for own in shards if own.picture_inputs])
        verdicts = [trial.agrees(own, sum_shards) for own in shards]  # all of them, since ranks meet in each
    except probe.Obstacle as obstacle:
        return str(obstacle)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # any model can arrive here
        return f"it fails on a packed row with pictures ({first_line(error)})"
    return None if all(verdicts) else "with pictures, its packed logits differ from its own"


class Trial:
    """A made-up sample through the stock model. Masks and positions are compared exactly, since in half precision
    a wrong one can change the logits by less than rounding does.
    """

    def __init__(self, network: Network, vision: Vision) -> None:
        self._network = network
        self._vision = vision
        # The first picture is encoded alone, so it takes more for two to share a call.
        self._sample = made_up_sample(vision.processor, 4 if TOGETHER[network.device.type] else 2)
        self._masks: list[Tensor | None] = []  # [queries, keys] for each layer
        self._positions: Tensor | None = None
        try:
            with torch.no_grad(), evaluating(network.model):
                self._logits = network.whole(self._run_stock)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # any model can arrive here
            raise UserError(
                f"The model fails on a picture from its own processor ({first_line(error)}). "
                "Check model.image_processor, and that the processor's files are this model's."
            ) from error

    def _run_stock(self) -> Tensor:
        network = self._network
        with Patches() as hooks, network.as_stock():
            for layer in layers(network.stock):
                hooks.hook(layer.register_forward_pre_hook(self._note_mask, with_kwargs=True))
            hooks.hook(text_model(network.stock).register_forward_pre_hook(self._note_positions, with_kwargs=True))
            logits = network.stock.forward(**network.stock_inputs(self._sample)).logits[0, :-1]
        return logits[torch.from_numpy(self._sample.labels[1:] != IGNORED)].float()

    def _note_mask(self, _: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        shape = (1, 1, len(self._sample), len(self._sample))
        masks = [value for value in (*inputs, *keywords.values()) if isinstance(value, Tensor) and value.shape == shape]
        seen = [mask if mask.dtype == torch.bool else mask == 0 for mask in masks]
        self._masks.append(seen[0][0, 0].cpu() if seen else None)

    def _note_positions(self, _: nn.Module, __: object, keywords: dict[str, Any]) -> None:
        self._positions = keywords.get("position_ids")

    def two_way(self, calls: Sequence[Call]) -> tuple[int | None, ...]:
        """The windows of the layers in which a picture's tokens see each other."""
        looks_ahead = [mask is not None and bool(mask.triu(1).any()) for mask in self._masks]
        if not any(looks_ahead):
            return ()
        windows = {call.rule.window for call, ahead in zip(calls, looks_ahead, strict=False) if ahead}
        expected = [self._mask(call.rule.window, call.rule.window in windows) for call in calls]
        same = (mask is None or torch.equal(mask, own) for mask, own in zip(self._masks, expected, strict=False))
        if looks_ahead != [call.rule.window in windows for call in calls] or not all(same):
            raise probe.Obstacle("its pictures need an attention mask of their own")
        return tuple(windows)

    def _mask(self, window: int | None, two_way: bool) -> Tensor:
        places = torch.arange(len(self._sample))
        distances = places[:, None] - places
        in_picture = torch.from_numpy(self._sample.input_ids == self._vision.processor.placeholder)
        runs = (~in_picture).cumsum(0)
        together = in_picture[:, None] & in_picture & (runs[:, None] == runs)
        return ((distances >= 0) | (together & two_way)) & (distances < (window or len(places)))

    def batches(self, shares: bool) -> list[Batch]:
        """The sample beside text, and beside itself with another last token, which no logit depends on."""
        (text,) = probe.samples(self._network, [3])
        text.labels[:] = IGNORED
        twin = replace(self._sample, input_ids=np.append(self._sample.input_ids[:-1], text.input_ids[0]))
        samples: list[Sample] = [text, self._sample, twin]
        return [probe.collated(self._network, samples, sharing) for sharing in {False, shares}]

    def agrees(self, shard: Batch, sum_shards: probe.SumShards) -> bool:
        network = self._network
        first_target = int(np.argmax(self._sample.labels != IGNORED)) - 1
        targets = shard.targets
        expected = self._logits[shard.position_ids.flatten()[targets.positions[targets.uses]] - first_target]
        with torch.no_grad(), evaluating(network.model):
            found = network.whole(lambda: probe.logits(network, shard.to(network.device), sum_shards))
        return self._has_own_positions(shard) and probe.is_close(network, found, expected)

    def _has_own_positions(self, shard: Batch) -> bool:
        if self._positions is None:
            return True
        assert shard.picture_inputs
        own = shard.owners > 0
        found = shard.picture_inputs.keywords.get("position_ids", shard.position_ids[None])[:, own]
        stock = self._positions.cpu().reshape(-1, len(self._sample))
        stock = stock[-len(found) :] if len(found) > 1 else stock  # some models put the plain positions first
        return bool((stock[:, shard.position_ids[own]] == found).all())
