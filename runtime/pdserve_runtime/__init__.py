"""What runs inside pdserve pods: the cache, its transfer, the engine and the router."""
