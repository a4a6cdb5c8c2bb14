"""A recurrent policy learns to remember a cue until the end of a corridor.

Episodes start and end anywhere in a rollout. The policy acts one step at a time; learning replays the whole
rollout in one `scan`, with `reset` marking where the episodes start.

    python examples/policy.py [--steps 150]
"""

import argparse

import torch
from rich.console import Console
from rich.progress import track
from torch import nn
from torch.distributions import Categorical

import cellfuse

ROWS, HORIZON, WIDTH = 64, 32, 32


class Corridors:
    """An episode's first step shows left or right. Turning that way at its last pays 1, the other way -1."""

    def __init__(self):
        self.first = torch.ones(ROWS, dtype=torch.bool)
        self.cue, self.remaining = self.draw()

    def draw(self):
        return torch.randint(2, (ROWS,)), torch.randint(3, 10, (ROWS,))

    def observe(self):
        """`[B, 2]`: the cue or zero, and whether this is the junction."""
        return torch.stack([self.first * (2.0 * self.cue - 1), (self.remaining == 0).float()], 1)

    def act(self, action):
        done = self.remaining == 0
        reward = done * torch.where(action == self.cue, 1.0, -1.0)
        cue, remaining = self.draw()
        self.first = done
        self.cue = torch.where(done, cue, self.cue)
        self.remaining = torch.where(done, remaining, self.remaining - 1)
        return reward


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = cellfuse.cells.LayerNormLSTM(2, WIDTH, forget_bias=1.0)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, observation, state):
        y, state = self.cell(observation, state)
        return self.head(y), state


@torch.no_grad()
def roll_out(policy, world, state):
    """Observations, episode starts, actions and rewards, each `[T, B, ...]`, and the state to go on from."""
    history = []
    for _ in range(HORIZON):
        observation, first = world.observe(), world.first
        logits, state = policy(observation, tuple(leaf.masked_fill(first[:, None], 0) for leaf in state))
        action = Categorical(logits=logits).sample()
        history.append((observation, first, action, world.act(action)))
    return [torch.stack(column) for column in zip(*history)], state


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=150, help="training steps, one for each rollout")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    console, policy, world = Console(), Policy(), Corridors()
    optimiser = torch.optim.Adam(policy.parameters(), lr=3e-3)
    state = policy.cell.initial_state(ROWS)

    for _ in track(range(steps), "Training", console=console, transient=True):
        (observations, firsts, actions, rewards), next_state = roll_out(policy, world, state)
        logits, _ = cellfuse.scan(policy, observations, state, reset=firsts, strict=True)
        # REINFORCE. Only the turn at the junction matters, so each action answers for its own reward.
        loss = -(Categorical(logits=logits).log_prob(actions) * rewards).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        state = next_state

    (*_, rewards), _ = roll_out(policy, world, state)
    console.print("A policy with no memory takes the correct turn half the time.")
    console.print(f"Correct turns: {(rewards > 0).sum() / (rewards != 0).sum():.0%}")


if __name__ == "__main__":
    main()
