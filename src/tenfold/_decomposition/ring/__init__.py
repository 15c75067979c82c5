"""Solvers for the tensor-ring format."""
