"""What `cellfuse bench` runs: a model from either library, and batches of random data."""

import random
from argparse import Namespace
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cellfuse
from cellfuse.cli.arguments import RECOMPUTE

LIBRARIES = ("cellfuse", "torch")
RANDOM_BATCHES = 8
LOSS_SCALE = 1024.0  # without it, the gradient of a mean loss would vanish in float16


@dataclass(frozen=True)
class Batch:
    x: Tensor  # [T, B, input_size]
    labels: Tensor | None  # [T, B], if there is a loss
    gradient: Tensor | None  # of the loss, or else of the output; None runs forward only

    @property
    def entries(self) -> int:
        return self.x.shape[0] * self.x.shape[1]

    def first(self, steps: int) -> "Batch":
        """Shares this batch's memory."""
        x = self.x.detach()[:steps].requires_grad_(self.gradient is not None)
        if self.labels is not None:
            return Batch(x, self.labels[:steps], self.gradient)
        return Batch(x, None, None if self.gradient is None else self.gradient[:steps])

    def in_float32(self) -> "Batch":
        return Batch(self.x.float(), self.labels, None if self.gradient is None else self.gradient.float())


def make_batches(options: Namespace) -> list[Batch]:
    lengths = [options.seq_length]
    if options.lengths == "random":
        lengths = random.Random(0).choices(range(1, options.seq_length + 1), k=RANDOM_BATCHES)
    shape, dtype = (max(lengths), options.batch_size), getattr(torch, options.dtype)
    like = {"dtype": dtype, "device": options.device}
    x = torch.randn(*shape, options.input_size, **like)
    labels = torch.randint(options.vocab_size, shape, device=options.device) if options.vocab_size else None
    if options.forward_only:
        gradient = None
    elif options.vocab_size:
        gradient = torch.tensor(LOSS_SCALE, **like)
    else:
        gradient = torch.randn(*shape, options.hidden_size, **like)
    return [Batch(x, labels, gradient).first(steps) for steps in lengths]


class Model(nn.Module):
    """The network and the loss are those of `library`. The projection between them is always torch's."""

    def __init__(self, library: str, options: Namespace) -> None:
        super().__init__()
        name, dtype = options.cell.upper(), getattr(torch, options.dtype)
        sizes = (options.input_size, options.hidden_size, options.num_layers)
        if library == "cellfuse":
            settings = {"algorithm": options.algorithm, "recompute": RECOMPUTE[options.recompute]}
            self.rnn = getattr(cellfuse, name)(
                *sizes, dtype=dtype, strict=True, backend=options.backend, **settings
            )
        else:
            self.rnn = getattr(nn, name)(*sizes, dtype=dtype)
        self.loss = cellfuse.softmax_cross_entropy if library == "cellfuse" else F.cross_entropy
        if options.vocab_size:
            self.projection = nn.Linear(options.hidden_size, options.vocab_size, dtype=dtype)
        self.to(options.device)

    def run(self, batch: Batch) -> dict[str, Tensor]:
        """The work that is measured. Returns its results by name."""
        with torch.set_grad_enabled(batch.gradient is not None):
            last, _ = self.rnn(batch.x)
            results = {"the output": last.detach()}
            if batch.labels is not None:
                last = self.loss(self.projection(last.flatten(0, 1)), batch.labels.flatten())
                results["the loss"] = last.detach()
        if batch.gradient is not None:
            leaves = {"the input": batch.x, **dict(self.named_parameters())}
            gradients = torch.autograd.grad(last, list(leaves.values()), batch.gradient)
            results |= {f"the gradient of {name}": gradient for name, gradient in zip(leaves, gradients)}
        return results
