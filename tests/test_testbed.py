"""A published model, where the authors' own code gives the count to match."""

import robfast


def test_cr_matches_its_authors(testbed, device):
    result = robfast.evaluate(*testbed.load("cifar-cnn-mix"), attack="cr", device=device)
    assert result.clean.sum() == 681
    assert abs(result.robust.sum() - 123) <= 3
