"""The builtin engine. It sees token ids only, and computes on the attached cache in place."""
