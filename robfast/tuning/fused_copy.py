"""The search copy as one fused network, on a CPU."""

from torch import Tensor, nn

from robfast.kernels.network import Network
from robfast.model.view import PLAIN, View
from robfast.tuning.lowering import lowered, require
from robfast.tuning.options import FUSED
from robfast.tuning.rewrite import has_hooks, rewritten


class FusedCopy:
    tuning = FUSED

    def __init__(self, model: nn.Module, images: Tensor, view: View = PLAIN) -> None:
        self.refresh(model, images, view)

    def refresh(self, model: nn.Module, images: Tensor, view: View) -> None:
        require(images.is_cpu, "a device other than the CPU")
        require(images.ndim == 4, "inputs other than images")
        require(view.tap is None, "a squashed output")
        require(not any(map(has_hooks, model.modules())), "hooks")
        layers = lowered(rewritten(model, images[:2], FUSED), images[:2], view.scales)
        self.network, self.view = Network(layers, tuple(images.shape[1:])), view

    def __call__(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        outputs = self.network(images, widths)
        return outputs if widths is None else self.view.with_scores(outputs, outputs)
