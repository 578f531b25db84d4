"""A DataLoader means what iterating it gives."""

import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import robfast
from robfast import InputError
from tests import toys

MODEL, IMAGES, LABELS = toys.wavy()
DATASET = TensorDataset(IMAGES, LABELS)
ROWS = [{"image": None, "pixel_values": x, "Label": int(y)} for x, y in DATASET]


class InWorkers(TensorDataset):
    def __getitem__(self, index):
        assert data.get_worker_info()
        return DATASET[index]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(DATASET)


class Unflipping(DataLoader):
    def __iter__(self):
        return ((images.flip(1), labels) for images, labels in super().__iter__())


def unflipping(batch):
    images, labels = data.default_collate(batch)
    return {"img": images.flip(1), "labels": labels}


def picture(image):
    return Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy())


FORMS = {
    "batch sampler": (DataLoader(DATASET, batch_sampler=[[5, 1], [7]]), [5, 1, 7]),
    "shuffled part": (
        DataLoader(DATASET, 2, sampler=data.SubsetRandomSampler([9, 2, 4])),
        [2, 4, 9],
    ),
    "drop last": (DataLoader(DATASET, 10, drop_last=True), range(20)),
    "collate": (
        DataLoader(TensorDataset(IMAGES.flip(1), LABELS), 5, True, collate_fn=unflipping),
        None,
    ),
    "workers": (DataLoader(InWorkers(IMAGES), 5, num_workers=1), None),
    "unbatched": (DataLoader(DATASET, None), None),
    "unbatched, one-hot": (DataLoader(TensorDataset(IMAGES, torch.eye(5)[LABELS]), None), None),
    "subclass": (Unflipping(TensorDataset(IMAGES.flip(1), LABELS), 5, shuffle=True), None),
    "iterable": (DataLoader(Stream(), 7), None),
    "dictionaries": (ROWS, None),
    "pictures": ([{"image": picture(x), "label": y} for x, y in DATASET], None),
}


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("form", FORMS)
def test_the_samples_are_those_that_it_gives(form):
    (given, ids), state = FORMS[form], torch.get_rng_state()
    ids = list(ids or range(24))
    result = robfast.evaluate(MODEL, given, eps=0.02)
    assert torch.equal(state, torch.get_rng_state())
    expected = robfast.evaluate(MODEL, IMAGES[ids], LABELS[ids], 0.02)
    assert torch.equal(result.adversarial, expected.adversarial)


@pytest.mark.parametrize(
    ("length", "side", "wrap", "limit"),
    [
        (10**5, 1, lambda dataset: dataset, "logits"),
        (10**6, 100, lambda dataset: DataLoader(dataset, 8, drop_last=True), "bytes"),
    ],
)
def test_a_limit_is_met_before_the_data_is_read(length, side, wrap, limit):
    class Huge(data.Dataset):
        def __len__(self):
            return length

        def __getitem__(self, index):
            assert index < 100
            return torch.zeros(3, side, side), 0

    with pytest.raises(InputError, match=f"{limit}.* over the limit"):
        robfast.evaluate(lambda x: torch.zeros(len(x), 2**17), wrap(Huge()))
