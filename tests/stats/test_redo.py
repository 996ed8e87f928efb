"""The loop for examples that have lost their digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun

from perex._graphs.compat import all_equations
from perex._stats.redo import redo
from tests.reference import work

pytestmark = pytest.mark.on_cpu


def visits(lost):
    return redo(lost, jnp.zeros(len(lost), int), lambda counts, part, number: counts.at[number].add(1), ())


@pytest.mark.parametrize("places", [[], [0], [999], [3, 4, 700, 998], range(1000)])
def test_every_lost_example_is_visited_once_and_few_others_are(places):
    lost = np.isin(np.arange(1000), places)
    counts = np.asarray(jax.jit(visits)(lost))
    assert (counts[lost] == 1).all()
    assert counts.max(initial=0) <= 1 and counts[~lost].sum() <= 4


def test_a_step_does_not_search_the_whole_batch():
    def body(size):
        jaxpr = jax.make_jaxpr(lambda lost: redo(lost, 0.0, lambda total, *_: total + 1, ()))(np.ones(size, bool))
        (loop,) = (eqn for eqn in all_equations(jaxpr) if eqn.primitive.name == "while")
        return work(jaxpr_as_fun(loop.params["body_jaxpr"]), *loop.params["body_jaxpr"].in_avals)

    assert body(40_000) == body(10_000)
