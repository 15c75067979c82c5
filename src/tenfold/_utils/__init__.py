"""Argument validation, optional imports, atomic writes and memory limits."""
