"""`jax.lax.scan` as a contender, with the whole call under one `jit`."""

import os
from collections.abc import Callable
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from benchmarks.peers.hoisted import Hoisted
from cellfuse.cli.harness import Contender

jax.config.update("jax_platforms", "cpu")


def _layer_norm(x, shape, gain, bias, eps):
    return jax.nn.standardize(x, -1, epsilon=eps) * gain + bias


OPS = SimpleNamespace(
    **{name: getattr(jnp, name) for name in ("concatenate", "exp", "maximum", "tanh", "where", "zeros")},
    **{name: getattr(jax.nn, name) for name in ("relu", "sigmoid", "softmax")},
    addmm=lambda bias, x, weight: bias + x @ weight,
    chunk=jnp.split,
    layer_norm=_layer_norm,
    linear=lambda x, weight, bias: x @ weight.T + bias,
    logsigmoid=jax.nn.log_sigmoid,
    permute=jnp.transpose,
    rsqrt=jax.lax.rsqrt,
    sin=jnp.sin,
)


def jax_peer(
    kind: Callable[..., Hoisted], leaves: dict[str, Tensor], output_gradient: Tensor | None
) -> Contender:
    cell = kind(OPS)

    def forward(p):
        inputs, constants, state = cell.before(p)
        _, ys = jax.lax.scan(lambda state, a: cell.step(constants, a, state)[::-1], state, inputs)
        return cell.after(ys)

    return jitted(forward, leaves, {}, output_gradient)


def jitted(
    forward: Callable, leaves: dict[str, Tensor], data: dict[str, Tensor], output_gradient: Tensor | None
) -> Contender:
    """`forward` takes `leaves` and `data` as one dict. Only the leaves get gradients."""
    os.environ["PJRT_NPROC"] = str(torch.get_num_threads())  # XLA sizes its pools once, on first use.

    @jax.jit
    def run(leaves, data, cotangent):
        if cotangent is None:
            return {"y": forward(leaves | data)}
        y, pull_back = jax.vjp(lambda leaves: forward(leaves | data), leaves)
        (gradients,) = pull_back(cotangent)
        return {"y": y} | {f"gradient of {name}": gradient for name, gradient in gradients.items()}

    arguments = jax.tree.map(
        lambda tensor: jnp.array(tensor.detach().numpy()), (leaves, data, output_gradient)
    )
    return Contender(lambda: jax.block_until_ready(run(*arguments)))
