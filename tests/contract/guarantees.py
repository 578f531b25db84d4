"""Each guarantee, as a check of one entry point on one job."""

import copy
import csv
import re
import shutil
import warnings

import pytest
import torch
from torch import nn

import robfast
from robfast.core import limits
from robfast.store import writers


def points_are_allowed(entry_point, job):
    points = job.points(entry_point)
    sizes = job.threat.size(points.double() - job.images.double())
    assert 0 < sizes.max() <= job.threat.eps
    assert points.min() >= 0
    assert points.max() <= 1


class Overshooting(robfast.Threat):
    def distances(self, points, clean):
        return (points.double() - clean).flatten(1).abs().amax(1)

    def project(self, points, clean, radii):
        radii = 1.5 * radii.view(-1, 1, 1, 1)
        return (clean + (points - clean).clamp(-radii, radii)).clamp(0, 1)


def a_faulty_threat_is_refused(entry_point, job):
    with pytest.raises(robfast.RobfastError, match="project"):
        job.run(entry_point, norm=Overshooting)


class BatchMean(nn.Module):
    def forward(self, x):
        return x - x.mean(0) + 0.5


def a_model_that_depends_on_its_batch_is_refused(entry_point, job):
    with pytest.raises(robfast.InputError, match="depends on"):
        job.run(entry_point, job.around(BatchMean(), job.network))


def in_training(job):
    norm = nn.BatchNorm2d(job.images.shape[1], eps=1e-12)
    return job.around(norm, nn.Dropout(), job.network).train()


def state_of(model, job):
    return {
        "modes": [module.training for module in model.modules()],
        "tensors": {name: value.tolist() for name, value in model.state_dict().items()},
        "gradients": [(weight.grad, weight.requires_grad) for weight in model.parameters()],
        "data": (job.images.tolist(), job.labels.tolist(), job.images.requires_grad),
        "generator": torch.get_rng_state().tolist(),
        "flags": (torch.is_grad_enabled(), torch.backends.cudnn.allow_tf32),
    }


def the_model_is_left_as_found(entry_point, job):
    model = in_training(job)
    before = state_of(model, job)
    job.run(entry_point, model)
    assert state_of(model, job) == before


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 0 * gradient


class Hiding(nn.Module):
    """The same function, whose gradient is only that of a share of the pixels."""

    def __init__(self, shown_rows):
        super().__init__()
        self.shown_rows = shown_rows

    def forward(self, x):
        shown, hidden = x[:, :, : self.shown_rows], x[:, :, self.shown_rows :]
        return torch.cat([shown, NoGradient.apply(hidden)], 2)


def a_hidden_gradient_is_attacked_or_reported(entry_point, job, **options):
    if entry_point == "perturb":  # which has no time to measure a part of the gradient
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job.run(entry_point, job.around(Hiding(0), job.network), **options)
        assert any("gradient" in str(warning.message) for warning in caught)
        return
    model = job.around(Hiding(1), job.network)
    if job.kind.access == "none":  # only a surrogate's gradient can mislead the attack
        outcome = job.run(entry_point, surrogate=model)
        if not any("gradient" in warning for warning in outcome.warnings):
            assert outcome.robust.sum() <= job.robust(entry_point, surrogate=job.model).sum()
        return
    outcome = job.run(entry_point, model, **options)
    is_reported = any("gradient" in warning.lower() for warning in outcome.warnings)
    if not is_reported:
        robust = job.robust(entry_point, model=model, **options)
        assert robust.sum() <= job.robust(entry_point, **options).sum()


def more_is_never_weaker(entry_point, job, folder):
    robust = job.robust(entry_point, out=folder / "first")
    assert not robust.all()
    assert job.robust(entry_point, eps=job.threat.larger_eps).sum() <= robust.sum()
    if job.kind.access == "none":  # which has no effort: an attacker cannot tell a better point
        other = {"surrogate": job.around(job.network, Rolled()), "out": folder / "next"}
        assert not (job.robust(entry_point, survivors_of=folder / "first", **other) & ~robust).any()
        return
    has_gradients = job.kind.access == "gradients"
    more = {"effort": "standard"} if has_gradients else {"queries": 400}
    # A curve at another effort is a new search, which may miss a local maximum that the first met.
    missed = 1 if entry_point == "curve" else 0
    assert job.robust(entry_point, **more).sum() <= robust.sum() + missed
    if entry_point == "evaluate":
        least = {"attack": robfast.Square(queries=2)} if has_gradients else {"queries": 10}
        later = job.robust(entry_point, survivors_of=folder / "first", out=folder / "next", **least)
        assert not (later & ~robust).any()


class Interrupting(nn.Module):
    """Counts rows. After so many it copies the folder, as a kill would leave it, and stops."""

    def __init__(self, rows=None, folder=None):
        super().__init__()
        self.state = {"seen": 0, "rows": rows, "folder": folder}

    def forward(self, x):
        state = self.state
        state["seen"] += len(x)
        if state["rows"] is not None and state["seen"] > state["rows"]:
            state["rows"] = None
            shutil.copytree(state["folder"], state["folder"].with_name("killed"))
            raise KeyboardInterrupt
        return x


def rows_taken(entry_point, job, **options):
    counter = Interrupting()
    job.run(entry_point, job.around(counter, job.network), **options)
    return counter.state["seen"]


def finished_samples_survive(entry_point, job, folder, monkeypatch):
    monkeypatch.setattr(writers, "COMMIT_SECONDS", 0)
    whole = rows_taken(entry_point, job, out=folder / "whole", batch_size=4)
    model = job.around(Interrupting(0.9 * whole, folder / "interrupted"), job.network)
    with pytest.raises(KeyboardInterrupt):
        job.run(entry_point, model, out=folder / "interrupted", batch_size=4)
    for name in ("interrupted", "killed"):
        assert saved_records(folder / name) >= saved_records(folder / "whole") // 4 > 0
        job.run(entry_point, model, out=folder / name, batch_size=4)
        assert saved_records(folder / name) == saved_records(folder / "whole")


def saved_records(folder):
    """Of samples, or of corruptions."""
    logs = [log.read_text() for log in folder.glob("records-*")]
    return sum(log.count('"verdict"') + log.count('"severity"') for log in logs)


class Rolled(nn.Module):
    def forward(self, outputs):
        return outputs.roll(1, 1)


def other_models(job):
    """With other weights, and with the same weights but other code."""
    network = copy.deepcopy(job.network)
    next(network.parameters()).data.mul_(1.1)
    return [job.around(network), job.around(job.network, Rolled())]


def damage(folder):
    """Changes one digit of a record."""
    log = next(folder.glob("records-*"))
    text = log.read_text()
    place = re.search(r'"(?:forwards|severity)": (\d)', text).start(1)
    log.write_text(text[:place] + ("2" if text[place] == "1" else "1") + text[place + 1 :])


def a_folder_notices_changes(entry_point, job, folder):
    job.run(entry_point, out=folder)
    for model in other_models(job):
        with pytest.raises(robfast.InputError, match=r"another (job|model)"):
            job.run(entry_point, model, out=folder)
    with pytest.raises(robfast.InputError, match=r"another job|other (data|images)"):
        job.run(entry_point, images=job.images.flip(3), out=folder)
    job.run(entry_point, out=folder)
    damage(folder)
    with pytest.raises(robfast.RobfastError, match="damaged"):
        job.run(entry_point, out=folder)


def too_much_is_refused_early(entry_point, job, monkeypatch):
    monkeypatch.setattr(limits, "LOGITS", job.samples)
    counter = Interrupting()
    with pytest.raises(robfast.InputError, match="limit"):
        job.run(entry_point, job.around(counter, job.network))
    assert counter.state["seen"] < job.samples // 2


def only_like_figures_share_a_table(entry_point, job, board, run):
    def tables():
        assert run(f"report {board}")[0] == 0
        return len(list(board.glob("table*.tex")))

    job.run(entry_point, out=board / "=1+1")
    job.run(entry_point, other_models(job)[0], out=board / "alike")
    assert tables() == 1
    unlike = {"n": 2} if entry_point == "corruptions" else {"eps": job.threat.larger_eps}
    job.run(entry_point, out=board / "unlike", **unlike)
    assert tables() == 2
    with (board / "report.csv").open(encoding="utf-8-sig") as file:
        named = [cell for row in csv.reader(file) for cell in row if "1+1" in cell]
    assert named
    assert not any(cell.startswith("=") for cell in named)
