"""The words that every other package uses. It imports nothing else of ours."""
