"""Each job, written with perex and with the JAX peers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree import leaves
from jax.tree import map as tree_map

import perex
from benchmarks.models import Problem
from benchmarks.timing import Contender, jitted

MAX_NORM, DIM = 1.0, 256
JOBS = (
    "dense",
    "norms",
    "clip",
    "variance",
    "gram",
    "covariance",
    "jacobian",
    "ntk",
    "fisher",
    "sampled",
    "projection",
)
OF_EACH_OUTPUT = ("jacobian", "ntk", "fisher")
HOLD_ALL = ("dense", "gram", "jacobian", "ntk")  # the peers need every gradient at once
MOST_BYTES = 4e9  # of per-example gradients that a contender may hold at once


class _Weighted(NamedTuple):
    weight: Array
    tree: Any


@dataclass
class Inputs:
    apply: Callable[..., Array]
    loss: Callable[..., Array]
    params: Any
    x: Array
    y: Array

    @property
    def vector(self) -> Any:
        """To multiply a covariance by. Without the barrier, XLA would reuse the forward pass's products for it."""
        return jax.lax.optimization_barrier(self.params)


def contender(problem: Problem, fun: Callable[[Inputs], Any]) -> Contender:
    def run(params: Any, frozen: Any, x: Any, y: Any) -> Any:
        return fun(Inputs(problem.apply(frozen), problem.loss(frozen), params, x, y))

    return jitted(run, *problem.args)


def held_bytes(problem: Problem, job: str, examples: int) -> int:
    """The size of the dense gradients of so many examples."""
    return 4 * problem.parameters * examples * (10 if job in OF_EACH_OUTPUT else 1)


def is_left_out(problem: Problem, job: str) -> bool:
    """A language model has too many outputs for some jobs, and some results are too large for anyone."""
    too_large = job in ("dense", "jacobian") and held_bytes(problem, job, problem.batch) > MOST_BYTES
    return too_large or (job in OF_EACH_OUTPUT and problem.args[3].ndim > 1)


def with_perex(job: str, i: Inputs) -> Any:
    data, key = (i.params, i.x, i.y), jax.random.key(0)
    return {
        "dense": lambda: perex.per_example_grad(i.loss)(*data),
        "norms": lambda: perex.per_example_grad_norm(i.loss)(*data),
        "clip": lambda: perex.clipped_grad(i.loss, max_norm=MAX_NORM)(*data),
        "variance": lambda: perex.grad_moments(i.loss)(*data).variance,
        "empirical": lambda: perex.empirical_fisher_diag(i.loss)(*data),
        "gram": lambda: perex.grad_gram(i.loss)(*data),
        "covariance": lambda: perex.grad_covariance(i.loss)(*data).mv(i.vector),
        "jacobian": lambda: perex.jacobian(i.apply)(i.params, i.x),
        "ntk": lambda: perex.ntk(i.apply)(i.params, i.x),
        "fisher": lambda: perex.fisher_diag(i.apply, "categorical")(i.params, i.x),
        "sampled": lambda: perex.fisher_diag(i.apply, "categorical", samples=1)(i.params, i.x, sample_key=key),
        "projection": lambda: perex.stats.project(perex.factored_grad(i.loss)(*data), key, DIM),
    }[job]()


def _norm(g: Any) -> Array:
    return jnp.sqrt(sum(jnp.sum(x * x) for x in leaves(g)))


def _scale(g: Any) -> Array:
    return jnp.minimum(1, MAX_NORM / _norm(g))


def _clip(g: Any) -> Any:
    return tree_map(partial(jnp.multiply, _scale(g)), g)


def _total(x: Any) -> Any:
    """Sums over a microbatch. JAX 0.10 can take 100 times as long to multiply and sum as for this product."""
    if not isinstance(x, _Weighted):
        return x.sum(0)
    return tree_map(lambda g: g[0] * x.weight[0] if len(g) == 1 else jnp.tensordot(x.weight, g, 1), x.tree)


def _gram(g: Any, rows: int) -> Array:
    return sum(x.reshape(rows, -1) @ x.reshape(rows, -1).T for x in leaves(g))


def _project(g: Any) -> Array:
    """A count sketch, the cheapest unbiased projection of a dense gradient: signs, then a sum in buckets."""
    total = 0.0
    for key, x in zip(jax.random.split(jax.random.key(0), len(leaves(g))), leaves(g), strict=True):
        x = jnp.pad(x.ravel(), (0, -x.size % DIM)).reshape(-1, DIM)
        total += jnp.sum(x * jax.random.rademacher(key, (len(x), 1), x.dtype), 0) * jax.random.rademacher(
            key, (DIM,), x.dtype
        )
    return total


def with_vmap(job: str, size: int, i: Inputs) -> Any:
    """`vmap(grad)` on `size` examples at a time."""
    batch, vector = len(i.x), i.vector if job == "covariance" else None

    def grad(x: Array, y: Array) -> Any:
        return jax.grad(i.loss)(i.params, x[None], y[None])

    def jacobian(x: Array, _: Array) -> Any:
        return jax.jacrev(lambda p: i.apply(p, x[None])[0])(i.params)

    def each(f: Callable[..., Any]) -> Any:
        return jax.vmap(f)(i.x, i.y) if size == batch else jax.lax.map(lambda e: f(*e), (i.x, i.y), batch_size=size)

    def mean(f: Callable[..., Any], extra: Array = i.y) -> Any:
        def part(x: Array, y: Array) -> Any:
            return tree_map(_total, jax.vmap(f)(x, y), is_leaf=lambda v: isinstance(v, _Weighted))

        chunks = tree_map(lambda a: a.reshape(-1, size, *a.shape[1:]), (i.x, extra))
        if size == batch:
            return tree_map(lambda a: a / batch, part(i.x, extra))
        zeros = tree_map(jnp.zeros_like, jax.eval_shape(part, i.x[:size], extra[:size]))
        total, _ = jax.lax.scan(lambda acc, e: (tree_map(jnp.add, acc, part(*e)), None), zeros, chunks)
        return tree_map(lambda a: a / batch, total)

    def exact(x: Array, _: Array) -> Any:
        logp, pull = jax.vjp(lambda p: jax.nn.log_softmax(i.apply(p, x[None])[0]), i.params)
        return tree_map(lambda g: jnp.sum(g * g, 0), jax.vmap(pull)(jnp.diag(jnp.exp(logp / 2)))[0])

    def sampled(x: Array, key: Array) -> Any:
        def nll(p: Any) -> Array:
            logits = i.apply(p, x[None])
            return optax.softmax_cross_entropy_with_integer_labels(logits, jax.random.categorical(key, logits)).sum()

        return tree_map(jnp.square, jax.grad(nll)(i.params))

    def weighted(x: Array, y: Array) -> Any:
        g = grad(x, y)
        dot = optax.tree.vdot(g, vector)
        return _Weighted(dot, g), g, dot

    if job == "variance":
        first, second = mean(lambda x, y: (g := grad(x, y), tree_map(jnp.square, g)))
        return tree_map(lambda m, s: s - m * m, first, second)
    if job == "covariance":
        product, first, dot = mean(weighted)
        return tree_map(lambda p, m: p - m * dot, product, first)
    if job == "ntk":
        return _gram(each(jacobian), batch * 10).reshape(batch, 10, batch, 10).swapaxes(1, 2)
    return {
        "dense": lambda: each(grad),
        "norms": lambda: each(lambda x, y: _norm(grad(x, y))),
        "clip": lambda: tree_map(lambda a: a * batch, mean(lambda x, y: _Weighted(_scale(g := grad(x, y)), g))),
        "gram": lambda: _gram(each(grad), batch),
        "jacobian": lambda: each(jacobian),
        "empirical": lambda: mean(lambda x, y: tree_map(jnp.square, grad(x, y))),
        "fisher": lambda: mean(exact),
        "sampled": lambda: mean(sampled, jax.random.split(jax.random.key(0), batch)),
        "projection": lambda: each(lambda x, y: _project(grad(x, y))),
    }[job]()


def with_jvp(i: Inputs) -> Any:
    """A covariance product needs no per-example gradient: one `jvp` of the losses, then one `vjp`."""

    def losses(p: Any) -> Array:
        return jax.vmap(lambda x, y: i.loss(p, x[None], y[None]))(i.x, i.y)

    _, push = jax.linearize(losses, i.params)
    dots = push(i.vector)
    return jax.linear_transpose(push, i.params)((dots - dots.mean()) / len(dots))[0]


def with_optax(job: str, size: int, i: Inputs) -> Any:
    options = {"metrics_fn": _norm} if job == "norms" else {"transform_fn": _clip}
    grads, aux = optax.microbatching.micro_grad(i.loss, batch_argnums=(1, 2), microbatch_size=size, **options)(
        i.params, i.x, i.y
    )
    return aux.metrics if job == "norms" else grads


def with_jax_privacy(size: int, i: Inputs) -> Any:
    import jax_privacy

    fn = jax_privacy.clipped_grad(i.loss, l2_clip_norm=MAX_NORM, batch_argnums=(1, 2), microbatch_size=size)
    return fn(i.params, i.x, i.y)


def write_only(job: str, i: Inputs) -> Any:
    """The floor for jobs with a huge result: just writing it."""
    lead = (len(i.x), 10) if job == "jacobian" else (len(i.x),)
    scale = jnp.arange(math.prod(lead), dtype=jnp.float32).reshape(lead)
    return tree_map(lambda p: jnp.expand_dims(scale, range(-p.ndim, 0)) * p, i.params)
