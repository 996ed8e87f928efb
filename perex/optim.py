"""Optax gradient transformations for sparse and per-example gradients."""

from perex._optim.adagrad import RowwiseAdagradState, rowwise_adagrad
from perex._optim.adamw import LazyAdamwState, lazy_adamw, settle
from perex._optim.kfac import KfacState, kfac
from perex._optim.lazy import global_norm, lazy
from perex._optim.moments import WithMomentsState, with_moments
from perex._optim.natural import NaturalGradientState, natural_gradient
from perex._optim.private import PrivateState, private

__all__ = [
    "KfacState",
    "LazyAdamwState",
    "NaturalGradientState",
    "PrivateState",
    "RowwiseAdagradState",
    "WithMomentsState",
    "global_norm",
    "kfac",
    "lazy",
    "lazy_adamw",
    "natural_gradient",
    "private",
    "rowwise_adagrad",
    "settle",
    "with_moments",
]
