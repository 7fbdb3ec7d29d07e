"""The benchmarks that need a real vLLM. They share its engines, whose start is slow."""
