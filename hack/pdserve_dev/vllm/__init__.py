"""A real vLLM on CPU, for the tests and `make demo-vllm`."""
