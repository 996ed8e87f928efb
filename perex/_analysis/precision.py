"""Reads off how precisely a model multiplies, so that statistics can do the same."""

from collections.abc import Iterable
from typing import Any

from jax.lax import DotAlgorithmPreset, Precision

from perex._forms.base import higher
from perex._graphs.compat import with_inner_equations

# These round float32 at least as much as the default does.
_ONE_PASS = (None, DotAlgorithmPreset.DEFAULT, DotAlgorithmPreset.TF32_TF32_F32, DotAlgorithmPreset.BF16_BF16_F32)


def precision_of(step: Any) -> Precision:
    """That of a matmul or a convolution. An algorithm of several passes counts as the highest."""
    asked = step.params["precision"]
    if isinstance(asked, tuple) and all(isinstance(part, Precision) for part in asked):
        return higher(*asked)
    return Precision.DEFAULT if asked in _ONE_PASS else Precision.HIGHEST


def highest_precision(steps: Iterable[Any]) -> Precision:
    """The highest that any product asks for, and the highest there is if there is no product."""
    return higher(*(precision_of(x) for step in steps for x in with_inner_equations(step) if "precision" in x.params))
