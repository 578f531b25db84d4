import datetime
import decimal
import fractions
import random
import time
import uuid

import numpy as np
import torch

from robfast.data.files import read_arrays


def test_a_training_scripts_metadata_is_passed_over(tmp_path):
    facts = [torch.__version__, uuid.uuid4(), decimal.Decimal(1), fractions.Fraction(8, 255)]
    facts += [datetime.time(), time.gmtime(0), random.Random(0)]
    facts += [np.random.default_rng(0), np.random.RandomState(0)]
    stored = {"Images": torch.ones(1, 2), "LABELS": torch.tensor([3]), "facts": facts}
    torch.save(stored, tmp_path / "a.pt")
    assert read_arrays(tmp_path / "a.pt")[1].tolist() == [3]
