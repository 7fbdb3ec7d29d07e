"""The builtin engine's OpenAI API. It runs in the supervisor, between text and token ids."""
