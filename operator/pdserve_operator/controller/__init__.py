"""One pass over a deployment, and the events and lists that cause it."""
