"""The HTTP code that the router and the model pods share."""
