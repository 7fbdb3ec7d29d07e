"""All that the sidecar knows of vLLM alone."""
