"""The back end that reads a peer's arena directly, over whatever UCX finds."""
