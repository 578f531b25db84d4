"""The search copy: the user's model, made faster. See docs/internals.md."""
