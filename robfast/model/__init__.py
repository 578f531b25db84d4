"""The user's model: borrowed, checked, and surveyed for the search."""
