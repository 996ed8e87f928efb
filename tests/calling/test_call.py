"""The calling convention."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import perex
from tests.reference import clipped_sum, close, integers, loop, matrix, normal

P, X, Y = {"w": normal(8, 6) / 2, "b": normal(6)}, normal(7, 8), integers(6, 7)


def losses(p, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(x @ p["w"] + p["b"], y)


def loss(p, x, y):
    return losses(p, x, y).mean()


EXPECTED = loop(loss, P, X, Y)
G = matrix(EXPECTED)
JOBS = {
    "grad": (perex.per_example_grad, lambda g, mask: g * mask[:, None], matrix),
    "factored": (perex.factored_grad, lambda g, mask: g * mask[:, None], lambda f: matrix(perex.stats.dense(f))),
    "norm": (perex.per_example_grad_norm, lambda g, mask: np.linalg.norm(g, axis=1) * mask, None),
    "clip": (lambda *a, **k: perex.clipped_grad(*a, max_norm=2.0, **k), lambda g, mask: clipped_sum(g[mask], 2), None),
    "moments": (perex.grad_moments, lambda g, mask: g[mask].var(0), lambda m: m.variance),
    "squares": (perex.empirical_fisher_diag, lambda g, mask: (g[mask] ** 2).mean(0), None),
    "gram": (perex.grad_gram, lambda g, mask: g @ g.T * np.outer(mask, mask), None),
    "covariance": (perex.grad_covariance, lambda g, mask: np.cov(g[mask].T, ddof=0), lambda c: c.dense()),
}


@pytest.mark.parametrize("fun", [loss, losses, lambda *args: losses(*args).sum()])
def test_mean_sum_and_per_example_losses_agree(fun):
    values, grads = perex.per_example_value_and_grad(fun)(P, X, Y)
    close(grads, EXPECTED)
    close(values, losses(P, X, Y))


@pytest.mark.parametrize("microbatch_size", [None, 3])
@pytest.mark.parametrize("job", JOBS)
def test_masks_and_microbatches(job, microbatch_size):
    transform, expected, read = JOBS[job]
    read, fn = read or (lambda x: x), transform(loss, microbatch_size=microbatch_size)
    mask = np.array([0, 1, 1, 0, 1, 1, 1], bool)
    close(read(fn(P, X, Y)), expected(G, np.ones(7, bool)))
    close(read(fn(P, np.where(mask[:, None], X, np.nan), Y, example_mask=mask)), expected(G, mask))
    nothing = read(fn(P, X * np.nan, Y, example_mask=np.zeros(7, bool)))
    assert all((x == 0).all() for x in jax.tree.leaves(nothing))


@pytest.mark.parametrize("job", JOBS)
def test_an_empty_batch(job):
    result = JOBS[job][0](loss)(P, X[:0], Y[:0])
    if job == "factored":
        assert result["w"].shape == (0, 8, 6)
        result = perex.stats.sum(perex.stats.clip(result, 1.0)), perex.stats.moments(result), perex.stats.gram(result)
    assert all((x == 0).all() for x in jax.tree.leaves(result.dense() if job == "covariance" else result))
    assert job != "norm" or result.shape == (0,)


def test_shared_terms_survive_microbatches():
    penalised = lambda p, x, y: loss(p, x, y) + (p["w"] ** 2).sum()
    close(perex.stats.dense(perex.factored_grad(penalised, microbatch_size=2)(P, X, Y)), loop(penalised, P, X, Y))


def test_several_and_repeated_argnums():
    w, b, again = perex.per_example_grad(lambda w, x, b, y: loss({"w": w, "b": b}, x, y), (0, -2, 0))(
        P["w"], X, P["b"], Y
    )
    close((w, b, again), (EXPECTED["w"], EXPECTED["b"], EXPECTED["w"]))


def test_gradients_for_inputs():
    grads, inputs = perex.per_example_grad(loss, (0, 1), batch_argnums=(1, 2))(P, X, Y)
    close((grads, inputs), (EXPECTED, jax.grad(lambda x: losses(P, x, Y).sum())(X)))


def test_unused_leaves_get_zeros_and_others_none():
    params = {**P, "unused": np.ones(3, "f4"), "step": np.int32(3), "act": jnp.tanh, "name": "x"}
    grads = perex.per_example_grad(loss)(params, X, Y)
    assert grads["step"] is grads["act"] is grads["name"] is None
    np.testing.assert_array_equal(grads["unused"], np.zeros((7, 3)))
    close(perex.stats.dot(grads, {**P, "unused": params["unused"], "step": 1}), G @ matrix(P, 0))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64])
def test_dict_batches_of_numpy_arrays(dtype):
    batch = {"x": X[:2].astype(np.float64), "y": Y[:2].astype(dtype), "file": np.array(["a", "b"])}
    close(matrix(perex.per_example_grad(lambda p, b: loss(p, b["x"], b["y"]))(P, batch)), G[:2])


def test_keywords_are_shared_and_may_be_static():
    fun = lambda p, x, y, *, scale, train: loss(p, x * scale, y) if train else 0.0
    close(perex.per_example_grad(fun)(P, X / 2, Y, scale=np.full(8, 2, "f4"), train=np.True_), EXPECTED)


def test_a_function_of_one_example():
    one = lambda p, x, y: -jax.nn.log_softmax(x @ p["w"] + p["b"])[y]
    close(perex.per_example_grad(one, keep_batch_dim=False)(P, X, Y), EXPECTED)


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_aux_is_per_example(microbatch_size):
    fun = lambda p, x, y: (loss(p, x, y), {"logits": x @ p["w"], "loss": loss(p, x, y), "one": jnp.ones(1)})
    expected = {"logits": X @ P["w"], "loss": losses(P, X, Y), "one": np.ones((7, 1))}
    close(perex.clipped_grad(fun, has_aux=True, max_norm=1.0, microbatch_size=microbatch_size)(P, X, Y)[1], expected)
    (values, aux), _ = perex.factored_value_and_grad(fun, has_aux=True, microbatch_size=microbatch_size)(P, X, Y)
    close((values, aux), (expected["loss"], expected))


def test_clipping_by_group():
    got = perex.clipped_grad(loss, max_norm={"w": 1.0, "b": 0.5})(P, X, Y)
    close(got["w"], clipped_sum(matrix(EXPECTED["w"]), 1.0).reshape(8, 6))
    close(got["b"], clipped_sum(EXPECTED["b"], 0.5))


def dropped(w, x, key):
    return (x * jax.random.bernoulli(key, 0.5, x.shape) @ w).sum()


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("size", [2, 32])
def test_each_example_gets_its_own_key(make, size):
    key, w, x = make(1), np.ones(64, "f4"), np.ones((size, 64), "f4")
    expected = np.stack([jax.grad(dropped)(w, x[:1], k) for k in jax.random.split(key, size)])
    assert len(np.unique(expected, axis=0)) == size
    close(perex.per_example_grad(dropped)(w, x, key), expected)
    close(jax.jit(perex.per_example_grad(dropped, microbatch_size=5))(w, x, key=key), expected)
    close(perex.per_example_grad(dropped, keep_batch_dim=False)(w, x, key), expected)


@pytest.mark.parametrize("keep_batch_dim", [True, False])
def test_a_closed_over_key_is_refused(keep_batch_dim):
    key = jax.random.key(0)
    with pytest.raises(ValueError, match=r"test_call.py.*share one dropout mask.*key="):
        perex.per_example_grad(lambda w, x: dropped(w, x, key), keep_batch_dim=keep_batch_dim)(P["w"], X)


def logits(p, x):
    return x @ p["w"] + p["b"]


def test_strict_promotion_applies_only_to_the_users_code():
    fun, table, ids = lambda e, i: jnp.sin(e[i]).sum(), normal(20, 3), integers(20, 4, 2)
    jobs = [
        perex.grad_moments(fun),
        perex.clipped_grad(fun, max_norm=1.0),
        lambda *a: perex.sparse_grad(fun)(*a).dense(),
    ]
    jobs += [
        lambda *a: perex.grad_covariance(fun)(*a).solve(table, 1.0),
        perex.fisher_diag(lambda e, i: e[i], "categorical"),
    ]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = [job(table, ids) for job in jobs]
    close(strict, [job(table, ids) for job in jobs])


def batch_norm(**options):
    model = nn.Sequential([nn.Dense(6), nn.BatchNorm(name="norm", **options), jnp.sin])
    variables = model.init(jax.random.key(0), X)
    fun = lambda p, x: model.apply({**variables, "params": p}, x, mutable=["batch_stats"])[0].sum()
    return fun, variables["params"]


def test_batch_norm():
    fun, params = batch_norm(use_running_average=True)
    close(perex.per_example_grad(fun)(params, X), loop(fun, params, X))
    fun, params = batch_norm(use_running_average=False)
    with pytest.raises(ValueError, match=r"mixes examples: .*BatchNorm.*axis_name"):
        perex.per_example_grad(fun)(params, X)
    named, _ = batch_norm(use_running_average=False, axis_name="batch")
    close(perex.stats.sum(perex.factored_grad(named, axis_name="batch")(params, X)), jax.grad(fun)(params, X))
    with pytest.raises(ValueError, match="microbatch_size"):
        perex.per_example_grad(named, axis_name="batch", microbatch_size=2)
    with pytest.raises(ValueError, match="example_mask"):
        perex.per_example_grad(named, axis_name="batch")(params, X, example_mask=np.ones(7, bool))


def test_a_contrastive_loss_by_collectives():
    def fun(p, x, gather=lambda z: jax.lax.all_gather(z, "batch", tiled=True)):
        z = jnp.tanh(logits(p, x))
        return jax.nn.logsumexp(z @ gather(z).T, 1).sum()

    close(perex.stats.sum(perex.factored_grad(fun, axis_name="batch")(P, X)), jax.grad(fun)(P, X, lambda z: z))


MISTAKES = {
    "sizes": (lambda: perex.per_example_grad(loss)(P, X, Y[:5]), "argument 1 has 7.*argument 2 has 5"),
    "keyword labels": (lambda: perex.per_example_grad(loss)(P, X, y=Y), "positional.*keyword argument y"),
    "closed-over labels": (
        lambda: perex.per_example_grad(lambda p, x: ((logits(p, x)[:, 0] - Y) ** 2).mean())(P, X),
        "closed over",
    ),
    "indexed by closed-over labels": (
        lambda: perex.per_example_grad(lambda p, x: logits(p, x)[np.arange(7), Y].sum())(P, X),
        "closed over",
    ),
    "sliced labels": (
        lambda: perex.per_example_grad(lambda p, x: loss(p, x, jnp.tile(Y, 9)[: len(x)]))(P, X),
        "closed over",
    ),
    "labels by position": (
        lambda: perex.per_example_grad(lambda p, x: loss(p, x, jnp.asarray(Y)[jnp.arange(len(x))]))(P, X),
        "closed over",
    ),
    "keyword labels for one example": (
        lambda: perex.per_example_grad(lambda p, x, y: ((logits(p, x)[0] - y) ** 2).mean(), keep_batch_dim=False)(
            P, X, y=Y
        ),
        "by keyword",
    ),
    "squeezed": (lambda: perex.per_example_grad(lambda p, x, y: loss(p, x.squeeze(), y))(P, X, Y), "batch of one"),
    "matrix": (lambda: perex.per_example_grad(logits)(P, X), r"shape \[B, 6\].*jacobian"),
    "argnums past the end": (lambda: perex.per_example_grad(loss, 3)(P, X, Y), "argnums names argument 3"),
    "argnums on labels": (lambda: perex.per_example_grad(loss, 2)(P, X, Y), "no floating-point array"),
    "argnums on data": (lambda: perex.per_example_grad(loss, 1)(P, X, Y), "argnums and batch_argnums"),
    "scalar": (
        lambda: perex.per_example_grad(lambda p, x, y, s: loss(p, x, y) * s)(P, X, Y, 2.0),
        "argument 3.*scalar.*keyword",
    ),
    "no batch": (lambda: perex.per_example_grad(loss)(P, x=X, y=Y), "no batched array"),
    "one example": (lambda: perex.per_example_grad(lambda p, x: (p["w"].T @ x).sum())(P, X), "keep_batch_dim=False"),
    "one example, indexed": (
        lambda: perex.per_example_grad(lambda p, x, y: logits(p, x)[y])(P, X, Y),
        "keep_batch_dim=False",
    ),
    "pair": (lambda: perex.per_example_grad(lambda *a: (loss(*a), 1))(P, X, Y), "has_aux=True"),
    "no pair": (lambda: perex.per_example_grad(loss, has_aux=True)(P, X, Y), "pair"),
    "integer loss": (lambda: perex.per_example_grad(lambda p, x: logits(p, x).argmax(1))(P, X), "real floating-point"),
    "mask": (lambda: perex.per_example_grad(loss)(P, X, Y, example_mask=np.ones(6, bool)), "7 booleans"),
    "weights as mask": (lambda: perex.per_example_grad(loss)(P, X, Y, example_mask=np.ones(7)), "7 booleans"),
    "microbatch": (lambda: perex.per_example_grad(loss, microbatch_size=0), "positive int"),
    "max_norm": (lambda: perex.clipped_grad(loss, max_norm=-1.0), "≥ 0"),
    "groups": (lambda: perex.clipped_grad(loss, max_norm={"w": 1.0})(P, X, Y), "no limit for b"),
    "averaged": (lambda: perex.stats.norm(jax.grad(loss)(P, X, Y)), "not of jax.grad"),
    "dot": (lambda: perex.stats.dot(EXPECTED, {"w": P["w"].T, "b": P["b"]}), "structure and shapes"),
    "plain optax": (
        lambda: optax.sgd(1.0).update(perex.factored_grad(loss)(P, X, Y), optax.sgd(1.0).init(P)),
        "perex.stats",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_name_the_remedy(name):
    call, message = MISTAKES[name]
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_under_vmap_and_scan():
    clip = perex.clipped_grad(loss, max_norm=1.0, microbatch_size=4)
    xs = np.stack([X, -X])
    expected = jax.tree.map(lambda *parts: np.stack(parts), *(clip(P, x, Y) for x in xs))
    close(jax.vmap(clip, (None, 0, None))(P, xs, Y), expected)
    close(jax.lax.scan(lambda _, x: (None, clip(P, x, Y)), None, xs)[1], expected)
    norms = jax.vmap(lambda s: perex.per_example_grad_norm(lambda *a: s * loss(*a))(P, X, Y))(jnp.array([1.0, 3.0]))
    close(norms, np.outer([1, 3], np.linalg.norm(G, axis=1)))


@pytest.mark.parametrize("use", ["penalty", "clip", "features"])
def test_differentiated_again(use):
    w, x = normal(16, 12) / 4, normal(5, 2, 16)
    x[0], mask = 0, np.array([1, 1, 1, 1, 0], bool)  # a zero gradient, and a masked NaN
    fun = lambda w, x: jnp.sin(x @ w).sum()

    def ours(w):
        f = perex.factored_grad(fun, microbatch_size=2)(w, jnp.asarray(x).at[4].set(np.nan), example_mask=mask)
        if use == "features":
            return jnp.tanh(perex.stats.dense(f) @ w.T).sum()
        return (
            perex.stats.norm(f).sum() if use == "penalty" else jnp.sin(perex.stats.sum(perex.stats.clip(f, 1.0))).sum()
        )

    def plain(w):
        g = jax.vmap(jax.grad(fun), (None, 0))(w, x[1:4])
        norms = jnp.linalg.norm(g, axis=(1, 2))
        if use == "features":
            return jnp.tanh(g @ w.T).sum()
        return norms.sum() if use == "penalty" else jnp.sin((g / norms[:, None, None]).sum(0)).sum()

    with jax.checking_leaks():
        close(jax.jit(jax.grad(ours))(w), jax.grad(plain)(w), 1e-4)


def test_an_unjitted_call_sees_changed_closures_and_compiles_once(caplog):
    scales = {"number": 1.0, "array": np.ones(6, "f4")}
    norm = perex.per_example_grad_norm(lambda w, x: (x @ w * scales["array"]).sum() * scales["number"])
    first = norm(P["w"], X)
    scales["array"] = 3 * scales["array"]
    with jax.log_compiles():
        second = norm(P["w"], X)
    close(second, 3 * np.asarray(first))
    assert "Compiling" not in caplog.text
    scales["number"] = 2.0
    close(norm(P["w"], X), 6 * first)


def test_check_grads_catches_a_wrong_rule():
    wrong = jax.custom_vjp(jnp.sin)
    wrong.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (2 * g * jnp.cos(x),))
    perex.testing.check_grads(loss, P, X, Y)
    perex.testing.check_grads(dropped, P["w"], X, key=jax.random.key(0))
    with pytest.raises(AssertionError, match="finite differences"):
        perex.testing.check_grads(lambda p, x: wrong(logits(p, x)).sum(), P, X)


def test_import_leaves_optional_packages_alone():
    code = "import perex, sys; assert not {'flax', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match=r"no option microbatch\. .* microbatch_size"):
        perex.clipped_grad(jnp.sum, max_norm=1.0, microbatch=2)
