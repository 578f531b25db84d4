"""The tasks, with their options. See docs/tasks.md."""

from robfast.core.tasks import Embedding, MultiLabel, Regression, Segmentation

__all__ = ["Embedding", "MultiLabel", "Regression", "Segmentation"]
