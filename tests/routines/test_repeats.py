"""Sums over repeated ids."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perex
from perex._routines import repeats
from tests.reference import close, integers, normal


@given(st.sampled_from([1, 7, 2**31 - 2]), st.lists(st.integers(-2, 8), min_size=12, max_size=12))
def test_duplicates_are_summed(height, offsets):
    ids, rows = np.array([i if i % 2 else height - i for i in offsets]), normal(12, 3)
    sparse = jax.jit(perex.SparseRows.from_rows, static_argnums=2)(
        jnp.asarray(np.clip(ids, -2, 2**31 - 1)), rows, height
    )
    real = list(dict.fromkeys(ids[(ids >= 0) & (ids < height)]))
    spare = min(12, height) - len(real)
    np.testing.assert_array_equal(sparse.ids, [*real, *[height] * spare])
    close(sparse.rows, np.array([rows[ids == i].sum(0) for i in real] + [np.zeros(3)] * spare))


@pytest.mark.parametrize("stride", [1, 2**10, 2**18])
def test_ids_that_share_their_low_bits(stride):
    ids = integers(4000, 5000) * stride
    sparse = jax.jit(perex.SparseRows.from_rows, static_argnums=2)(ids, np.ones((5000, 1), "f4"), 4000 * stride)
    distinct, counts = np.unique(ids, return_counts=True)
    order = np.argsort(sparse.ids)[: len(distinct)]
    np.testing.assert_array_equal([sparse.ids[order], sparse.rows[order, 0]], [distinct, counts])


@pytest.mark.parametrize("count", [1, 64, 65, 1000])
@pytest.mark.parametrize("height", [1, 5, 300])
def test_the_accelerator_sum_equals_the_cpu_sum(count, height):
    ids, rows = jnp.asarray(integers(height + 1, count), jnp.int32), jnp.asarray(normal(count, 3))
    rows = rows.at[count // 2, 0].set(jnp.nan)  # it must reach its own id only
    got, expected = (
        jax.jit(route, static_argnums=2)(ids, rows, height)
        for route in (repeats._sum_by_sorting, repeats._sum_by_scattering)
    )
    np.testing.assert_array_equal(got[0], expected[0])
    np.testing.assert_array_equal(jnp.isnan(got[1]), jnp.isnan(expected[1]))
    close(jnp.nan_to_num(got[1]), jnp.nan_to_num(expected[1]))


def test_the_accelerator_sum_scatters_nothing():
    with perex.tuning("gpu"):
        program = jax.jit(perex.SparseRows.from_rows, static_argnums=2).lower(integers(9, 100), normal(100, 3), 9)
    assert "stablehlo.scatter" not in program.as_text()
