"""The OpenAI API of a model pod. It runs in the supervisor, and turns text into token ids."""
