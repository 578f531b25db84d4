"""A small adversarially trained ResNet and 1,000 Fashion-MNIST test images. See CREDITS.md."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

from robfast.bundled.network import small_resnet
from robfast.data.files import read_npz

EPS = 0.1  # the radius it was trained for
FOLDER = Path(__file__).parent
IMAGES = FOLDER / "images.npz"


def model() -> nn.Module:
    network = small_resnet()
    network.load_state_dict(load_file(FOLDER / "weights.safetensors"))
    return network.eval()


def data() -> tuple[Tensor, Tensor]:
    images, labels = read_npz(IMAGES)
    assert labels is not None
    return images / 255, labels
