"""The entry point of a model pod's supervisor, for any engine."""
