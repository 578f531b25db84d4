"""What an evaluation leaves behind. See docs/results.md."""
