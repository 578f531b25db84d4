"""The search copy as one fused network, on a CPU."""

from torch import Tensor, nn

from robfast.kernels.cpu.network import Network
from robfast.search.smoothing import PLAIN, Smoothing
from robfast.tuning.graph import has_hooks
from robfast.tuning.lowering import lowered, require
from robfast.tuning.options import FUSED
from robfast.tuning.rewrite import rewritten_graph


class FusedCopy:
    tuning = FUSED

    def __init__(self, model: nn.Module, images: Tensor, smoothing: Smoothing = PLAIN) -> None:
        self.refresh(model, images, smoothing)

    def refresh(self, model: nn.Module, images: Tensor, smoothing: Smoothing) -> None:
        require(images.is_cpu, "a device other than the CPU")
        require(images.ndim == 4, "inputs other than images")
        require(smoothing.tap is None, "a squashed output")
        require(not any(map(has_hooks, model.modules())), "hooks")
        layers = lowered(rewritten_graph(model, images[:2], FUSED), smoothing.scales)
        self.network, self.smoothing = Network(layers, tuple(images.shape[1:])), smoothing

    def __call__(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        outputs = self.network(images, widths)
        return outputs if widths is None else self.smoothing.with_scores(outputs, outputs)
