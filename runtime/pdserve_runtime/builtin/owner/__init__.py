"""The cache owner: the process that allocates the KV cache and does every transfer."""
