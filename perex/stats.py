"""Several statistics from one backward pass.

Each takes the tree from `factored_grad` or `per_example_grad`, or any subtree of it.
"""

from perex._stats.basic import dense, dot, mean, sum
from perex._stats.clipping import clip
from perex._stats.covariance import covariance
from perex._stats.gram import gram
from perex._stats.norms import norm
from perex._stats.projection import project
from perex._stats.weighted import moments

__all__ = ["clip", "covariance", "dense", "dot", "gram", "mean", "moments", "norm", "project", "sum"]
