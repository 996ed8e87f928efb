"""Jaxprs as graphs of steps: making them, comparing them and running them."""
