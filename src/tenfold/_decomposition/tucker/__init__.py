"""Solvers for the Tucker format."""
