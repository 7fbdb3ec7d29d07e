"""The ways to send a request through a prefill and a decode pod."""
