"""Many models, each held against its published figures. See docs/leaderboard.md."""
