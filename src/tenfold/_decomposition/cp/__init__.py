"""Canonical polyadic (CP) decomposition."""
