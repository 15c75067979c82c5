"""Data in, `Fit` out."""
