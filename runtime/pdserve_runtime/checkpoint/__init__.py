"""Finds, reads and checks a model in the Hugging Face layout."""
