"""A row-by-row model for jobs in other processes. It can be slowed, so that they can be killed."""

import os
import time
from itertools import count
from pathlib import Path

import torch

from robfast.results import folder
from tests import toys


def build():
    model = toys.RowByRow(toys.wavy()[0])
    if marker := os.environ.get("STARTED_MARKER"):
        folder.COMMIT_SECONDS = 0.02
        gradients = count()

        def dawdle(*_):
            if torch.is_grad_enabled():
                time.sleep(0.01)
                if next(gradients) == int(os.environ.get("STARTED_AFTER", 0)):
                    Path(marker).touch()

        model.register_forward_hook(dawdle)
    return model
