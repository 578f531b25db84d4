"""The user's own model: borrowed, checked and asked for verdicts. Start at opening.py."""
