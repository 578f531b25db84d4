"""Every check of what the user gives, made ahead of the engine. See docs/guarantees.md."""
