"""The state, probes, drain and metrics of a model pod of any engine."""
