"""The Fisher information beyond its diagonal: as an operator, and as Kronecker products."""
