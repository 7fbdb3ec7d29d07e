"""What runs for a deployment, and why a pod is not Ready. No I/O."""
