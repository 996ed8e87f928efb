"""Statistics of per-example gradients, for any JAX model, at about the price of one gradient."""

import importlib
from types import ModuleType

from perex import optim, stats, testing
from perex._curvature.fisher import Fisher
from perex._curvature.kronecker import Kronecker
from perex._embedding import embedding_bag, embedding_lookup
from perex._forms.clipped import ClippedSum
from perex._forms.factored import Factored
from perex._forms.sparse_rows import SparseRows
from perex._stats.covariance import Covariance, CrossCovariance
from perex._stats.factors import Factors
from perex._stats.moments import Moments
from perex._stats.weighted import WeightedMoments
from perex._transforms.accumulate import accumulate
from perex._transforms.bounded_memory import ClipReport, clipped_sum, grad_stats
from perex._transforms.explain import Explanation, explain
from perex._transforms.fisher import ekfac, empirical_kfac, fisher, fisher_diag, kfac
from perex._transforms.gradients import (
    clipped_grad,
    factored_grad,
    factored_value_and_grad,
    per_example_grad,
    per_example_grad_norm,
    per_example_value_and_grad,
)
from perex._transforms.influence import influence, search
from perex._transforms.jacobians import jacobian, ntk
from perex._transforms.second_order import (
    empirical_fisher_diag,
    grad_covariance,
    grad_cross_covariance,
    grad_gram,
    grad_moments,
)
from perex._transforms.sparse import sparse_grad, sparse_value_and_grad
from perex._tuning import tuning

__version__ = "0.1.0"

__all__ = [
    "ClipReport",
    "ClippedSum",
    "Covariance",
    "CrossCovariance",
    "Explanation",
    "Factored",
    "Factors",
    "Fisher",
    "Kronecker",
    "Moments",
    "SparseRows",
    "WeightedMoments",
    "accumulate",
    "clipped_grad",
    "clipped_sum",
    "ekfac",
    "embedding_bag",
    "embedding_lookup",
    "empirical_fisher_diag",
    "empirical_kfac",
    "explain",
    "factored_grad",
    "factored_value_and_grad",
    "fisher",
    "fisher_diag",
    "grad_covariance",
    "grad_cross_covariance",
    "grad_gram",
    "grad_moments",
    "grad_stats",
    "influence",
    "jacobian",
    "kfac",
    "ntk",
    "optim",
    "per_example_grad",
    "per_example_grad_norm",
    "per_example_value_and_grad",
    "search",
    "sparse_grad",
    "sparse_value_and_grad",
    "stats",
    "testing",
    "tuning",
]  # fmt: skip


def __getattr__(name: str) -> ModuleType:
    """Imports the modules that need Flax, matplotlib or dp_accounting on first use."""
    if name in ("linen", "nnx", "plot", "privacy"):
        return importlib.import_module(f"perex.{name}")
    raise AttributeError(f"module 'perex' has no attribute {name!r}")
