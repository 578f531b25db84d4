"""The stages that take a job's samples to their records. See docs/architecture.md."""
