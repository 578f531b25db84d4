"""Picture files are decoded once, by several processes."""

import numpy as np
import pytest
import torch
from PIL import Image

from robfast import InputError
from robfast.core.workers import Workers
from robfast.data import loaders, sources
from robfast.data.recipe import DataRecipe


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(loaders, "FILES_PER_WORKER", 4)
    monkeypatch.setattr(loaders.os, "sched_getaffinity", lambda _: {0, 1})
    pixels = np.random.default_rng(0).integers(256, size=(20, 6, 6, 3), dtype=np.uint8)
    turned = Image.Exif()
    turned[274] = 6
    for number, image in enumerate(pixels):
        (tmp_path / "ab"[number // 10]).mkdir(exist_ok=True)
        path = tmp_path / "ab"[number // 10] / f"{number:02}.png"
        Image.fromarray(image).save(path, exif=turned if number == 13 else None)
    return tmp_path, torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("room", [20, 5])
def test_those_that_fit_are_not_decoded_again(folder, monkeypatch, room):
    monkeypatch.setattr(sources, "KEPT_BYTES", room * 108)
    state, source = torch.get_rng_state(), DataRecipe(path=str(folder[0])).open(Workers())
    opened, original = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or original(path))
    assert source.labels.tolist() == [0] * 10 + [1] * 10
    assert (opened, source.facts()["turned_pictures"]) == ([], 1)  # other processes did it
    assert torch.equal(source.read(iter(range(20))), folder[1])
    assert len(opened) == 20 - room
    assert torch.equal(torch.get_rng_state(), state)


def test_a_workers_error_keeps_its_message(folder):
    (folder[0] / "b" / "15.png").write_text("no picture")
    with pytest.raises(InputError, match=r"^\S*15.png cannot be read as a picture"):
        DataRecipe(path=str(folder[0])).open(Workers()).digest()
