"""Moves KV from cache owner to cache owner. The reader pulls, so nobody writes to a peer."""
