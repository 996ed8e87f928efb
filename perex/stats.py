"""Several statistics from one backward pass.

Each takes the tree from `factored_grad` or `per_example_grad`, or any subtree of it.
"""

from perex._stats.basic import add, dense, dot, mean, sum
from perex._stats.clipping import clip
from perex._stats.covariance import covariance
from perex._stats.factors import factors
from perex._stats.gram import gram
from perex._stats.norms import leaf_norms, norm
from perex._stats.projection import project
from perex._stats.regroup import concatenate, group, scale, take
from perex._stats.sketch import sketch
from perex._stats.weighted import moments

__all__ = [
    "add",
    "clip",
    "concatenate",
    "covariance",
    "dense",
    "dot",
    "factors",
    "gram",
    "group",
    "leaf_norms",
    "mean",
    "moments",
    "norm",
    "project",
    "scale",
    "sketch",
    "sum",
    "take",
]
