"""The user's model: borrowed, checked, and calibrated for the search. Start at runner.py."""
