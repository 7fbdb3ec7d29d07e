"""Decides how many pods each ReplicaSet should have next. No I/O."""
