"""The first process of a model pod: runs the owner and the engine, and answers for both."""
