"""Small losses that the proof of independence must refuse, for the true cause, and others that it must accept."""

from functools import reduce
from types import FunctionType

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import pallas as pl

import perex
from perex._analysis.independence.rules import RULES
from tests.reference import close, integers, loop, normal

P, X, Y = {"w": normal(8, 6) / 2, "b": normal(6)}, normal(7, 8), integers(6, 7)


def logits(p, x):
    return x @ p["w"] + p["b"]


def losses(p, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits(p, x), y)


def loss(p, x, y):
    return losses(p, x, y).mean()


def centred(h):
    return h - h.mean(0)


def through_a_ref(h):
    mean = jax.new_ref(jnp.zeros(h.shape[1:]))
    mean[...] = h.mean(0)
    return h - mean[...]


def in_shard_map(f):
    mesh = jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P(None, "model"), out_specs=jax.P(None, "model"))


def with_backward_rule(rule):
    f = jax.custom_vjp(lambda h: h)
    f.defvjp(lambda h: (h, None), lambda _, g: (rule(g),))
    return f


def halved(x, until_all):
    """Halves each row until it is small, and with `until_all`, for as long as any other is not."""
    is_large = lambda x: jnp.abs(x).max(1) > 1
    step = lambda x: x / 2 if until_all else jnp.where(is_large(x)[:, None], x / 2, x)
    return lax.while_loop(lambda x: is_large(x).any(), step, x)


def tokens(p, x):
    """[B, 2, 3]"""
    return logits(p, x).reshape(len(x), 2, 3)


def square(p, x):
    return logits(p, x)[:, :4].reshape(-1, 2, 2)


def with_forward_rule(rule):
    f = jax.custom_jvp(lambda h: h)
    f.defjvp(lambda primals, tangents: (primals[0], rule(tangents[0])))
    return f


def fused_mean(shares):
    f = jax.custom_vjp(lambda v: v.mean())
    f.defvjp(lambda v: (v.mean(), v), lambda v, g: (g * shares(v),))
    return f


@jax.custom_vjp
def sum_and_count(v, mask):
    return (v * mask).sum(), mask.sum(dtype=v.dtype)


sum_and_count.defvjp(lambda v, mask: (sum_and_count(v, mask), mask), lambda mask, g: (g[0] * mask, None))


def routed(p, x, y, *, sizes=None, back=jnp.argsort):
    flat, experts = x.reshape(-1, 4), (x.reshape(-1, 4)[:, 0] > 0).astype(int)
    order = jnp.argsort(experts)
    sizes = jnp.bincount(experts, length=2) if sizes is None else sizes(flat)
    return jnp.sin(lax.ragged_dot(flat[order], p["w"].reshape(2, 4, 6), sizes)[back(order)] * flat[:, :1]).sum()


MIXING = {
    "normalised": lambda p, x, y: jnp.sin(logits(p, x) - logits(p, x).mean(0)).sum(),
    "advantages": lambda p, x, y: (losses(p, x, y) * (y - y.mean())).mean(),
    "scaled inputs": lambda p, x, y: loss(p, x / x.max(), y),
    "contrastive": lambda p, x, y: jax.nn.logsumexp(logits(p, x) @ logits(p, x).T, 1).mean(),
    "broadcast by mistake": lambda p, x, y: ((logits(p, x)[:, :1] - y) ** 2).mean(),
    "rolled": lambda p, x, y: (logits(p, x) * jnp.roll(logits(p, x), 1, 0)).sum(),
    "reversed": lambda p, x, y: loss(p, x + x[::-1], y),
    "differences": lambda p, x, y: (jnp.diff(logits(p, x), axis=0) ** 2).sum(),
    "cumulative": lambda p, x, y: jnp.cumsum(losses(p, x, y)).sum(),
    "shifted negatives": lambda p, x, y: (logits(p, x) * logits(p, x)[(jnp.arange(len(x)) + 1) % len(x)]).sum(),
    "messages": lambda p, x, y: loss(p, jax.ops.segment_sum(x, y, len(x)), y),
    "mapped pairs": lambda p, x, y: jax.lax.map(lambda z: jax.nn.logsumexp(logits(p, x) @ z), logits(p, x)).sum(),
    "smoothed": lambda p, x, y: loss(p, jax.lax.reduce_window(x, 0.0, jax.lax.add, (3, 1), (1, 1), "SAME"), y),
    "spectrum": lambda p, x, y: loss(p, jnp.fft.fft2(x).real, y),
    "dice": lambda p, x, y: (nn.sigmoid(logits(p, x)) * y[:, None]).sum() / (nn.sigmoid(logits(p, x)).sum() + y.sum()),
    "correlations": lambda p, x, y: ((logits(p, x).T @ logits(p, x)) ** 2).sum(),
    "nuclear norm": lambda p, x, y: jnp.linalg.norm(jnp.tile(logits(p, x), 2), "nuc"),
    "orthogonalised": lambda p, x, y: jnp.sin(jnp.linalg.qr(jnp.tile(logits(p, x), 2))[1]).sum(),
    "two readings of one mean": lambda p, x, y: ((m := logits(p, x).mean(0)) @ X[0, :6]) * (m @ X[1, :6]),
    "two entries of one mean": lambda p, x, y: (m := logits(p, x).mean(0))[p["b"].argmax()] * m[p["b"].argmin()],
    "the product of means": lambda p, x, y: logits(p, x).mean(0).prod(),
    "sums that differ by an axis": lambda p, x, y: (h := square(p, x)).max(1).mean() * h.max(2).mean(),
    "sums that differ by a transpose": lambda p, x, y: ((h := square(p, x)) * h).mean() * (h * h.mT).mean(),
    "a root at each step": lambda p, x, y: lax.map(lambda h: jnp.sqrt((h**2).mean()), logits(p, x).T).sum(),
    "a count at each step": lambda p, x, y: lax.map(lambda h: h.mean(where=h > 0), logits(p, x).T).sum(),
    "a penalty at each layer": lambda p, x, y: lax.scan(
        lambda c, _: ((jnp.sin(c[0]), c[1] + c[0].mean() ** 2), None), (logits(p, x), 0.0), length=3
    )[0][1],
    "in a forward rule": lambda p, x, y: jnp.sin(with_forward_rule(centred)(logits(p, x))).sum(),
    "a backward rule that rolls": lambda p, x, y: jnp.sin(
        with_backward_rule(lambda g: jnp.roll(g, 1, 0))(logits(p, x))
    ).sum(),
    "a fused mean that reweights": lambda p, x, y: fused_mean(nn.softmax)(losses(p, x, y)),
    "partners": lambda p, x, y: loss(p, x + x[y], y),
    "recurrent": lambda p, x, y: jax.lax.scan(lambda c, v: (c / 2 + v, c * v), 0.0, losses(p, x, y))[1].sum(),
    "in a scan": lambda p, x, y: loss(p, jax.lax.scan(lambda h, _: (h - h.mean(0), None), x, length=2)[0], y),
    "in a remat": lambda p, x, y: loss(p, jax.checkpoint(lambda h: h - h.mean(0))(x), y),
    "covariance": lambda p, x, y: (y * losses(p, x, y)).mean() - y.mean() * loss(p, x, y),
    "balance": lambda p, x, y: (nn.one_hot(y, 6).mean(0) * nn.softmax(logits(p, x)).mean(0)).sum(),
    "tanh of sums": lambda p, x, y: jnp.tanh(logits(p, x).sum(0)).sum(),
    "two functions": lambda p, x, y: jnp.log(loss(p, x, y)) + jnp.sin(logits(p, x).mean()),
    "worst example": lambda p, x, y: losses(p, x, y).max(),
    "hardest half": lambda p, x, y: lax.top_k(losses(p, x, y), (len(x) + 1) // 2)[0].sum(),
    "ranks": lambda p, x, y: (jnp.argsort(jnp.argsort(x[:, 0])) * losses(p, x, y)).sum(),
    "over the largest weight": lambda p, x, y: (y / y.max() * losses(p, x, y)).mean(),
    "a branch for the batch": lambda p, x, y: loss(p, lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), y),
    "a choice for the batch": lambda p, x, y: jnp.where(y.sum() > 3, losses(p, x, y), 0).sum(),
    "a loop for the batch": lambda p, x, y: loss(p, halved(x, until_all=True), y),
    "a ref": lambda p, x, y: loss(p, through_a_ref(x), y),
    "in a shard_map": lambda p, x, y: loss(p, in_shard_map(centred)(x), y),
    "in a custom_jvp": lambda p, x, y: loss(p, nn.softmax(x, 0), y),
    "in a backward rule": lambda p, x, y: jnp.sin(with_backward_rule(centred)(logits(p, x))).sum(),
    "a flat shift": lambda p, x, y: (jnp.diff(tokens(p, x).reshape(-1, 3), axis=0) ** 2).sum(),
    "a flat roll": lambda p, x, y: (jnp.roll(logits(p, x), 1) * logits(p, x)).sum(),
    "a wrong reshape": lambda p, x, y: (logits(p, x).reshape(6, -1).T * logits(p, x)).sum(),
    "the first example": lambda p, x, y: losses(p, x, y)[0],
    "every other example": lambda p, x, y: losses(p, x, y)[::2].sum(),
    "a first row of zeros": lambda p, x, y: loss(p, x.at[0].set(0), y),
    "a solve across examples": lambda p, x, y: jnp.linalg.solve(x @ x.T + 1, logits(p, x)).sum(),
    "a decomposition": lambda p, x, y: jnp.linalg.svd(logits(p, x), compute_uv=False).sum(),
    "rows that are not put back": lambda p, x, y: routed(p, x, y, back=lambda order: order),
    "experts of a fixed capacity": lambda p, x, y: routed(p, x, y, sizes=lambda flat: jnp.full(2, len(flat) // 2)),
    "sizes of other groups": lambda p, x, y: routed(
        p, x, y, sizes=lambda flat: jnp.bincount((flat[:, 1] > 0).astype(int), length=2)
    ),
    "a neighbour by label": lambda p, x, y: (losses(p, x, y)[jnp.arange(len(y)) + y] * y).sum(),
}


@pytest.mark.parametrize("name", MIXING)
def test_losses_that_mix_examples_are_refused(name):
    fun = MIXING[name]
    message = r"test_independence.py:\d+ (pools|is not linear|computes a value|moves|picks|combines)"
    with pytest.raises(ValueError, match=message):
        perex.per_example_grad_norm(fun)(P, X, Y)
    with pytest.raises(ValueError, match=message):
        perex.per_example_grad_norm(fun, assume_independent=True)(P, X, Y)


LABELS = np.zeros(99, int) + (np.arange(99) > 5)
place = lambda x: jnp.arange(len(x))
wide = lambda p, x: jnp.sin(jnp.tile(logits(p, x), 2))
OTHER_CAUSES = {
    "padding by place": (lambda p, x, y: jnp.where(place(x) < 5, losses(p, x, y), 0).sum(), "its place"),
    "a discount": (lambda p, x, y: (0.5 ** place(x) * losses(p, x, y)).sum(), "its place"),
    "labels that begin alike": (lambda p, x, y: loss(p, x, LABELS[: len(x)]), "its place"),
    "a parameter for each place": (lambda p, x, y: ((p["w"][place(x)] - x[:, :6]) ** 2).sum(), "its place"),
    "flat positions": (lambda p, x, y: jnp.sin(logits(p, x).ravel() + jnp.arange(6 * len(x))).sum(), "its place"),
    "weights that cancel": (lambda p, x, y: jnp.average(losses(p, x, y), weights=y + 1), "they cancel"),
    "normalised weights": (lambda p, x, y: (losses(p, x, y) * ((y + 1) / (y + 1).sum())).sum(), "they cancel"),
    "weights in a product": (lambda p, x, y: losses(p, x, y) @ x[:, 0] ** 2 / (x[:, 0] ** 2).sum(), "they cancel"),
    "weights on tokens": (
        lambda p, x, y: jnp.average(logits(p, x), weights=(y + 1)[:, None] * (x[:, :6] > 0)),
        "they cancel",
    ),
    "weights beside an ignored label": (
        lambda p, x, y: (
            jnp.where(y > 0, losses(p, x, y) * (w := jnp.arange(6.0)[y]), 0).sum() / jnp.where(y > 0, w, 0).sum()
        ),
        "they cancel",
    ),
    "weights of one-hot labels": (
        lambda p, x, y: jnp.average(losses(p, x, y), weights=(nn.one_hot(y, 6) * X[0, :6]).sum(1)),
        "they cancel",
    ),
    "weighted least squares": (
        lambda p, x, y: ((logits(p, x) / (y + 1)[:, None]) ** 2).sum() / (1 / (y + 1) ** 2).sum(),
        "they cancel",
    ),
    "as many outputs as examples": (lambda p, x, y: wide(p, x)[:, : len(x)].sum(), "size of the batch"),
    "fewer outputs than examples": (lambda p, x, y: logits(p, x)[:, : len(x)].mean(), "size of the batch"),
    "a rule that counts the entries": (
        lambda p, x, y: jnp.sin(with_backward_rule(lambda g: g / g.size**0.5)(logits(p, x))).sum(),
        "size of the batch",
    ),
    "an index from the size": (lambda p, x, y: wide(p, x)[:, len(x) - 1].sum(), "size of the batch"),
    "the top so many": (lambda p, x, y: lax.top_k(wide(p, x), len(x))[0].sum(), "size of the batch"),
    "a mask from the size": (lambda p, x, y: (wide(p, x) * (jnp.arange(12) < len(x))).sum(), "size of the batch"),
    "a power from the size": (lambda p, x, y: (wide(p, x) ** len(x)).sum(), "size of the batch"),
    "a step for each example": (
        lambda p, x, y: lax.fori_loop(0, len(x), lambda _, h: jnp.sin(h), logits(p, x)).sum(),
        "size of the batch",
    ),
    "a layer for each example": (
        lambda p, x, y: reduce(lambda h, _: jnp.sin(h), range(len(x)), logits(p, x)).sum(),
        "size of the batch",
    ),
    "a sum and a mean": (lambda p, x, y: loss(p, x, y) + (logits(p, x) ** 2).sum(), "scaled differently"),
    "two counts": (
        lambda p, x, y: logits(p, x).mean(where=x[:, :6] > 0) + (logits(p, x) ** 2).mean(where=x[:, 2:] > 0),
        "scaled differently",
    ),
    "a temperature": (lambda p, x, y: loss(p, x / len(x), y), "size of the batch"),
    "a scale inside": (lambda p, x, y: jnp.sin(logits(p, x) * len(x)).sum(), "size of the batch"),
    "a shift inside": (lambda p, x, y: jnp.sin(logits(p, x) + np.log(len(x))).sum(), "size of the batch"),
    "a branch": (lambda p, x, y: loss(p, jnp.tanh(x) if len(x) > 1 else x, y), "other steps"),
    "a branch for large batches": (lambda p, x, y: loss(p, jnp.tanh(x) if len(x) > 5 else x, y), "other steps"),
    "a squeeze before an axis": (
        lambda p, x, y: nn.softmax(tokens(p, x)[:, [0, 1, 0], :, None].squeeze(), 1).max((-1, -2)).sum(),
        "squeeze",
    ),
    "a squeeze before a broadcast": (
        lambda p, x, y: (jnp.expand_dims(logits(p, x)[:, :2, None].squeeze(), 1) * x[:, :4].reshape(-1, 2, 2)).sum(),
        "squeeze",
    ),
}


@pytest.mark.parametrize("name", OTHER_CAUSES)
def test_losses_that_a_batch_of_one_would_change_are_refused(name):
    fun, cause = OTHER_CAUSES[name]
    with pytest.raises(ValueError, match=rf"(?=.*test_independence.py:\d+).*{cause}"):
        perex.per_example_grad_norm(fun)(P, X, Y)


def in_chunks(flat, size, by_counter):
    padded = jnp.pad(flat, ((0, -len(flat) % size), (0, 0)))
    real = jnp.arange(len(padded)) < len(flat)
    part = lambda rows, real: (jnp.cos(rows).sum(1) * real).sum()
    if by_counter:
        cut = lambda x, i: lax.dynamic_slice_in_dim(x, i * size, size)
        return lax.fori_loop(0, len(padded) // size, lambda i, total: total + part(cut(padded, i), cut(real, i)), 0.0)
    return lax.map(lambda xs: part(*xs), (padded.reshape(-1, size, 3), real.reshape(-1, size))).sum()


ORDINARY = {
    "confident only": lambda p, x, y: (losses(p, x, y) * (m := logits(p, x).max(1) > 1)).sum() / (m.sum() + 1),
    "root of a mean": lambda p, x, y: jnp.sqrt(loss(p, x, y)) * jnp.exp(p["b"][0]),
    "mean for each output": lambda p, x, y: (jnp.sin(logits(p, x)).mean(0) * p["b"]).sum(),
    "mean where": lambda p, x, y: losses(p, x, y).mean(where=y >= 0),
    "indexed": lambda p, x, y: -jax.nn.log_softmax(logits(p, x))[jnp.arange(len(y)), y].mean(),
    "flat index": lambda p, x, y: -jax.nn.log_softmax(logits(p, x)).ravel()[jnp.arange(len(y)) * 6 + y].mean(),
    "dot": lambda p, x, y: losses(p, x, y) @ jnp.ones(len(y)) / len(y),
    "mapped": lambda p, x, y: jax.lax.map(lambda e: losses(p, *e), (x, y)).mean(),
    "two views": lambda p, x, y: jnp.subtract(
        *jnp.split(losses(p, jnp.concatenate([x, 2 * x]), jnp.tile(y, 2)), 2)
    ).sum(),
    "two views, sliced": lambda p, x, y: losses(p, jnp.concatenate([x, 2 * x]), jnp.tile(y, 2))[len(y) :].sum(),
    "sorted features": lambda p, x, y: loss(p, jnp.sort(x)[:, ::-1].cumsum(1) / 8, y),
    "branch": lambda p, x, y: loss(p, jax.lax.cond(p["b"][0] > 0, jnp.sin, jnp.cos, x), y),
    "a Python loop": lambda p, x, y: sum(losses(p, a, b) for a, b in zip(x, y, strict=True)),
    "a stacked loop": lambda p, x, y: jnp.stack([losses(p, x[i], y[i]) for i in range(len(x))]).mean(),
    "a counter over examples": lambda p, x, y: lax.fori_loop(0, len(x), lambda i, s: s + losses(p, x[i], y[i]), 0.0),
    "a map in batches": lambda p, x, y: lax.map(lambda e: losses(p, *e), (x, y), batch_size=4).mean(),
    "chunks across examples": lambda p, x, y: in_chunks(tokens(p, x).reshape(-1, 3), 3, False) / len(x),
    "chunks by a counter": lambda p, x, y: in_chunks(tokens(p, x).reshape(-1, 3), 5, True),
    "two means": lambda p, x, y: loss(p, x, y) + (logits(p, x) ** 2).sum() / len(x) + (p["w"] ** 2).sum() / len(x) * 0,
    "a penalty in each loss": lambda p, x, y: (losses(p, x, y) + (p["w"] ** 2).sum()).mean(),
    "a guarded count": lambda p, x, y: jnp.where(
        (n := (x > 0).sum()) > 0, (logits(p, x) * (x[:, :6] > 0)).sum() / n, 0
    ),
    "a reciprocal count": lambda p, x, y: (1 / jnp.maximum((x > 0).sum(), 1)) * jnp.sin(logits(p, x)).sum(),
    "given lengths": lambda p, x, y: jnp.sin(logits(p, x)).sum() / (y + 1).sum(),
    "means weighted by lengths": lambda p, x, y: (losses(p, x, y) * (n := (x > -9).sum(1))).sum() / n.sum(),
    "one count at every step": lambda p, x, y: lax.map(lambda h: h.mean(where=y >= 0), logits(p, x).T).sum(),
    "one count, flat and not": lambda p, x, y: (
        logits(p, x).mean(where=x[:, :6] > 0) + jnp.sin(logits(p, x)).ravel().mean(where=x[:, :6].ravel() > 0)
    ),
    "a Huber loss of the mean": lambda p, x, y: jnp.where((m := loss(p, x, y)) > 1, 2 * m - 1, m * m),
    "picked from the whole batch": lambda p, x, y: sum(losses(p, x, y)[i] for i in range(len(x))),
    "a straight-through estimator": lambda p, x, y: jnp.sin(with_forward_rule(jnp.negative)(logits(p, x))).sum(),
    "a fused mean": lambda p, x, y: fused_mean(lambda v: jnp.ones_like(v) / len(v))(losses(p, x, y)),
    "means weighted by a float mask": lambda p, x, y: jnp.average(losses(p, x, y), weights=x[:, 1:].sum(1)),
    "lengths inside the model": lambda p, x, y: ((logits(p, x) / (y + 1)[:, None]) ** 2).sum() / (y + 1).sum(),
    "a penalty on lengths": lambda p, x, y: (losses(p, x, y) * (x[:, 0] - 0.1 * (y + 1))).sum() / (y + 1).sum(),
    "a running sum of means": lambda p, x, y: jnp.cumsum(jnp.sin(logits(p, x)).mean(0)).mean(),
    "a count that is scanned over": lambda p, x, y: lax.map(
        lambda xs: xs[0].mean(where=xs[1]), (logits(p, x).T, jnp.broadcast_to(y >= 0, (6, len(y))))
    ).sum(),
    "a fused sum and count": lambda p, x, y: jnp.divide(*sum_and_count(logits(p, x), x[:, :6] > -1)),
    "filled in by index": lambda p, x, y: lax.fori_loop(
        0, len(x), lambda i, out: out.at[i].set(losses(p, x[i], y[i])), jnp.zeros(len(x))
    ).mean(),
    "a harmless squeeze": lambda p, x, y: ((logits(p, x)[:, :1].squeeze() - y) ** 2).mean(),
    "a squeeze of tokens": lambda p, x, y: (nn.softmax(tokens(p, x)[:, :, :1].squeeze(), -1) * x[:, :2]).sum(),
    "tiled positions": lambda p, x, y: jnp.sin(x.reshape(-1, 4) + jnp.tile(p["w"][:2, :4], (len(x), 1))).sum(),
    "positions by a remainder": lambda p, x, y: jnp.sin(
        x.reshape(-1, 4) + p["w"][jnp.arange(2 * len(x)) % 2, :4]
    ).sum(),
    "NumPy ones": lambda p, x, y: (losses(p, x, y) * np.ones(len(x), "f4")).sum(),
    "real and fake": lambda p, x, y: optax.sigmoid_binary_cross_entropy(
        logits(p, jnp.concatenate([x, -x]))[:, 0], jnp.concatenate([jnp.ones(len(x)), jnp.zeros(len(x))])
    ).mean(),
    "interleaved pairs": lambda p, x, y: (lambda z: jnp.sin(z[::2] - z[1::2]).sum())(
        logits(p, jnp.stack([x, x**2], 1).reshape(-1, 8))
    ),
    "repeated examples": lambda p, x, y: loss(p, jnp.repeat(x, 3, 0), jnp.repeat(y, 3)),
    "labels by a scatter": lambda p, x, y: (
        jnp.zeros((len(y), 6)).at[place(y), y].set(1) * jnp.sin(logits(p, x))
    ).sum(),
    "pooled by segments": lambda p, x, y: jnp.sin(
        jax.ops.segment_sum(tokens(p, x).reshape(-1, 3), jnp.repeat(place(x), 2), len(x))
    ).sum(),
    "time first": lambda p, x, y: jnp.sin(tokens(p, x).swapaxes(0, 1).reshape(-1, 3)).reshape(2, -1, 3).prod(0).sum(),
    "a loop for each": lambda p, x, y: loss(p, halved(x, until_all=False), y),
    "vmap of a loop": lambda p, x, y: loss(
        p, jax.vmap(lambda r: lax.while_loop(lambda r: r.max() > 1, lambda r: r / 2, r))(x), y
    ),
    "a solve for each": lambda p, x, y: jnp.linalg.solve(
        x[:, :6, None] * p["b"] + 9 * jnp.eye(6), logits(p, x)[..., None]
    ).sum(),
    "one solve for all": lambda p, x, y: (jnp.linalg.solve(p["w"][:6] + 4 * jnp.eye(6), x[:, :6].T) ** 2).sum(),
    "a determinant for each": lambda p, x, y: jnp.linalg.slogdet(x[:, :6, None] * p["b"] + 9 * jnp.eye(6))[1].sum(),
    "a kernel for each": lambda p, x, y: jnp.sin(jax.vmap(jnp.convolve)(x, logits(p, x))).sum(),
    "sorted experts": routed,
    "sorted experts, put back by a scatter": lambda p, x, y: routed(
        p, x, y, back=lambda o: jnp.zeros_like(o).at[o].set(place(o))
    ),
    "in a shard_map": lambda p, x, y: loss(p, in_shard_map(jnp.tanh)(x), y),
    "a reversed gradient": lambda p, x, y: jnp.sin(with_backward_rule(jnp.negative)(logits(p, x))).sum(),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_losses_are_not_refused(name):
    close(perex.per_example_grad(ORDINARY[name])(P, X, Y), loop(ORDINARY[name], P, X, Y))


@pytest.mark.parametrize("name", ["mapped", "chunks across examples", "flat index"])
def test_a_large_batch_is_followed_quickly(name):
    x, y = np.zeros((1 << 20, 8), "f4"), np.zeros(1 << 20, "i4")
    assert perex.explain(ORDINARY[name])(P, x, y)["w"].form == "outer"


def by_callback(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def by_kernel(x):
    def kernel(x_ref, y_ref):
        y_ref[...] = jnp.sin(x_ref[...])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


@pytest.mark.parametrize(("sin", "name"), [(by_callback, "pure_callback"), (by_kernel, "pallas_call")])
def test_what_perex_cannot_see_into_needs_the_users_word(sin, name):
    fun, expected = lambda p, x, y: loss(p, sin(x), y), loop(loss, P, np.sin(X), Y)
    with pytest.raises(ValueError, match=rf"`{name}` at test_independence.py:\d+.*assume_independent=True"):
        perex.per_example_grad(fun)(P, X, Y)
    close(perex.per_example_grad(fun, assume_independent=True)(P, X, Y), expected)
    close(
        perex.per_example_grad(lambda p, x, y: loss(p, lax.map(sin, x), y))(P, X, Y), expected
    )  # it meets one at a time
    with pytest.raises(ValueError, match="mixes examples"):
        perex.per_example_grad(lambda p, x, y: loss(p, centred(sin(x)), y), assume_independent=True)(P, X, Y)


@pytest.mark.parametrize(
    "apply", [lambda p, x: logits(p, x) / len(x), lambda p, x: logits(p, x)[::-1], lambda p, x: centred(logits(p, x))]
)
def test_outputs_must_be_each_examples_own(apply):
    with pytest.raises(ValueError, match=r"size of the batch|mixes examples"):
        perex.jacobian(apply)(P, X)


def test_a_line_is_the_same_after_python_has_specialised_it():
    def of_several_terms(p, x, y):
        return sum([losses(p, x, y), logits(p, x).sum(1)]).mean()

    for earlier_calls in range(8):  # Python 3.11 specialises at the eighth call
        fresh = FunctionType(of_several_terms.__code__.replace(), globals())
        for _ in range(earlier_calls):
            fresh(P, X, Y)
        assert jax.eval_shape(perex.per_example_grad_norm(fresh), P, X, Y).shape == (7,)


@pytest.mark.parametrize(
    "mixing",
    [
        lambda h: h * jnp.searchsorted(jnp.sort(h[0]), h),
        lambda h: h * jnp.searchsorted(h[:, 0], h),
        lambda h: jnp.where(jnp.isnan(jnp.log(h).sum()) & True, h, 2 * h),
        lambda h: jnp.where(jnp.isnan(jnp.log(h.sum())) & (h > 0).any(), h.sum(), 0.0),
    ],
)
def test_searches_and_tests_for_nan_hide_no_mixing(mixing):
    with pytest.raises(ValueError, match="example"):
        perex.per_example_grad(lambda p, x: mixing(logits(p, x)).mean())(P, X)


def test_a_step_without_a_rule_is_not_mapped_over_the_rows_of_its_matrix(monkeypatch):
    monkeypatch.delitem(RULES, "svd")
    of_each = lambda p, x: jnp.linalg.svdvals(logits(p, x).reshape(-1, 2, 3)).sum()
    close(perex.per_example_grad(of_each)(P, X), loop(of_each, P, X))
    with pytest.raises(ValueError, match="cannot see whether `svd`"):
        perex.per_example_grad(lambda p, x: jnp.linalg.svdvals(logits(p, x)).sum())(P, X[:4])


def test_an_array_as_long_as_the_batch_may_fit_another_axis_by_chance():
    ramp = lambda length: lambda p, x: jnp.sin(logits(p, x) * p["b"] + p["b"][jnp.arange(length(x))]).mean()
    close(perex.per_example_grad(ramp(lambda x: 6))(P, X[:6]), loop(ramp(lambda x: 6), P, X[:6]))
    with pytest.raises(ValueError, match="size of the batch"):
        perex.per_example_grad(ramp(len))(P, X[:6])
