"""Supervises a stock engine in another container, and makes it speak our pod protocol."""
