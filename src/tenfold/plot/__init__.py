"""Fits and models as Matplotlib `Figure`s. These need the `plot` extra."""

from tenfold.plot._fits import history, rank_selection, summary, tradeoff
from tenfold.plot._models import loadings, picture, spectrum

__all__ = ["history", "loadings", "picture", "rank_selection", "spectrum", "summary", "tradeoff"]
