"""An encoder-decoder learns to reverse strings of letters, and shows where it looks.

One decoder cell does both jobs: it trains through `scan`, and decodes one step at a time.

    python examples/attention.py [--steps 600]
"""

import argparse
import string
from functools import partial

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from rich.text import Text
from torch import nn

import cellfuse

LETTERS = string.ascii_lowercase
START, LONGEST = len(LETTERS), 12


def sample(rows):
    """Sources `[T, B]`, their lengths `[B]`, and targets `[T, B]` with -100 for padding."""
    source = torch.randint(len(LETTERS), (LONGEST, rows))
    lengths = torch.randint(3, LONGEST + 1, (rows,))
    mirrored = lengths - 1 - torch.arange(LONGEST)[:, None]
    return source, lengths, source.gather(0, mirrored.clamp(min=0)).masked_fill(mirrored < 0, -100)


class Reverser(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(len(LETTERS) + 1, width)
        self.encoder = cellfuse.Recurrent(nn.GRUCell, width, width, bidirectional=True, strict=True)
        self.decoder = cellfuse.cells.AttentionLSTM(width, width, memory_size=2 * width, attention_size=width)
        self.readout = nn.Linear(self.decoder.output_size, len(LETTERS))

    def encode(self, source, lengths):
        """The decoder's keywords, and its first state."""
        encoded, _ = self.encoder(self.embed(source), lengths=lengths)
        memory = {"memory": encoded.transpose(0, 1), "memory_lengths": lengths}
        return memory, self.decoder.initial_state(len(lengths), **memory)

    def forward(self, source, lengths, target):
        """Logits `[T, B, letters]`, given the right letter before each."""
        memory, state = self.encode(source, lengths)
        previous = self.embed(F.pad(target[:-1].clamp(min=0), (0, 0, 1, 0), value=START))
        ys, _ = cellfuse.scan(partial(self.decoder, **memory), previous, state, lengths=lengths, strict=True)
        return self.readout(ys)

    @torch.no_grad()
    def decode(self, source, lengths):
        """Letters `[T, B]` and attention weights `[T, B, S]`, given the model's own letter before each."""
        memory, state = self.encode(source, lengths)
        keys = self.decoder.project_memory(**memory)
        letters, weights = [torch.full_like(lengths, START)], []
        for _ in source:
            y, state = self.decoder(self.embed(letters[-1]), state, **memory, keys=keys)
            letters.append(self.readout(y).argmax(-1))
            weights.append(state.weights)
        return torch.stack(letters[1:]), torch.stack(weights)


def plot(source, output, weights):
    """A column for each letter read, and a row for each letter written."""
    picture = Text("  " + " ".join(LETTERS[k] for k in source) + "\n")
    for letter, row in zip(output, weights.tolist()):
        picture.append(LETTERS[letter] + " ")
        picture.append("".join(2 * "·░▒▓█"[round(4 * weight)] for weight in row) + "\n", style="cyan")
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600, help="training steps")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    console, model = Console(), Reverser()
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)

    for _ in track(range(steps), "Training", console=console, transient=True):
        source, lengths, target = sample(32)
        loss = F.cross_entropy(model(source, lengths, target).flatten(0, 1), target.flatten())
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()

    source, lengths, target = sample(500)
    output, weights = model.decode(source, lengths)
    row = lengths.argmax()
    console.print(plot(source[:, row], output[:, row], weights[:, row]))
    right = ((output == target) | (target < 0)).all(0)
    console.print(f"Strings reversed without a mistake: {right.float().mean():.0%}")


if __name__ == "__main__":
    main()
