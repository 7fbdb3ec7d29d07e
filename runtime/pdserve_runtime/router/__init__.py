"""The OpenAI endpoint of a deployment: sends each request through a prefill and a decode pod."""
