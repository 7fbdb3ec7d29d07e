"""Asks pods how they are: sets model pods' readiness gates, and learns what routers know."""
