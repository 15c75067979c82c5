"""Solvers for the tensor-train format."""
