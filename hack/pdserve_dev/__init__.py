"""Set-up, cluster and image tooling for a checkout. Not part of the distribution."""
