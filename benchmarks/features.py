"""Training jobs and curvature, each beside its baseline: `python -m benchmarks.features [--estimate]`.

It times them on this machine, or estimates the full-size ones for an H100.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import perex
from benchmarks import studies
from benchmarks.gpu import models as full_models
from benchmarks.models import WORKLOADS, Problem
from benchmarks.timing import interleave, jitted
from perex import stats

GRAD = "jax.grad"


class Case(NamedTuple):
    contenders: dict[str, Callable[..., Any]]  # the first is the baseline
    args: tuple[Any, ...]


def _model(name: str, full: bool) -> tuple[Callable[..., Array], Callable[..., Array], tuple[Any, ...]]:
    """apply, loss, and (params, x, y)."""
    problem = (
        full_models.build(name, "bf16", abstract=True) if full else Problem.build(name, WORKLOADS[name].batches[1])
    )
    params, _, x, y = problem.args
    return problem.apply({}), problem.loss({}), (params, x, y)


def private_step(name: str, full: bool) -> Case:
    _, loss, args = _model(name, full)
    tx = perex.optim.private(
        optax.sgd(0.1), max_norm=1.0, noise_multiplier=1.0, expected_batch_size=len(args[1]), key=0
    )

    def step(params: Any, x: Array, y: Array, state: Any) -> Any:
        report, total = perex.clipped_sum(loss, max_norm=1.0)(params, x, y)
        return report, tx.update(total, state, params)

    contenders = {GRAD: jax.grad(loss), "clipped_grad": perex.clipped_grad(loss, max_norm=1.0)}
    without_state = {key: lambda *args, f=f: f(*args[:3]) for key, f in contenders.items()}
    return Case(without_state | {"clipped_sum and private": step}, (*args, tx.init(args[0])))


def logging(name: str, full: bool) -> Case:
    _, loss, args = _model(name, full)
    return Case(
        {
            GRAD: jax.grad(loss),
            "sum and leaf norms": perex.grad_stats(loss, summed=stats.sum, per_example=stats.leaf_norms),
        },
        args,
    )


def scanned_norms(name: str, full: bool) -> Case:
    _, loss, args = _model(name, full)
    return Case(
        {GRAD: jax.grad(loss), "norms, whole batch": perex.per_example_grad_norm(loss, microbatch_size=len(args[1]))},
        args,
    )


def groups(name: str, full: bool) -> Case:
    _, loss, args = _model(name, full)
    size = len(args[1])
    ids = jnp.asarray(np.random.default_rng(0).choice(8, size, p=np.arange(1, 9) / 36))

    def grouped(params: Any, x: Array, y: Array, ids: Array, count: int) -> Any:
        return stats.group(perex.factored_grad(loss)(params, x, y), ids, count)

    def floor(params: Any, x: Array, y: Array, ids: Array) -> Any:
        return jax.tree.map(lambda g: jnp.multiply.outer(ids[:8], g), jax.grad(loss)(params, x, y))

    def by_user(params: Any, x: Array, y: Array, ids: Array) -> Any:
        return stats.sum(stats.clip(grouped(params, x, y, (ids + 8 * jnp.arange(size)) % (size // 2), size // 2), 1.0))

    contenders = {
        GRAD: lambda *args: jax.grad(loss)(*args[:3]),
        "jax.grad, written 8 times": floor,
        "8 ragged groups": lambda *args: stats.dense(grouped(*args, 8)),
        "clipping of B / 2 users": by_user,
    }
    return Case(contenders, (*args, ids))


def _clipping(loss: Callable[..., Array], *shapes: tuple[int, ...], full: bool) -> Case:
    """`loss(weights, x)` is for one example."""
    random = np.random.default_rng(0)
    make = (
        partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16) if full else lambda s: jnp.asarray(random.normal(size=s) / 20)
    )

    def plain(weights: Array, x: Array) -> Array:
        if loss is _experts:  # `vmap` cannot take it, so the batch is one list of tokens
            return loss(weights, x.reshape(-1, x.shape[-1]))
        return jax.vmap(partial(loss, weights))(x).mean()

    def one_by_one(weights: Array, x: Array) -> Array:
        def add(total: Array, example: Array) -> tuple[Array, None]:
            g = jax.grad(loss)(weights, example).astype(total.dtype)
            return total + g / jnp.maximum(jnp.linalg.norm(g.ravel()), 1), None

        return lax.scan(add, jnp.zeros(weights.shape), x)[0]

    clip = perex.clipped_grad(loss, max_norm=1.0, keep_batch_dim=False)
    return Case({GRAD: jax.grad(plain), "clipping": clip, "a loop over examples": one_by_one}, tuple(map(make, shapes)))


def _experts(weights: Array, x: Array) -> Array:
    chosen = x[:, : len(weights)].argmax(1)
    sizes = jnp.bincount(chosen, length=len(weights)).astype(jnp.int32)
    return jnp.tanh(lax.ragged_dot(x[jnp.argsort(chosen)], weights, sizes)).astype(jnp.float32).mean()


def experts(_: str, full: bool) -> Case:
    return _clipping(
        _experts, *([(64, 512, 1024), (16, 128, 512)] if full else [(16, 256, 512), (16, 32, 256)]), full=full
    )


def branches(_: str, full: bool) -> Case:
    def loss(w: Array, x: Array) -> Array:
        return lax.cond(x[0, 0] > 0, lambda: jnp.tanh(x @ w[0]), lambda: jnp.sin(x @ w[1])).astype(jnp.float32).mean()

    return _clipping(
        loss, *([(2, 4096, 4096), (64, 128, 4096)] if full else [(2, 1024, 1024), (32, 8, 1024)]), full=full
    )


def ode(_: str, full: bool) -> Case:
    import diffrax

    def loss(w: Array, x: Array) -> Array:
        term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(y @ w))
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.1, x, args=w).ys.mean()

    return _clipping(loss, (512, 512), (64, 512), full=full)


def curvature(name: str, full: bool) -> Case:
    apply, loss, args = _model(name, full)
    key, options = jax.random.key(0), {"likelihood": "categorical", "samples": 1}

    def factors(params: Any, x: Array, *_: Any) -> perex.Kronecker:
        return perex.kfac(apply, **options)(params, x, sample_key=key)

    def find_basis(*args: Any) -> perex.Kronecker:
        return factors(*args).diagonalised()

    contenders = {
        GRAD: lambda *args: jax.grad(loss)(*args[:3]),
        "KFAC factors": factors,
        "EKFAC pass": lambda params, x, y, basis: (
            perex.ekfac(apply, **options)(params, x, basis=basis, sample_key=key).means
        ),
        "Fisher product": lambda params, x, *_: perex.fisher(apply, "categorical")(params, x).mv(
            lax.optimization_barrier(params)
        ),
    }
    return Case(contenders, (*args, jax.eval_shape(find_basis, *args) if full else jax.jit(find_basis)(*args)))


def sketches(name: str, full: bool) -> Case:
    _, loss, args = _model(name, full)
    sketch = perex.grad_stats(loss, per_example=lambda g: stats.sketch(g, jax.random.key(0), rank=32))
    return Case({GRAD: jax.grad(loss), "sketches at rank 32": sketch}, args)


# The models for a CPU, and those for an H100.
CASES = {
    private_step: (["cnn", "gpt"], ["gpt2"]),
    logging: (["mlp", "gpt"], ["gpt2", "mlp"]),
    scanned_norms: (["scan32"], ["0.9b"]),
    groups: (["mlp"], ["mlp"]),
    experts: (["ragged_dot"], ["ragged_dot"]),
    branches: (["cond"], ["cond"]),
    ode: (["Euler"], []),
    curvature: (["mlp", "cnn"], ["gpt2"]),
    sketches: (["mlp", "gpt"], ["0.9b"]),
}


def _estimated(case: Case) -> dict[str, tuple[float, float | None]]:
    from benchmarks.gpu import h100

    costs = {name: h100.estimate(fun, *case.args) for name, fun in case.contenders.items()}
    return {name: (cost.ms, cost.gb) for name, cost in costs.items()}


def _measured(case: Case, peers: dict[str, Any]) -> dict[str, tuple[float, float | None]]:
    contenders = {name: jitted(fun, *case.args) for name, fun in case.contenders.items()}
    return {name: (f["ms"], f["peak_mb"]) for name, f in interleave(contenders | peers, seconds=1).items()}


def main() -> None:
    parser = studies.parser(__doc__)
    parser.add_argument("--estimate", action="store_true", help="for an H100, in the environment of `make estimate`")
    parser.add_argument("--cases", nargs="+", default=[make.__name__ for make in CASES])
    options = parser.parse_args()
    if options.estimate:
        importlib.import_module("benchmarks.gpu.h100")  # before JAX runs anything
    for make in (make for make in CASES if make.__name__ in options.cases):
        for model in CASES[make][options.estimate]:
            case, peers = make(model, options.estimate), {}
            if make is curvature and not options.estimate and importlib.util.find_spec("curvlinops"):
                from benchmarks import curvature_peers

                peers = curvature_peers.peers(model)
            figures = _estimated(case) if options.estimate else _measured(case, peers)
            (plain_ms, plain_size), label = figures[GRAD], f"{make.__name__.replace('_', ' ')}, `{model}`"
            rows = [
                [label, name, ms, ms / plain_ms, size / plain_size if size and plain_size else ""]
                for name, (ms, size) in figures.items()
            ]
            study = "features_h100" if options.estimate else "features_cpu"
            studies.report(options, study, ["Case", "Job", "ms", "Time ÷ `jax.grad`", "Memory ÷ `jax.grad`"], rows)


if __name__ == "__main__":
    main()
