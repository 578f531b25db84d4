import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import robfast
from robfast.model.fingerprint import digest_of
from robfast.model.onnx_model import OnnxModel, implied_access
from tests import toys

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
MODEL, IMAGES, LABELS, _ = toys.linear()


def write(path, outputs="y", rows="N", kind="float", more="", factor=1, **saving):
    """The linear toy, with its logits `y`, softmax `p`, class `c`, confidence `m` and input `f`."""
    shapes = {"y": f"{kind}[{rows},4]", "p": f"{kind}[{rows},4]", "f": f"{kind}[{rows},36]"}
    shapes |= {"c": f"int64[{rows}]", "m": f"{kind}[{rows}]"}
    returned = ", ".join(f"{shapes[name]} {name}" for name in outputs)
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 13]>
        toy ({kind}[{rows},1,6,6] x{more}) => ({returned}) {{
            f = Flatten(x)
            y = MatMul(f, w)
            p = Softmax(y)
            c = ArgMax<axis=1, keepdims=0>(y)
            m = ReduceMax<axes=[1], keepdims=0>(p)
        }}""")
    weight = factor * MODEL[1].weight.detach().numpy().T
    weight = weight.astype(np.float16 if kind == "float16" else np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, path, **saving)
    return path


@pytest.mark.parametrize(("rows", "kind"), [("N", "float"), (1, "float"), (7, "float16")])
def test_any_batch_gives_the_torch_models_logits(tmp_path, rows, kind):
    model = copy.deepcopy(OnnxModel(write(tmp_path / "m.onnx", "y", rows, kind)))
    for count in (1, 10):
        assert torch.allclose(model(IMAGES[:count]).float(), MODEL(IMAGES[:count]), atol=0.02)


@pytest.mark.parametrize(
    ("outputs", "access"), [("y", "scores"), ("cfyp", "scores"), ("c", "labels"), ("mc", "labels")]
)
def test_evaluate_and_verify(run, outputs, access):
    assert implied_access(OnnxModel(write("m.onnx", outputs, 4))) == access
    status, out, err = run("evaluate m.onnx --data test.npz -n 8 --eps 0.3 --out r --json")
    assert status == 0, err
    figures = json.loads(out)
    assert (figures["clean_accuracy"], figures["backwards_per_image"]) == (1, 0)
    assert figures["robust_accuracy"] == (toys.linear(eps=0.3)[3][:8] > 0).float().mean()
    assert run("verify r m.onnx")[0] == run("verify r --trust")[0] == 0
    write("m.onnx", outputs, 4, factor=2)
    assert "not the weights" in run("verify r m.onnx")[2]


def test_weights_beside_the_file_are_part_of_its_identity(tmp_path):
    digests = set()
    saving = {"save_as_external_data": True, "location": "m.onnx.data", "size_threshold": 0}
    for factor in (1, 2):
        (folder := tmp_path / str(factor)).mkdir()
        digests.add(
            digest_of(OnnxModel(write(folder / "m.onnx", factor=factor, **saving)).buffers())
        )
    assert len(digests) == 2


def test_refusals(run, monkeypatch):
    write("two.onnx", more=", float[1] t")
    Path("cut.onnx").write_bytes(Path("two.onnx").read_bytes()[:99])
    assert "takes 2 inputs (x, t)" in run("evaluate two.onnx --data test.npz")[2]
    assert "cannot be loaded" in run("evaluate cut.onnx --data test.npz")[2]
    with pytest.raises(robfast.InputError, match=r"its input has the shape \('N', 1, 6, 6\)"):
        robfast.evaluate(OnnxModel(write("m.onnx")), IMAGES[..., :5], LABELS, access="scores")
    monkeypatch.setattr("robfast.core.errors.find_spec", lambda name: None)
    assert "`onnx` extra" in run("evaluate m.onnx --data test.npz")[2]


def test_a_paper_of_an_onnx_file_has_no_curves(run):
    write("m.onnx", "c")
    status, _, err = run("paper m.onnx --data test.npz -n 4 --threats 0.1 --seeds 1 --queries 20")
    assert (status, "no curves are drawn" in err) == (0, True)
