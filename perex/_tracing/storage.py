"""What a job wants kept as factors, and what it wants multiplied out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax import Array

from perex._forms.sums import Terms


@dataclass(frozen=True)
class Storage:
    finds_factors: bool = True  # without it, every gradient is an array, as under `vmap(grad)`
    keeps_products: bool = True  # without it, only lookups stay factored
    compacts: bool = True  # whether terms are multiplied out where that is smaller
    keeps_positions: bool = False  # whether a sum over positions, as for a bias, is kept as factors too
    # For a job that wants only norms: gives one example's norm for each of a scanned layer's weights. The norms then
    # leave the scan in place of the factors, as the gradient of a vector with an entry for each layer.
    layer_norms: Callable[[Sequence[Terms]], list[Array]] | None = None


SMALLEST = Storage()
ALL_FACTORS = Storage(compacts=False, keeps_positions=True)
ROWS_ONLY = Storage(keeps_products=False, compacts=False)
ARRAYS = Storage(finds_factors=False)
