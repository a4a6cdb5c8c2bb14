"""The library cells as a careful person writes them for speed, with all that can be hoisted before the loop.

The peers of the cells suite run these. Each is written once, over `ops`: the few functions in which torch
and JAX differ. `p` holds the library cell's parameters by name, the input `x`, and any `memory`.
"""

from abc import ABC, abstractmethod
from types import SimpleNamespace

import torch
import torch.nn.functional as F

TORCH_OPS = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("addmm", "chunk", "concatenate", "permute", "where", "zeros")},
    **{name: getattr(torch, name) for name in ("exp", "maximum", "relu", "sigmoid", "softmax", "tanh")},
    **{name: getattr(torch, name) for name in ("rsqrt", "sin")},
    **{name: getattr(F, name) for name in ("layer_norm", "linear", "logsigmoid")},
)


class Hoisted(ABC):
    def __init__(self, ops):
        self.ops = ops

    @abstractmethod
    def before(self, p):
        """The inputs of all steps `[T, ...]`, the constants that the steps share, and the first state."""

    @abstractmethod
    def step(self, constants, a, state):
        """The output and the next state."""

    def after(self, ys):
        return ys

    def loop(self, step, p):
        """The outputs of a Python loop in torch. `step` is this cell's, or that compiled."""
        inputs, constants, state = self.before(p)
        ys = []
        for a in inputs.unbind():
            y, state = step(constants, a, state)
            ys.append(y)
        return self.after(torch.stack(ys))

    def project(self, p):
        return self.ops.linear(p["x"], p["weight_ih"], p["bias_ih"] + p["bias_hh"])

    def zeros(self, p):
        return self.ops.zeros((p["x"].shape[1], p["weight_hh"].shape[1]))

    def lstm_gates(self, z, c):
        ops = self.ops
        i, f, g, o = ops.chunk(z, 4, -1)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        return ops.sigmoid(o) * ops.tanh(c), c


class LayerNormLSTM(Hoisted):
    def before(self, p):
        constants = p["weight_hh"].T, p["norm_gates.weight"], p["norm_gates.bias"]
        return self.project(p), constants, (self.zeros(p), self.zeros(p))

    def step(self, constants, a, state):
        (weight, gain, bias), (h, c) = constants, state
        z = self.ops.addmm(a, h, weight)
        h, c = self.lstm_gates(self.ops.layer_norm(z, z.shape[-1:], gain, bias, 1e-4), c)
        return h, (h, c)


class MILSTM(Hoisted):
    def before(self, p):
        a = self.ops.linear(p["x"], p["weight_ih"], p["bias_ih"])
        constants = [p["weight_hh"].T, p["bias_hh"], p["alpha"], p["beta_hh"], p["beta_ih"], p["bias_gates"]]
        return a, constants, (self.zeros(p), self.zeros(p))

    def step(self, constants, a, state):
        (weight, bias, alpha, beta_hh, beta_ih, bias_gates), (h, c) = constants, state
        r = self.ops.addmm(bias, h, weight)
        h, c = self.lstm_gates((alpha * a + beta_hh) * r + beta_ih * a + bias_gates, c)
        return h, (h, c)


class LiGRU(Hoisted):
    def before(self, p):
        return self.project(p), p["weight_hh"].T, self.zeros(p)

    def step(self, weight, a, h):
        ops = self.ops
        update, new = ops.chunk(ops.addmm(a, h, weight), 2, -1)
        new = ops.relu(new)
        h = new + ops.sigmoid(update) * (h - new)
        return h, h


class SLSTM(Hoisted):
    """Heads are the leading axis inside the loop, so that a step is one batched product and no transpose."""

    def before(self, p):
        (steps, rows, _), width = p["x"].shape, p["weight_hh"].shape[1]
        blocks = self.ops.permute(p["weight_hh"].reshape(4, -1, width, width), (1, 3, 0, 2))
        a = self.ops.permute(self.project(p).reshape(steps, rows, 4, -1, width), (0, 3, 1, 2, 4))
        heads = len(blocks)
        state = tuple(self.ops.zeros((heads, rows, width)) for _ in range(4))
        return a.reshape(steps, heads, rows, -1), blocks.reshape(heads, width, -1), state

    def step(self, blocks, a, state):
        ops, (h, c, n, m) = self.ops, state
        log_i, f, g, o = ops.chunk(a + h @ blocks, 4, -1)
        log_f = ops.where(n == 0, log_i, ops.logsigmoid(f) + m)
        m = ops.maximum(log_f, log_i)
        i, f = ops.exp(log_i - m), ops.exp(log_f - m)
        c, n = f * c + i * ops.tanh(g), f * n + i
        h = ops.sigmoid(o) * c / n
        return h, (h, c, n, m)

    def after(self, ys):
        steps, _, rows, _ = ys.shape
        return self.ops.permute(ys, (0, 2, 1, 3)).reshape(steps, rows, -1)


class AttentionLSTM(Hoisted):
    """The keys are hoisted too, and h and the context share one product."""

    def before(self, p):
        ops, memory = self.ops, p["memory"]
        weight = ops.concatenate([p["weight_hh"], p["weight_context"]], -1).T
        keys = ops.linear(memory, p["key.weight"], p["key.bias"] + p["query.bias"])
        constants = weight, p["query.weight"].T, p["score.weight"][0], keys, memory
        return self.project(p), constants, (ops.zeros((len(memory), len(weight))), self.zeros(p))

    def step(self, constants, a, state):
        ops, (weight, query, score, keys, memory), (y, c) = self.ops, constants, state
        h, c = self.lstm_gates(ops.addmm(a, y, weight), c)
        attention = ops.softmax(ops.tanh(keys + (h @ query)[:, None]) @ score, -1)
        y = ops.concatenate([h, (attention[:, None] @ memory)[:, 0]], -1)
        return y, (y, c)
