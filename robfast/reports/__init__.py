"""Leaderboards, and stored results as tables, pages and plots. See docs/leaderboard.md."""
