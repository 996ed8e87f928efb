"""Traces functions that state explicit shardings, such as `out_sharding=P("data")`.

One example cannot be split over devices. So such a function is traced on a mesh whose axes have one
device each, and its shardings are then dropped, which leaves their choice to XLA.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import primitives as prims
from jax.sharding import AbstractMesh, AxisType

from perex._tracing.compat import scan_counts
from perex._tracing.graph import Step, inline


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
    graph = inline(jaxpr, rules_too=True)
    env = dict(zip(graph.inputs, args, strict=True))
    for step in graph.steps:
        env.update(zip(step.outputs, _run(step, [env.get(v, v.constant) for v in step.inputs]), strict=True))
    return [env.get(v, v.constant) for v in graph.outputs]


def _run(step: Step, args: list[Any]) -> Sequence[Any]:
    p = step.params
    if step.primitive.name == "reshard":
        return args
    if step.primitive is prims.cond_p:
        return lax.switch(args[0], [partial(_unsharded, branch) for branch in p["branches"]], *args[1:])
    if step.primitive is prims.while_p:
        i, j = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
        return lax.while_loop(
            lambda carry: _unsharded(p["cond_jaxpr"], *args[:i], *carry)[0],
            lambda carry: _unsharded(p["body_jaxpr"], *args[i:j], *carry),
            args[j:],
        )
    if step.primitive is prims.scan_p:
        i, n = scan_counts(p)

        def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = _unsharded(p["jaxpr"], *args[:i], *carry, *xs)
            return outputs[:n], outputs[n:]

        carry, ys = lax.scan(body, args[i : i + n], args[i + n :], p["length"], p["reverse"], p["unroll"])
        return [*carry, *ys]
    params = {name: None if isinstance(x, jax.NamedSharding) else x for name, x in p.items()}
    with source_info_util.user_context(step.site.traceback):
        out = step.primitive.bind(*args, **params)
    return out if step.primitive.multiple_results else [out]
