"""A short causal convolution. One call takes the row as a single text, and the few seams are then done again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad
from transformers.activations import ACT2FN

from trainer.model.recurrent.row import Row


@dataclass(frozen=True)
class ConvolutionCall:
    """What a layer asks of a convolution."""

    channels: int
    width: int
    bias: bool
    activation: str | None
    dilation: int
    dtype: torch.dtype

    @property
    def output_bytes(self) -> int:
        return self.channels * self.dtype.itemsize


class Filter(NamedTuple):
    weight: Tensor  # [channels, width]
    bias: Tensor | None
    activation: str | None
    dilation: int

    def call(self, dtype: torch.dtype) -> ConvolutionCall:
        channels, width = self.weight.shape
        return ConvolutionCall(channels, width, self.bias is not None, self.activation, self.dilation, dtype)

    def activate(self, states: Tensor) -> Tensor:
        return states if self.activation is None else ACT2FN[self.activation](states)

    def apply(self, windows: Tensor) -> Tensor:
        """Returns the [n, channels] outputs, in fp32, for [n, width, channels] inputs."""
        out = (windows.float() * self.weight.T).sum(1)
        return self.activate(out if self.bias is None else out + self.bias)


ConvolutionKernel = Callable[[Tensor, Filter], Tensor]  # [tokens, channels] in and out


def convolve(row: Row, kernel: ConvolutionKernel, states: Tensor, taps: Filter) -> Tensor:
    """[tokens, channels] in and out. Ranks trade only the tokens around the seams."""
    seams = row.seams(taps.weight.shape[1], taps.dilation)
    table = states.new_zeros(seams.table_size, states.shape[1])
    table = table.index_copy(0, seams.slots, states.index_select(0, seams.held))
    if row.shards:
        table = row.shards.all_reduce(table)
    windows = table.index_select(0, seams.windows.flatten()).unflatten(0, seams.windows.shape)
    out = kernel(states, taps).to(states.dtype)
    return out.index_copy(0, seams.positions, taps.apply(windows).to(states.dtype))


def depthwise(states: Tensor, taps: Filter) -> Tensor:
    """In torch alone. As an image with its channels last, the row needs no transposed copy."""
    channels, width = taps.weight.shape
    padded = pad(states.to(taps.weight.dtype), (0, 0, (width - 1) * taps.dilation, 0))
    image = padded[None, None].permute(0, 3, 1, 2)
    out = conv2d(image, taps.weight[:, None, None], taps.bias, dilation=(1, taps.dilation), groups=channels)
    return taps.activate(out.permute(0, 2, 3, 1).reshape(states.shape))
