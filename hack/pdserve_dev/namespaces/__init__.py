"""A one-node Kubernetes in private Linux namespaces, for root on a machine with no Docker."""
