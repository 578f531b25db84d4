"""Tells one model from another: by its weights, and by what it does, whatever its code."""

from hashlib import sha256, shake_128
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from robfast.core.verdict import rounding
from robfast.model.borrowing import tensors_of
from robfast.model.runner import ModelRunner

# In shares of the pixel range. Many defences leave a clean image as it is.
NOISE = 0, 0, 1 / 256, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 2
KEPT_CLASSES = 10
TOLERANCE = 1e-3  # of the usual lead of the first class; devices differ by a hundredth of this

Fingerprint: TypeAlias = dict[str, Any]  # as JSON: for each input, its top `classes` and `outputs`


def weights_digest(model: object) -> str | None:
    """None for a function. It misses tensors that are neither parameters nor buffers."""
    if not isinstance(model, nn.Module):
        return None
    digest = sha256()
    for tensor in tensors_of(model):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def responses(model: ModelRunner) -> Tensor:
    """To images from all over the data, one at a time, with noise that no library version moves."""
    source, device = model.source, model.device
    images, outputs = source.read(i * len(source) // len(NOISE) for i in range(len(NOISE))), []
    for i, (share, image) in enumerate(zip(NOISE, images[:, None].to(device), strict=True)):
        draws = bytearray(shake_128(bytes([i])).digest(image.numel()))
        noise = torch.frombuffer(draws, dtype=torch.uint8).to(image).view_as(image) / 128 - 1
        with torch.no_grad():
            noisy = (image + share * source.bounds.span * noise).clamp(*source.bounds.in_float32)
            outputs.append(model.judge(noisy).to("cpu", copy=True))
    return torch.cat(outputs).nan_to_num()


def fingerprint_of(model: ModelRunner) -> Fingerprint | None:
    """A random model has none."""
    if model.is_random:
        return None
    outputs = responses(model)
    top = outputs.topk(min(KEPT_CLASSES, outputs.shape[1]))
    return {"classes": top.indices.tolist(), "outputs": top.values.tolist()}


def matches(outputs: Tensor, stored: Fingerprint) -> bool:
    """Within what another device changes."""
    classes, then = (
        torch.tensor(stored["classes"], device="cpu"),
        torch.tensor(stored["outputs"], dtype=torch.float64, device="cpu"),
    )
    if classes.max() >= outputs.shape[1]:
        return False
    allowed = 4 * rounding(outputs.dtype) * (then.abs() + then[:, :1].abs())
    allowed += TOLERANCE * (then[:, 0] - then[:, min(1, then.shape[1] - 1)]).median()
    ranked = outputs.topk(classes.shape[1]).values  # shows a class that has risen from below
    return all(
        ((now - then).abs() <= allowed).all() for now in (outputs.gather(1, classes), ranked)
    )
