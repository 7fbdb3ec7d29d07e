"""The NIXL backend, which reads a peer's arena directly, over whatever transport UCX finds."""
