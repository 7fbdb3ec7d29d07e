"""Keeps the cache owner and the engine process running."""
