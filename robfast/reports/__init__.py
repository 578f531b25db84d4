"""Stored results as tables, pages and plots. See docs/leaderboard.md."""
