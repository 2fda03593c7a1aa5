"""The loss over a micro-batch's targets, a chunk of logits at a time."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from trainer.batch import Targets
from trainer.errors import UserError

CACHED_LOGITS = 2**20  # on CPU the loss sees this many at a time, so that its temporaries stay in the cache

TokenLoss = Callable[..., Tensor]  # logits, tokens and, by name, the targets' extras
Logits = Callable[[Tensor], Tensor]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def unreduced(hook: str, losses: object, count: int) -> Tensor:
    """A mean over one chunk cannot be weighted back into the step's mean, so it is refused."""
    if not isinstance(losses, Tensor) or losses.shape != (count,):
        found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise UserError(
            f"{hook} returned {found}, not [{count}]. It sees only part of a step, so a scalar would make the result "
            'depend on the layout. Return unreduced losses (reduction="none"); the loop weights and sums them.'
        )
    return losses


def token_losses(token_loss: TokenLoss, logits: Tensor, tokens: Tensor, **extras: Tensor) -> Tensor:
    return unreduced("token_loss", token_loss(logits.float(), tokens, **extras), len(tokens))


def _chunks(count: int, most: int) -> Iterator[slice]:
    """As few as will do, of even size."""
    size = -(-count // -(-count // most))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _pieces(
    loss: TokenLoss, logits: Tensor, targets: Targets, chunk: slice
) -> Iterator[tuple[slice, Callable[[Tensor], Tensor]]]:
    """Parts of a chunk: their rows in its logits, and the loss as a function of those rows alone."""
    tokens = targets.tokens[chunk]
    extras = {name: values[chunk] for name, values in targets.extras.items()}

    def of(rows: slice, piece: Tensor) -> Tensor:
        return loss(piece, tokens[rows], **{name: values[rows] for name, values in extras.items()})

    size = len(logits) if logits.is_cuda else max(CACHED_LOGITS // logits.shape[1], 1)
    for start in range(0, len(logits), size):
        rows = slice(start, start + size)
        yield rows, partial(of, rows)


@torch.no_grad()
def measure(head: Logits, of: TokenLoss, features: Tensor, targets: Targets, chunk: int) -> Tensor:
    """[targets, k] values, without gradients."""
    if not len(targets):
        return features.new_zeros(0, 1)

    def values(span: slice) -> Tensor:
        logits = head(features[span])
        return torch.cat([measured(logits[rows]) for rows, measured in _pieces(of, logits, targets, span)])

    return torch.cat([values(span) for span in _chunks(len(targets), chunk)]).view(len(targets), -1)


def backward(
    head: Logits, loss: TokenLoss, features: Tensor, targets: Targets, weights: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """The [targets, 1] losses, and the gradient of their weighted sum with respect to `features`.

    Each chunk goes forward and straight back, so its logits are made once and freed. The head's own gradient
    accumulates on the way.
    """
    if not len(targets):
        # FSDP needs the same parameters to have gradients on every rank.
        (head(features.new_zeros(1, features.shape[1], requires_grad=True)).sum() * 0).backward()
        return features.new_zeros(0, 1), torch.zeros_like(features)
    losses: list[Tensor] = []

    def grad_of(span: slice) -> Tensor:
        part = features.detach()[span].clone().requires_grad_()
        logits = head(part)
        # Each piece's gradient takes the place of its logits. The edge is taken first, as writing would replace it.
        edge = torch.autograd.graph.get_gradient_edge(logits)
        grad = logits.detach()
        for rows, piece_loss in _pieces(loss, grad, targets, span):
            piece = grad[rows]
            leaf = piece.detach().requires_grad_()
            values = piece_loss(leaf)
            values.backward(weights[span][rows].to(values.dtype))
            losses.append(values.detach())
            assert leaf.grad is not None
            if len(piece) == len(logits):
                grad = leaf.grad
            else:
                piece.copy_(leaf.grad)
        torch.autograd.backward([edge], [grad])
        assert part.grad is not None
        return part.grad

    grads = [grad_of(span) for span in _chunks(len(targets), chunk)]
    return torch.cat(losses)[:, None], torch.cat(grads)
