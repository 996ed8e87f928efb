"""Reads jaxprs: finds the factors of a gradient, and how values depend on the batch."""
