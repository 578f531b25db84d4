"""The bundled model's architecture: a three-block ResNet for 28×28 greyscale images."""

from torch import Tensor, nn


def conv_norm(width_in: int, width: int, size: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(width_in, width, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width))


class Block(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.first = conv_norm(width_in, width, 3, stride)
        self.second = conv_norm(width, width, 3, 1)
        self.skip = nn.Identity() if stride == 1 else conv_norm(width_in, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.second(self.first(x).relu()) + self.skip(x)
        return total.relu()


def small_resnet() -> nn.Sequential:
    return nn.Sequential(
        conv_norm(1, 16, 5, 2),
        nn.ReLU(),
        Block(16, 16, 1),
        Block(16, 32, 2),
        Block(32, 48, 2),
        nn.Flatten(),
        nn.Linear(48 * 4 * 4, 10),
    )
