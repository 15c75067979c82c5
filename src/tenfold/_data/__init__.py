"""The input of a fit: dense, streamed or a list of observed entries."""
