"""Serving results in vLLM on a GPU."""
