"""Where samples come from. See docs/inputs.md."""
