"""Maps cuDNN's attention over examples by making them its own batch.

JAX's rule for `vmap` fails on a mask that broadcasts over heads, and sums the gradient of a bias over all examples.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from perex._graphs.graph import Step

PRIMITIVES = ("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper")
_BIAS = 3  # its place among the operands, and among the gradients
_RESIDUALS = range(10, 13)  # the operands of the backward pass that come from the forward one


def bind(step: Step, args: Sequence[Any]) -> list[Any]:
    """Operands that the call does not use are empty. All others start with the batch, or for a bias with 1."""
    is_backward, batch = step.primitive.name == PRIMITIVES[1], step.inputs[0].shape[0]
    has_extras = len(args) > (_RESIDUALS.stop if is_backward else _RESIDUALS.start)
    has_bias_gradient = is_backward and len(step.outputs) > _BIAS
    sums_bias_gradient = has_bias_gradient and step.inputs[_BIAS].shape[0] != batch
    if has_extras:  # those of a `score_mod`, whose axes are unknown
        return jax.custom_batching.sequential_vmap(lambda *xs: step.bind(xs))(*args)
    call = jax.custom_batching.custom_vmap(lambda *xs: step.bind(xs))

    @call.def_vmap
    def merged(examples: int, is_mapped: list[bool], *xs: Array) -> tuple[list[Array], list[bool]]:
        def operand(i: int, x: Array) -> Array:
            shape = step.inputs[i].shape
            if not x.size or (i == _BIAS and shape[0] == 1 and not is_mapped[i] and not has_bias_gradient):
                return x[0] if is_mapped[i] else x
            return jnp.broadcast_to(x, (examples, batch, *shape[1:])).reshape(examples * batch, *shape[1:])

        operands = [operand(i, x) for i, x in enumerate(xs)]
        outputs = [y.reshape(examples, batch, *y.shape[1:]) for y in step.bind(operands)]
        if sums_bias_gradient:
            outputs[_BIAS] = outputs[_BIAS].sum(1, keepdims=True)
        return outputs, [True] * len(outputs)

    return call(*args)
