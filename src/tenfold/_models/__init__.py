"""The models and the result of a fit."""
