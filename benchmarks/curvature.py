"""What curvature is good for, on handwritten digits: `python -m benchmarks.curvature`.

The data are the 1,797 digits that scikit-learn ships (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import argparse
import itertools
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.stats import spearmanr
from sklearn.datasets import load_digits

import perex
from benchmarks import studies
from benchmarks.models import Problem

TRAINING, QUERIES, HALVES, DECAY = 1000, 100, 100, 1e-3
DAMPINGS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)

_digits = load_digits()
_order = np.random.default_rng(0).permutation(len(_digits.target))
IMAGES, LABELS = jnp.asarray(_digits.data[_order] / 16, "float32"), jnp.asarray(_digits.target[_order])
TRAIN, REST = (IMAGES[:TRAINING], LABELS[:TRAINING]), (IMAGES[TRAINING:], LABELS[TRAINING:])


def initial(*hidden: int) -> list[tuple[Array, Array]]:
    pairs = enumerate(itertools.pairwise((64, *hidden, 10)))
    return [(jax.random.normal(jax.random.key(i), (m, n)) / m**0.5, jnp.zeros(n)) for i, (m, n) in pairs]


def apply(params: Any, x: Array) -> Array:
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def losses(params: Any, x: Array, y: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), y)


@partial(jax.jit, static_argnames="steps")
def fit(params: Any, weights: Array, decay: float = DECAY, steps: int = 300) -> Any:
    """Minimises the weighted mean loss plus decay / 2 times the squared norm."""
    tx = optax.adam(optax.cosine_decay_schedule(0.05, steps))

    def objective(params: Any) -> Array:
        return jnp.average(losses(params, *TRAIN), weights=weights) + decay / 2 * optax.tree.norm(params, squared=True)

    def step(_: int, state: Any) -> Any:
        updates, inner = tx.update(jax.grad(objective)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), inner

    return jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[0]


def attribution(options: argparse.Namespace) -> None:
    """The linear datamodeling score of Park et al., "TRAK: Attributing Model Behavior at Scale" (2023)."""
    random = np.random.default_rng(0)
    halves = np.array([random.permutation(TRAINING) < TRAINING // 2 for _ in range(HALVES)], "float32")
    queries, common = (REST[0][: 2 * QUERIES], REST[1][: 2 * QUERIES]), {"progress": False}
    sketch = perex.grad_stats(losses, per_example=lambda g: perex.stats.sketch(g, jax.random.key(0), rank=16))
    for name, start in (("logistic regression", initial()), ("MLP 64-24-10", initial(24))):
        params = fit(start, jnp.ones(TRAINING))
        retrained = jax.lax.map(lambda half, start=start: losses(fit(start, half), *queries), halves)

        def score(scores: np.ndarray, retrained: Array = retrained) -> np.ndarray:
            """For the queries that choose the damping, and for the others."""
            pairs = zip(np.asarray(retrained).T, np.asarray(scores) @ halves.T, strict=True)
            return np.reshape([-spearmanr(*pair).statistic for pair in pairs], (2, -1)).mean(1)

        basis = perex.kfac(apply, "categorical")(params, TRAIN[0])
        curvatures = {
            "KFAC": basis,
            "EKFAC": perex.ekfac(apply, "categorical")(params, TRAIN[0], basis=basis),
            "Exact": perex.fisher(apply, "categorical")(params, TRAIN[0]),
        }
        row = [
            score(perex.influence(losses, params, [TRAIN], queries, **common))[1],
            score(sketch(params, *queries)[1] @ sketch(params, *TRAIN)[1].T)[1],
        ]
        for curvature in curvatures.values():
            found = (
                perex.influence(losses, params, [TRAIN], queries, curvature=curvature, damping=d, **common)
                for d in DAMPINGS
            )
            row.append(max(map(tuple, map(score, found)))[1])
        studies.report(
            options, "attribution", ["Model", "Inner products", "Sketches", *curvatures], [[name, *map(float, row)]]
        )


def _calibration(probabilities: Array, labels: Array) -> list[float]:
    """Accuracy, negative log-likelihood, and the expected calibration error over ten bins."""
    p, labels = np.asarray(probabilities), np.asarray(labels)
    is_right, confidence = p.argmax(1) == labels, p.max(1)
    gaps = np.bincount(np.minimum(10 * confidence, 9).astype(int), is_right - confidence)
    return [
        float(is_right.mean()),
        float(-np.log(p[np.arange(len(p)), labels]).mean()),
        float(np.abs(gaps).sum() / len(p)),
    ]


def laplace(options: argparse.Namespace) -> None:
    """The linearised approximation of Immer et al., "Improving Predictions of Bayesian Neural Nets" (2021)."""
    params = fit(initial(64), jnp.ones(TRAINING), 1e-6)
    curvature = perex.kfac(apply, "categorical")(params, TRAIN[0]).diagonalised()

    @jax.jit
    def predict(x: Array, prior_precision: float) -> Array:
        def with_draw(key: Array) -> Array:
            draw = optax.tree.scale(TRAINING**-0.5, curvature.sample(key, prior_precision / TRAINING))
            return jax.nn.softmax(sum(jax.jvp(lambda p: apply(p, x), (params,), (draw,))))

        return jax.lax.map(with_draw, jax.random.split(jax.random.key(0), 100)).mean(0)

    noisy = REST[0] + 0.3 * jax.random.normal(jax.random.key(1), REST[0].shape)
    for name, x in (("clean", REST[0]), ("noisy", noisy)):
        prior = min(np.logspace(-1, 3, 9), key=lambda t, x=x: _calibration(predict(x[:300], t), REST[1][:300])[1])
        found = {"plain": jax.nn.softmax(apply(params, x[300:])), "Laplace": predict(x[300:], prior)}
        rows = [[name, method, *_calibration(p, REST[1][300:])] for method, p in found.items()]
        studies.report(options, "laplace", ["Images", "Network", "Accuracy", "Log loss", "Calibration error"], rows)


def optimizer(options: argparse.Namespace) -> None:
    start, batches = initial(64, 64), np.random.default_rng(0).integers(TRAINING, size=(300, 250))
    factors = perex.kfac(apply, "categorical", samples=1)

    @partial(jax.jit, static_argnames=("steps", "evaluates"))
    def run(rate: float, damping: float | None, steps: int = len(batches), evaluates: bool = True) -> Array:
        like = jax.eval_shape(partial(factors, sample_key=jax.random.key(0)), start, TRAIN[0])
        if damping is None:
            tx = optax.chain(optax.adam(rate))
        else:
            tx = optax.chain(perex.optim.kfac(damping, like=like), optax.clip_by_global_norm(1.0), optax.sgd(rate, 0.9))

        def step(state: Any, drawn: tuple[Array, Array]) -> tuple[Any, Array]:
            (params, inner), x, y = state, TRAIN[0][drawn[0]], TRAIN[1][drawn[0]]
            gradient = jax.grad(lambda p: losses(p, x, y).mean())(params)
            updates, inner = tx.update(gradient, inner, curvature=factors(params, x, sample_key=drawn[1]))
            params = optax.apply_updates(params, updates)
            return (params, inner), losses(params, *(TRAIN if evaluates else (x[:1], y[:1]))).mean()

        return jax.lax.scan(
            step, (start, tx.init(start)), (batches[:steps], jax.random.split(jax.random.key(0), steps))
        )[1]

    def seconds(*setting: Any) -> float:
        run(*setting, False).block_until_ready()
        begin = time.perf_counter()
        run(*setting, False).block_until_ready()
        return time.perf_counter() - begin

    target, rate = min((float(run(rate, None).min()), rate) for rate in (0.003, 0.01, 0.03, 0.1))
    settings = itertools.product((0.03, 0.1, 0.3), (1e-3, 1e-2))
    steps, *best = min((int(np.argmax(np.append(run(*setting) <= target, True))) + 1, *setting) for setting in settings)
    rows = [
        ["Adam", f"rate {rate}", target, len(batches), seconds(rate, None, len(batches))],
        [
            "KFAC with momentum",
            "rate {}, damping {}".format(*best),
            target,
            steps,
            seconds(*best, min(steps, len(batches))),
        ],
    ]
    studies.report(options, "optimizer", ["Optimizer", "Best setting", "Training loss", "Steps", "Seconds"], rows)


def influence_speed(options: argparse.Namespace) -> None:
    """On the benchmark's MLP, with random data. Each batch is timed between its turns in the loader."""
    problem = Problem.build("mlp", 256)
    (params, _, x, y), loss, model = problem.args, problem.loss({}), problem.apply({})
    sampled, key = {"likelihood": "categorical", "samples": 1}, {"sample_key": jax.random.key(0)}
    basis = perex.kfac(model, **sampled)(params, x, **key).diagonalised()
    curvatures = {"none": None, "KFAC": basis, "EKFAC": perex.ekfac(model, **sampled)(params, x, basis=basis, **key)}
    gradient, rows = jax.jit(jax.grad(loss)), []
    for name, curvature in curvatures.items():
        ours, plain = [], []

        def batches(ours: list[float] = ours, plain: list[float] = plain) -> Any:
            for _ in range(12):
                begin = time.perf_counter()
                yield x, y
                middle = time.perf_counter()
                jax.block_until_ready(gradient(params, x, y))
                ours.append(middle - begin)
                plain.append(time.perf_counter() - middle)

        begin = time.perf_counter()
        perex.influence(
            loss,
            params,
            batches(),
            (x[:32], y[:32]),
            curvature=curvature,
            damping=curvature and 1e-3,
            top_k=10,
            progress=False,
        )
        once = time.perf_counter() - begin - sum(plain) - len(ours) * np.median(ours)
        rows.append([name, 1000 * min(ours), min(ours) / min(plain), float(once)])
    studies.report(
        options, "influence", ["Curvature", "ms for a batch", "÷ `jax.grad`", "Seconds to set up and compile"], rows
    )


def main() -> None:
    parts = {part.__name__: part for part in (attribution, laplace, optimizer, influence_speed)}
    parser = studies.parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
