"""Compact representations of gradients, and their algebra. Nothing here knows of jaxprs."""
