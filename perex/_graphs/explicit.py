"""Traces functions that state explicit shardings, such as `out_sharding=P("data")`.

One example cannot be split over devices. So such a function is traced on a mesh whose axes have one
device each, and its shardings are then dropped, which leaves their choice to XLA.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.sharding import AbstractMesh, AxisType

from perex._graphs.graph import Step, inline
from perex._graphs.nested import CONTROL_FLOW, rebuilt


def trace(fun: Callable[..., Any], *args: Any, axis_env: Any = None) -> tuple[Any, Any]:
    """`jax.make_jaxpr(fun, return_shape=True)(*args)`."""
    make: Any = partial(jax.make_jaxpr, axis_env=axis_env, return_shape=True)
    mesh = jax.sharding.get_abstract_mesh()
    try:
        return make(fun)(*args)
    except ValueError as error:
        if not mesh.are_all_axes_auto or "PartitionSpec" not in str(error):
            raise
    names = mesh.axis_names
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jnp.shape(x), x.dtype if hasattr(x, "dtype") else jnp.result_type(x)), args
    )
    # A mesh context can only be swapped for one of another size by way of the empty mesh.
    with (
        jax.remove_size_one_mesh_axis_from_type(True),
        jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
        jax.sharding.use_abstract_mesh(AbstractMesh((1,) * len(names), names, (AxisType.Explicit,) * len(names))),
    ):
        jaxpr, outputs = make(lambda *xs: fun(*xs))(*types)
    structure = jax.tree.structure(outputs)
    return make(lambda *xs: structure.unflatten(_unsharded(jaxpr, *jax.tree.leaves(xs))))(*args)


def _unsharded(jaxpr: Any, *args: Any) -> list[Any]:
    return inline(jaxpr, rules_too=True)(*args, bind=_run)


def _run(step: Step, args: list[Any]) -> Sequence[Any]:
    if step.primitive.name == "reshard":
        return args
    if step.primitive in CONTROL_FLOW:
        return rebuilt(step, args, _unsharded)
    params = {name: None if isinstance(x, jax.NamedSharding) else x for name, x in step.params.items()}
    with source_info_util.user_context(step.site.traceback):
        out = step.primitive.bind(*args, **params)
    return out if step.primitive.multiple_results else [out]
