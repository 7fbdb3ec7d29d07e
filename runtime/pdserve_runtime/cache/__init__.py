"""The KV cache: one layout, one owner, and one way to attach."""
