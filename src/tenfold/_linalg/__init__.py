"""Linear algebra on plain arrays; no models."""
