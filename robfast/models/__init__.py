"""Models as the command line names them. See docs/models.md."""
