"""The one brute-force reference: a Python loop of `jax.grad` in float64."""

import math
import os
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.flatten_util import ravel_pytree

import perex
from perex._graphs.compat import inner_jaxprs, opened


def normal(*shape, seed=0, dtype=np.float32):
    random = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    x = random.normal(size=shape)
    return (x + 1j * random.normal(size=shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def integers(high, *shape, seed=0):
    return np.random.default_rng(seed).integers(high, size=shape, dtype=np.int32)


def double(tree):
    def cast(x):
        x = np.asarray(x)
        return (
            x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
            if jnp.issubdtype(x.dtype, jnp.inexact)
            else x
        )

    return jax.tree.map(cast, tree)


def loop(fun, params, *batch, derivative=None):
    """Each example's gradient, stacked."""
    with jax.enable_x64():
        params, batch = double((params, batch))
        one = jax.jit(derivative or jax.grad(lambda *args: fun(*args).sum()))
        size = len(jax.tree.leaves(batch)[0])
        grads = [one(params, *jax.tree.map(lambda x, i=i: x[i : i + 1], batch)) for i in range(size)]
        return jax.tree.map(lambda *xs: np.stack(xs), *grads)


def matrix(grads, leading=1):
    """[B, P], in `ravel_pytree` order."""
    return np.concatenate([np.reshape(x, (*x.shape[:leading], -1)) for x in jax.tree.leaves(grads)], -1)


def flat(tree):
    return matrix(double(tree), 0)


def close(got, expected, tolerance=2e-5):
    """Compares trees or arrays, relative to the largest expected entry. A vector stands for a raveled tree."""
    is_raveled = isinstance(expected, np.ndarray) and expected.ndim == 1
    if jax.tree.structure(got) == jax.tree.structure(expected) and not is_raveled:
        assert [np.shape(x) for x in jax.tree.leaves(got)] == [np.shape(x) for x in jax.tree.leaves(expected)]
    got, expected = flat(got), flat(expected)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0), equal_nan=False)


def clipped_sum(g, max_norm):
    norms = np.linalg.norm(g, axis=1)
    return np.minimum(1, max_norm / np.maximum(norms, 1e-300)) @ g


def forms(fun, *args, **options):
    return {row.name: row.form for row in perex.explain(fun, **options)(*args)}


def check_statistics(make, expected, *args, tolerance=2e-5, everything=True):
    """Checks the statistics of the factored gradients `make(*args)` against the arrays `expected`, and returns them."""
    g = matrix(expected)
    max_norm = float(np.median(np.linalg.norm(g, axis=1)))
    v = jax.tree.map(lambda x: normal(*x.shape[1:], seed=9, dtype="c8" if x.dtype.kind == "c" else "f4"), expected)

    @jax.jit
    def statistics(*args):
        f, s, key = make(*args), perex.stats, jax.random.key(0)
        found = {"dense": s.dense(f), "norms": s.norm(f), "clipped": s.sum(s.clip(f, max_norm)), "dots": s.dot(f, v)}
        if everything:
            found |= {"gram": s.gram(f), "moments": s.moments(f)}
            found["projections"] = s.project(f, key, 8), s.project(s.dense(f), key, 8)
        return f, found

    factored, found = statistics(*args)
    close(found["dense"], expected, tolerance)
    close(found["norms"], np.linalg.norm(g, axis=1), tolerance)
    close(found["clipped"], clipped_sum(g, max_norm), tolerance)
    close(found["dots"], g.conj() @ flat(v), 5 * tolerance)
    if everything:
        close(found["gram"], g.conj() @ g.T, tolerance)
        close(found["moments"].mean, g.mean(0), 2 * tolerance)
        np.testing.assert_allclose(flat(found["moments"].variance), g.var(0), atol=tolerance * np.abs(g).max() ** 2)
        close(*found["projections"], 5 * tolerance)
    return factored


def check(fun, params, *batch, form=None, **options):
    """Checks the statistics of `fun`'s factored gradients. `form` is that of all leaves, or a dict for some.

    A leaf with a factored form must also be stored in less than its full size.
    """
    factored = check_statistics(perex.factored_grad(fun), loop(fun, params, *batch), params, *batch, **options)
    leaves = jax.tree.leaves_with_path(factored, is_leaf=lambda x: isinstance(x, perex.Factored))
    leaves = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
    for name, wanted in (dict.fromkeys(leaves, form) if isinstance(form, str) else form or {}).items():
        assert leaves[name].form == wanted, (name, leaves[name])
        assert "dense" in wanted or leaves[name].nbytes < np.prod(leaves[name].shape) * leaves[name].dtype.itemsize, (
            leaves[name]
        )
    return factored


def compiled(fun, *args, **options):
    usual = {"xla_cpu_use_fusion_emitters": True} if "fusion_emitters" in os.environ["XLA_FLAGS"] else None
    return jax.jit(fun, **options).lower(*args).compile(usual)


def memory(fun, *args):
    """The bytes of scratch and results."""
    analysis = compiled(fun, *args).memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


def flops(fun, *args):
    """XLA's count, which takes a loop's body once."""
    return jax.jit(fun).lower(*args).cost_analysis()["flops"]


def work(fun, *args):
    """The multiply-adds of all matmuls and the entries of all other results, with a scan's body counted at each step.

    A `while` loop is left out: perex enters those only for examples that have lost their digits.
    """

    def of_jaxpr(jaxpr):
        return sum(map(of_equation, opened(jaxpr)[0].eqns))

    def of_equation(eqn):
        if bodies := inner_jaxprs(eqn):
            return 0 if eqn.primitive.name == "while" else eqn.params.get("length", 1) * max(map(of_jaxpr, bodies))
        summed = eqn.params["dimension_numbers"][0][0] if eqn.primitive.name == "dot_general" else ()
        return sum(v.aval.size for v in eqn.outvars) * math.prod(eqn.invars[0].aval.shape[i] for i in summed)

    return of_jaxpr(jax.make_jaxpr(fun)(*args))


def fisher_matrix(apply, params, x, likelihood):
    """The true Fisher in float64, in `ravel_pytree` order."""
    with jax.enable_x64():
        (vector, unravel), x = ravel_pytree(double(params)), double(x)
        z = np.asarray(apply(unravel(vector), x))
        jacobian = np.asarray(jax.jit(jax.jacrev(lambda v: apply(unravel(v), x)))(vector))  # [B, *out, P]
    if likelihood == "categorical":
        p = scipy.special.softmax(z, -1)[..., None]
        jacobian = np.sqrt(p) * (jacobian - (p * jacobian).sum(-2, keepdims=True))
    elif likelihood == "bernoulli":
        jacobian = np.sqrt(scipy.special.expit(z) * scipy.special.expit(-z))[..., None] * jacobian
    rows = jacobian.reshape(-1, len(vector))
    return rows.T @ rows / len(z)
