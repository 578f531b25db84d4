"""Counts the bytes that a gradient pass moves outside matrix products, for one image.

    python -m benchmarks.traffic

Convolutions, linear layers and fused attention are the matrix products; they are not computed. An
eager operator moves its arguments and results. A compiled kernel moves what Inductor's scheduler
says that it reads and writes. That is the CPU's scheduler, which may fuse otherwise than a GPU's.
"""

import argparse
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import networks
from benchmarks.tables import markdown
from robfast.tuning.options import parse_tuning
from robfast.tuning.search_copy import SearchCopy

PRODUCTS = "mm", "addmm", "bmm", "convolution", "_scaled_dot_product"
NETWORKS = "ConvNeXt-B", "ViT-B", "Swin-B", "RaWideResNet-70-16", "WRN-28-10"
TUNINGS = "bf16+autocast", "bf16", "bf16+compile"
ROWS = 2, 3  # the difference between the two omits the weights


def is_product(operator):
    return operator.__name__.startswith(PRODUCTS)


def size_of(tensor):
    """A broadcast axis is read only once."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.element_size() * prod(size if stride else 1 for size, stride in axes)


def zeros_like(fake):
    with _disable_current_modes():
        sizes, strides = ([optimization_hint(n) for n in ns] for ns in (fake.shape, fake.stride()))
        return torch.empty_strided(sizes, strides, dtype=fake.dtype).zero_()


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = 0
        self.fake = FakeTensorMode()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_product(op):
            fake_args, fake_kwargs = tree_map_only(Tensor, self.fake.from_tensor, (args, kwargs))
            with self.fake:
                result = op(*fake_args, **fake_kwargs)
            return tree_map_only(Tensor, zeros_like, result)
        result = op(*args, **kwargs)
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        memory = {x.untyped_storage().data_ptr() for x in given}
        is_view = all(x.untyped_storage().data_ptr() in memory for x in made)
        if (op._schema.is_mutable or not is_view) and "empty" not in op.__name__:
            self.bytes += sum(map(size_of, given + made))
        return result

    def counting_module(self, graph):
        """Stands in for Inductor's last stage: it fuses, but then counts and gives zeros."""
        graph.init_wrapper_code()
        graph._update_scheduler()
        kernels = [node for node in graph.scheduler.nodes if not self.is_product_node(node)]
        moved = sum(node.get_read_write_buffers_sizes() for node in kernels)
        outputs = [node and node.meta["val"] for node in graph.module.graph.output_node().args[0]]

        def run(arguments):
            self.bytes += moved
            results = tree_map_only(torch.SymInt, optimization_hint, outputs)
            return tree_map_only(Tensor, zeros_like, results)

        return SimpleNamespace(call=run)

    @staticmethod
    def is_product_node(node):
        return node.is_extern() and any(map(is_product, operators_of(node.node)))


def operators_of(kernel):
    """An operator with several results has a node for each, which only names it."""
    source = kernel.inputs[0] if isinstance(kernel, torch._inductor.ir.MultiOutput) else kernel
    return [source.op_overload] if source.op_overload else []


@contextmanager
def cudas_autocast():
    """Unlike the CPU's, it runs LayerNorm and softmax in float32."""

    def in_float32(function, x, *args, **kwargs):
        return function(x.float() if torch.is_autocast_enabled("cpu") else x, *args, **kwargs)

    with ExitStack() as stack:
        for name in ("layer_norm", "softmax"):
            original = getattr(functional, name)
            stack.enter_context(patch.object(functional, name, partial(in_float32, original)))
        yield


def bytes_of_a_pass(model, images, tune):
    """Compiles for this one size, so that the scheduler's sizes are numbers."""
    traffic = Traffic()

    def compile_to_module(graph):
        return traffic.counting_module(graph)

    with ExitStack() as stack:
        stack.enter_context(patch.object(GraphLowering, "compile_to_module", compile_to_module))
        stack.enter_context(patch.object(torch._dynamo, "maybe_mark_dynamic", lambda *_: None))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False))
        if "compile" not in tune:
            stack.enter_context(cudas_autocast())
        stack.enter_context(traffic)
        copy = SearchCopy(model, images, parse_tuning(f"channels-last+{tune}"))
        x = images.clone().requires_grad_()
        traffic.bytes = 0
        torch.autograd.grad(copy(x).sum(), x)
    return traffic.bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--tunings", nargs="+", default=TUNINGS)
    options = parser.parse_args()
    table = {}
    for name in options.networks:
        build, side, _ = (networks.NETWORKS | networks.COUNTED)[name]
        model = build().eval()
        table[name] = {}
        for tune in options.tunings:
            fewer, more = (bytes_of_a_pass(model, torch.rand(n, 3, side, side), tune) for n in ROWS)
            table[name][f"{tune}, MB"] = round((more - fewer) / 1e6)
    print(markdown(table))


if __name__ == "__main__":
    main()
