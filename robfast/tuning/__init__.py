"""The search copy: the user's model, made faster. See README.md."""
