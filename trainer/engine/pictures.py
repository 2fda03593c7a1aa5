"""Adds what its pictures need to a rank's part of a micro-batch, on the host."""

from dataclasses import replace

import numpy as np

from trainer.batch import Batch, Segments
from trainer.data.batching.two_way import two_way
from trainer.errors import UserError
from trainer.model.vision.inputs import Vision
from trainer.parallel.exchange import Exchange


def with_pictures(batch: Batch, shard: Batch, vision: Vision | None) -> Batch:
    if vision is None:
        raise UserError("The batch has pictures, which only a Trainer on data with pictures can run.")
    inputs = vision.lay_out(batch.samples, shard.input_ids, shard.owners, shard.position_ids)
    segments = _with_two_way(batch, shard.segments, vision) if vision.fast and vision.two_way else shard.segments
    return replace(shard, picture_inputs=inputs, segments=segments)


def _with_two_way(batch: Batch, own: Segments, vision: Vision) -> Segments:
    """`own` are the segments of this rank's part of the batch."""
    if isinstance(own.exchange, Exchange):
        whole = own.exchange.whole
        queries = own.exchange.kernel_queries
        keys = own.exchange.owned.flatten()
    else:
        whole = own
        queries = np.arange(batch.input_ids.numel())
        keys = queries
    in_picture = np.zeros(len(keys), bool)  # a sharded row may have been padded
    in_picture[: batch.input_ids.numel()] = batch.input_ids.flatten().numpy() == vision.processor.placeholder
    return replace(own, two_way=two_way(whole, in_picture, queries, keys, vision.two_way))
