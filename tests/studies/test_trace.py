import numpy as np
import pytest
import torch

import robfast
from robfast.engine.diversity import diversity_index
from robfast.studies.variants import Baseline, RelaxedAPGD, ToACG, ToAPGD
from tests import toys

EPS = 0.03


@pytest.mark.slow
@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("trace", [True, "full"])
@pytest.mark.parametrize(
    "attack",
    ["race", robfast.CR(steps=30), robfast.ACG(steps=20, runs=2), robfast.Square(queries=40)],
    ids=str,
)
def test_tracing_changes_no_verdict_and_no_example(attack, trace, device):
    model, images, labels = toys.wavy(device=device)
    in_full = robfast.Race(effort="fast") if (attack, trace) == ("race", "full") else attack
    arguments = toys.RowByRow(model), images, labels, EPS, in_full
    plain = robfast.evaluate(*arguments, batch_size=5)
    traced = robfast.evaluate(*arguments, batch_size=5, trace=trace)
    assert plain.trace is None
    assert 0 < plain.robust_accuracy < 1
    assert torch.equal(plain.robust, traced.robust)
    assert torch.equal(plain.adversarial, traced.adversarial)
    assert plain.audit == traced.audit
    assert torch.equal(plain.forwards, traced.forwards) == (trace is True)
    checks = 1 if isinstance(attack, robfast.Square) else 2  # of the gradient, and of its masking
    assert (~traced.trace["probe"]).sum() == traced.backwards.sum() - checks


def test_a_full_trace_has_every_step_of_every_sample():
    model, images, labels = toys.wavy()
    result = robfast.evaluate(
        model, images, labels, EPS, robfast.ACG(steps=12, runs=2), trace="full", batch_size=4
    )
    rows = result.trace.reshape(24, 2, 13)
    for axis, name in enumerate(("sample", "run", "step")):
        assert np.array_equal(rows[name], np.indices(rows.shape)[axis])
    assert np.array_equal(np.isnan(rows["diversity"]), rows["step"] < 9)
    assert np.array_equal(rows["margin"].min((1, 2)) < 0, ~result.robust)


@pytest.mark.parametrize("attack", [robfast.ACG(steps=21, runs=1), Baseline(steps=21, runs=1)])
def test_the_columns_agree_with_the_points_that_the_model_saw(attack):
    model, images, labels = toys.wavy(n=1)
    seen, eps = [], 0.01

    def watched(x):
        seen.append(x.detach().clone())
        return model(x)

    result = robfast.evaluate(watched, images, labels, eps, attack, trace=True)
    searched = seen[-23:-1]  # the last call checks that the model has not changed
    rows, points = result.trace, torch.cat(searched).flatten(1).requires_grad_()
    assert result.robust.all()
    logits = model(points)
    rivals = logits.scatter(1, labels.expand(22, 1), -torch.inf).max(1)
    losses = rivals.values - logits[:, labels[0]]
    (gradients,), points = torch.autograd.grad(losses.sum(), points), points.detach()
    low, high = (images.flatten(1) - eps).clamp(min=0), (images.flatten(1) + eps).clamp(max=1)
    windows = torch.stack([points[i - 10 : i] for i in range(10, 23)])
    apart = (windows[:, None] - windows[:, :, None]).norm(dim=3)

    def check(name, expected, where=slice(None)):
        assert rows[name][where] == pytest.approx(np.asarray(expected), abs=1e-4), name

    check("loss", losses.detach())
    check("margin", -losses.detach())
    check("best_loss", losses.detach().cummax(0).values)
    check("rival", rivals.indices)
    check("radius", [eps] * 21, slice(21))
    check("moved", points.diff(dim=0).norm(dim=1), slice(21))
    check("diversity", diversity_index(apart, (high - low).norm().expand(13)), slice(9, None))
    direction = gradients[0]
    for i in range(4):  # before the first checkpoint
        if i:
            change = gradients[i - 1] - gradients[i]
            beta = (
                0
                if isinstance(attack, Baseline)
                else -(gradients[i] @ change) / (direction @ change)
            )
            direction = gradients[i] + beta * direction
            assert rows["beta"][i] == pytest.approx(float(beta), rel=1e-2)
        free = points[i] + 2 * eps * direction.sign()
        check("size", 2 * eps, i)
        check("cut", (free - free.clamp(low, high)).norm(), i)


def steps_of(attack):
    model, images, labels = toys.wavy(n=6)
    result = robfast.evaluate(toys.RowByRow(model), images, labels, 0.1, attack, trace="full")
    return result.trace.reshape(6, -1)[:, 1:-1]


@pytest.mark.parametrize(("kind", "before"), [(ToACG, Baseline), (ToAPGD, robfast.ACG)])
def test_a_switch_changes_the_rule_at_its_step_size(kind, before):
    rows, unswitched = steps_of(kind(runs=1, size=0.5)), steps_of(before(runs=1))
    early = rows["size"] > 0.051
    assert early.any()
    assert np.array_equal(rows["loss"][early], unswitched["loss"][early])
    assert not rows["beta"][early == (kind is ToACG)].any()
    assert rows["beta"][early != (kind is ToACG)].astype(bool).mean() > 0.5


def test_relaxed_apgd_widens_the_first_third_of_each_stretch():
    attack = RelaxedAPGD(runs=1)
    radii = steps_of(attack)["radius"][0]
    assert radii[[0, 5, 6, 21, 27, 40]] == pytest.approx([0.15, 0.15, 0.1, 0.125, 0.1, 0.1125])


def test_a_trace_is_refused_with_a_folder(tmp_path):
    with pytest.raises(robfast.InputError, match="keeps no trace"):
        robfast.evaluate(*toys.wavy(), trace=True, out=tmp_path)
    with pytest.raises(robfast.InputError, match="False, True or 'full'"):
        robfast.evaluate(*toys.wavy(), trace="all")
