"""Memory follows the batch. Torch's profiler counts what its tensors take."""

import torch
from torch import nn

import robfast
from robfast.profiling import peak_bytes

CPU = torch.device("cpu")


def test_calibration_holds_one_batch_of_probes():
    model = nn.Sequential(nn.AvgPool2d(64), nn.Flatten(), nn.Linear(48, 3))
    image = torch.rand(1, 3, 256, 256)
    job = model, image, model(image).argmax(1), 1e-4

    def peak(attack):
        return peak_bytes(lambda: robfast.evaluate(*job, attack, batch_size=1, tune="off"), CPU)

    assert peak(robfast.Race(effort="fast")) < 128 * image.nbytes


def test_top_k_takes_little_more_than_the_logits():
    model, images = nn.Linear(12, 500), torch.rand(500, 12)
    job = model, images, model(images).argmax(1), 0
    assert peak_bytes(lambda: robfast.evaluate(*job, top=25, batch_size=32), CPU) < 4 * 10**6
