"""The floor under an evaluation's time: its model passes alone, in full batches."""

import torch

from benchmarks.peers import seconds


def bare_loop(model, images, result):
    size = result.summary()["batch_size"]
    backwards = int(result.backwards.sum())
    forwards = int(result.forwards.sum()) - backwards
    batch = images[torch.arange(size) % len(images)].to(result.summary()["device"])

    def passes():
        for done in range(0, backwards, size):
            x = batch[: backwards - done].detach().requires_grad_()
            torch.autograd.grad(model(x)[:, 0].sum(), x)
        with torch.no_grad():
            for done in range(0, forwards, size):
                model(batch[: forwards - done])

    return seconds(passes)
