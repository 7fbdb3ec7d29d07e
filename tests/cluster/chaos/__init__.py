"""Seeded faults on the real cluster, under load. `make chaos` is the long run."""
