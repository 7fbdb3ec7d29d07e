"""The model pod of each engine."""
