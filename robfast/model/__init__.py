"""How the search sees a model: soft slopes at its kinks, and scores from before any squash."""
