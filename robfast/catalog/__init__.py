"""Models and data by name, and the figures published for them. See docs/inputs.md."""
