"""Where samples come from. See docs/data.md."""
