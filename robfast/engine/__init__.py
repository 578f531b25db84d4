"""Continuous batching for attacks. See docs/architecture.md."""
