"""Statistics over trees of per-example gradients."""
