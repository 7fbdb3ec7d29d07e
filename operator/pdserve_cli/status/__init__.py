"""`pdserve status`: each pod, and for whatever is not ready, the cause and what to do."""
