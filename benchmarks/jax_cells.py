"""The gallery's cells in JAX, as a jitted `lax.scan` with the input's product hoisted by hand.

Each takes the weights by their torch names and the first state, and gives what is done to all the
frames at once, and then the step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import torch
from jax.nn import log_sigmoid, sigmoid, silu, softmax, softplus

from benchmarks.timing import Job

Weights = dict[str, Any]


def _linear(w: Weights, name: str, x: Any, columns: slice = slice(None), bias: bool = True) -> Any:
    y = x @ w[f"{name}.weight"][:, columns].T
    return y + w[f"{name}.bias"] if bias and f"{name}.bias" in w else y


def _norm(w: Weights, name: str, x: Any) -> Any:
    normal = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-3)
    return normal * w[f"{name}.1.weight"] + w[f"{name}.1.bias"]


def _slstm(w: Weights, frames: Any, first: Any) -> Any:
    def step(state: Any, projected: Any) -> Any:
        h, c, n, m = state
        mixed = jnp.einsum("bki,kigo->bgko", h.reshape(len(h), len(w["mix"]), -1), w["mix"])
        i, f, z, o = jnp.split(projected + mixed.reshape(len(h), -1), 4, 1)
        f = log_sigmoid(f) + m
        m = jnp.maximum(f, i)
        i, f = jnp.exp(i - m), jnp.exp(f - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = sigmoid(o) * c / jnp.maximum(n, 1e-6)
        return (h, c, n, m), h

    return jax.lax.scan(step, first, _linear(w, "project", frames))[1]


def _rssm(w: Weights, frames: Any, first: Any) -> Any:
    own, given = slice(-frames.shape[-1]), slice(-frames.shape[-1], None)

    def step(state: Any, projected: Any) -> Any:
        h, z = state["h"], state["z"]
        entered = _linear(w, "enter.0", z.reshape(len(h), -1), own) + projected[0]
        both = jnp.concatenate([silu(_norm(w, "enter", entered)), h], 1)
        reset, candidate, update = jnp.split(_norm(w, "gates", _linear(w, "gates.0", both)), 3, 1)
        update = sigmoid(update - 1)
        h = update * jnp.tanh(sigmoid(reset) * candidate) + (1 - update) * h
        observed = silu(_norm(w, "observe", _linear(w, "observe.0", h, own) + projected[1]))
        odds = 0.99 * softmax(_linear(w, "logits", observed).reshape(z.shape)) + 0.01 / z.shape[-1]
        z = jax.nn.one_hot(odds.argmax(-1), z.shape[-1]) + (odds - jax.lax.stop_gradient(odds))
        return {"h": h, "z": z}, jnp.concatenate([h, z.reshape(len(h), -1)], 1)

    projected = [_linear(w, name, frames, given) for name in ("enter.0", "observe.0")]
    return jax.lax.scan(step, first, projected)[1]


def _ealstm(w: Weights, frames: Any, first: Any) -> Any:
    input_gate = sigmoid(_linear(w, "input_gate", first[2]))

    def step(state: Any, projected: Any) -> Any:
        f, o, g = jnp.split(projected + _linear(w, "mix", state[0]), 3, 1)
        c = sigmoid(f) * state[1] + input_gate * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return jax.lax.scan(step, first[:2], _linear(w, "project", frames))[1]


def _mclstm(w: Weights, frames: Any, first: Any) -> Any:
    names, features = ("redistribute", "input_gate", "output_gate"), frames.shape[-1]

    def step(c: Any, now: Any) -> Any:
        seen = c / (jnp.abs(c).sum(1, keepdims=True) + 1e-5)
        moves, enters, leaves = (
            now[name] + _linear(w, name, seen, slice(features, None), False) for name in names
        )
        moves = softmax(moves.reshape(*c.shape, -1))
        mass = jnp.einsum("bi,bij->bj", c, moves) + now["mass"] * softmax(enters)
        return (1 - sigmoid(leaves)) * mass, sigmoid(leaves) * mass

    projected = {name: _linear(w, name, frames, slice(features)) for name in names}
    return jax.lax.scan(step, first, {**projected, "mass": jnp.abs(frames[..., :1])})[1]


def _cfc(w: Weights, frames: Any, first: Any) -> Any:
    features = frames.shape[-1] - 1

    def step(h: Any, now: Any) -> Any:
        shared = now[0] + _linear(w, "backbone", h, slice(features, None), False)
        shared = 1.7159 * jnp.tanh(2 / 3 * shared)
        early, late, rate, shift = (
            _linear(w, n, shared) for n in ("early", "late", "rate", "shift")
        )
        gate = sigmoid(rate * now[1] + shift)
        h = jnp.tanh(early) * (1 - gate) + jnp.tanh(late) * gate
        return h, h

    projected = _linear(w, "backbone", frames[..., :-1], slice(features))
    return jax.lax.scan(step, first, (projected, frames[..., -1:]))[1]


def _ltc(w: Weights, frames: Any, first: Any) -> Any:
    unfolds = 6
    weights = {name: softplus(w[f"{name}.weight"]) for name in ("sensory", "inner")}
    inertia, leak = softplus(w["capacitance"]) * unfolds, softplus(w["leak"])

    def synapses(name: str, v: Any) -> Any:
        drive = w[f"{name}.steepness"] * (v[..., None] - w[f"{name}.middle"])
        opened = weights[name] * sigmoid(drive)
        return (opened * w[f"{name}.reversal"]).sum(-2), opened.sum(-2)

    def step(v: Any, sensed: Any) -> Any:
        for _ in range(unfolds):
            pull, weight = synapses("inner", v)
            v = (inertia * v + leak * w["rest"] + pull + sensed[0]) / (
                inertia + leak + weight + sensed[1]
            )
        return v, v

    return jax.lax.scan(step, first, synapses("sensory", frames))[1]


def _mingru(w: Weights, frames: Any, first: Any) -> Any:
    def step(h: Any, projected: Any) -> Any:
        update, candidate = jnp.split(projected, 2, 1)
        h = (1 - sigmoid(update)) * h + sigmoid(update) * candidate
        return h, h

    return jax.lax.scan(step, first, _linear(w, "project", frames))[1]


def _lstm(w: Weights, frames: Any, first: Any) -> Any:
    def step(state: Any, projected: Any) -> Any:
        i, f, g, o = jnp.split(projected + state[0] @ w["weight_hh"].T, 4, 1)
        c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return jax.lax.scan(step, first, frames @ w["weight_ih"].T + w["bias_ih"] + w["bias_hh"])[1]


_CELLS: dict[str, Callable[..., Any]] = {
    "SLSTM": _slstm,
    "RSSM": _rssm,
    "EALSTM": _ealstm,
    "MCLSTM": _mclstm,
    "CfC": _cfc,
    "LTC": _ltc,
    "MinGRU": _mingru,
    "PlainLSTM": _lstm,
}


def job(cell: torch.nn.Module, frames: torch.Tensor, state: Any, grad: torch.Tensor | None) -> Job:
    """Gives the outputs; with `grad`, also the gradients of the frames and of each parameter."""
    names, run = [name for name, _ in cell.named_parameters()], _CELLS[type(cell).__name__]

    def train(w: Weights, frames: Any, state: Any, grad: Any) -> Any:
        outputs, pull_back = jax.vjp(lambda w, frames: run(w, frames, state), w, frames)
        d_weights, d_frames = pull_back(grad)
        return outputs, d_frames, *(d_weights[name] for name in names)

    given = (dict(cell.named_parameters()), frames, state) + (() if grad is None else (grad,))
    given = jax.tree.map(lambda tensor: jnp.asarray(tensor.detach().numpy()), given)
    compiled = jax.jit(run if grad is None else train)
    return lambda: jax.block_until_ready(compiled(*given))


def as_tensors(results: Any) -> Any:
    return jax.tree.map(lambda array: torch.from_numpy(numpy.array(array)), results)
