"""A row-by-row model for jobs in other processes. It can be slowed, so that they can be killed."""

import os
import runpy
import time
from itertools import count
from pathlib import Path

import torch

from robfast.store import writers

# By path, since robustbench installs a package named `tests`.
TOYS = runpy.run_path(str(Path(__file__).parents[1] / "toys.py"))


def build():
    model = TOYS["RowByRow"](TOYS["wavy"]()[0])
    if marker := os.environ.get("STARTED_MARKER"):
        writers.COMMIT_SECONDS = 0.02
        gradients = count(-1)  # the checks take one

        def dawdle(*_):
            if torch.is_grad_enabled():
                time.sleep(0.01)
                if next(gradients) == int(os.environ.get("STARTED_AFTER", 0)):
                    Path(marker).touch()

        model.register_forward_hook(dawdle)
    return model
