"""Our own engine: a cache owner and an engine process, kept running by the supervisor."""
