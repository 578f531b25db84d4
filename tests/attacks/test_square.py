"""Square's proposals, watched from inside the model."""

import pytest
import torch

import robfast
from robfast import Square
from robfast.model.independence import PLACES
from tests import toys
from tests.toys import CHECKS


def queries(shape, count, device):
    """The perturbations tried against a margin that falls with a weighted sum, and their losses."""
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    seen = []

    def model(x):
        seen.append(x[0] - 0.5)
        rival = (x * weights).flatten(1).sum(1)
        return torch.stack([rival * 0 + 256, rival], 1)

    image = torch.full((1, *shape), 0.5, device=device)
    result = robfast.evaluate(model, image, [0], 0.25, Square(queries=count))
    assert (result.forwards.item(), result.backwards.item()) == (CHECKS + PLACES + count + 2, 1)
    searched = [delta for delta in seen if delta.abs().min() == 0.25][-count - 1 :]
    return [(delta, model((delta + 0.5)[None]).diff().item()) for delta in searched]


def test_stripes_then_greedy_windows_of_shrinking_size(device):
    (best, best_loss), *tried = queries((3, 20, 20), 120, device)
    assert torch.equal(best, best[:, :1].expand_as(best))
    assert 0.3 < (best > 0).float().mean() < 0.7
    sides = []
    for delta, loss in tried:
        assert (delta.abs() == 0.25).all()
        changed = delta != best
        assert all(
            len(channel[where].unique()) <= 1 for channel, where in zip(delta, changed, strict=True)
        )
        _, ys, xs = changed.nonzero().t()
        sides.append(max(int(v.max() - v.min()) + 1 for v in (ys, xs)) if len(ys) else 0)
        if loss > best_loss:
            best, best_loss = delta, loss
    assert [max(sides[a:b]) for a, b in ((0, 11), (11, 51), (51, 120))] == [18, 13, 9]


@pytest.mark.parametrize("shape", [(12,), (3, 4), (2, 1, 6), (2, 2, 2, 2)])
def test_any_shape_reaches_the_best_corner(shape, device):
    tried = queries(shape, 1000, device)
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert torch.equal(max(tried, key=lambda pair: pair[1])[0].cpu(), 0.25 * weights.sign())


def test_scores_that_never_move_are_warned_of():
    model, images, labels, _ = toys.linear(20)
    job = images, labels, 0.01, robfast.Square(queries=50)
    (warning,) = robfast.evaluate(lambda x: torch.eye(4)[model(x).argmax(1)], *job).warnings
    assert "never moved" in warning
    assert not robfast.evaluate(model, *job).warnings


def test_scores_that_never_move_are_attacked_as_labels():
    model, images, labels, _ = toys.linear(24)

    def one_hot(x):
        logits = model(x)
        return torch.nn.functional.one_hot(logits.argmax(1), logits.shape[1]).float()

    by_scores = robfast.evaluate(one_hot, images, labels, 0.08, access="scores", queries=400)
    by_labels = robfast.evaluate(model, images, labels, 0.08, access="labels", queries=375)
    assert by_scores.robust.sum() <= by_labels.robust.sum() < 20
    assert by_scores.forwards[1:].max() <= 400
    assert any("RayS" in warning for warning in by_scores.warnings)
