"""Optax gradient transformations for sparse and per-example gradients."""

from perex._optim.kfac import KfacState, kfac
from perex._optim.lazy import lazy
from perex._optim.moments import WithMomentsState, with_moments
from perex._optim.natural import NaturalGradientState, natural_gradient
from perex._optim.private import PrivateState, private

__all__ = [
    "KfacState",
    "NaturalGradientState",
    "PrivateState",
    "WithMomentsState",
    "kfac",
    "lazy",
    "natural_gradient",
    "private",
    "with_moments",
]
