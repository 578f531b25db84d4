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


def write_graph(path, signature, body, **weights):
    header = '<ir_version: 8, opset_import: ["" : 13, "ai.onnx.ml" : 1]>'
    model = onnx.parser.parse_model(f"{header} toy {signature} {{ {body} }}")
    for name, value in ({"w": MODEL[1].weight.detach().T} | weights).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, path)
    return path


def figures_of(run, line):
    status, out, err = run(f"evaluate {line} --queries 30 --json")
    assert status == 0, err
    return json.loads(out)


LINEAR = "f = Flatten(x) y = MatMul(f, w)"
ONE_ROW = {"row": np.array([1, 36])}
FLAT = {"row": np.array([36])}


@pytest.mark.parametrize(
    ("signature", "body", "weights"),
    [
        ("(float[N,1,6,6] x, float[36,4] w) => (float[N,4] y)", LINEAR, {}),
        ("(float[1,1,6,6] x) => (float[4] y)", "f = Reshape(x, row) y = MatMul(f, w)", FLAT),
        ("(float[N,1,6,6] x) => (float[1,4] y)", "f = Reshape(x, row) y = MatMul(f, w)", ONE_ROW),
        ("(double[N,1,6,6] d) => (float[N,4] y)", f"x = Cast<to=1>(d) {LINEAR}", {}),
    ],
)
def test_other_interfaces_give_the_same_logits(tmp_path, signature, body, weights):
    model = OnnxModel(write_graph(tmp_path / "m.onnx", signature, body, **weights))
    assert torch.allclose(model(IMAGES[:5]), MODEL(IMAGES[:5]), atol=1e-5)


@pytest.mark.parametrize("first", [0, 1])
def test_a_zip_map_gives_scores_by_class_number(tmp_path, first):
    classes = ", ".join(str(first + number) for number in range(4))
    body = f"{LINEAR} c = ArgMax<axis=1, keepdims=0>(y) p = Softmax(y) "
    body += f"z = ai.onnx.ml.ZipMap<classlabels_int64s=[{classes}]>(p)"
    signature = "(float[N,1,6,6] x) => (int64[N] c, seq(map(int64, float)) z)"
    model = OnnxModel(write_graph(tmp_path / "m.onnx", signature, body))
    assert implied_access(model) == "scores"
    assert torch.allclose(model(IMAGES)[:, first:], MODEL(IMAGES).softmax(1), atol=1e-5)


def test_a_uint8_input_is_attacked_on_its_levels(run):
    signature = "(uint8[N,1,6,6] u) => (float[N,4] y)"
    write_graph("m.onnx", signature, f"x = Cast<to=1>(u) {LINEAR}")
    figures = figures_of(run, "m.onnx --data test.npz -n 8 --eps 0.1 --out r")
    assert (figures["clean_accuracy"], figures["levels"]) == (1, 256)
    assert figures["robust_accuracy"] < 1
    assert run("verify r m.onnx")[0] == 0
    assert "--levels 256" in run("evaluate m.onnx --data test.npz --norm L2 --eps 0.1")[2]


def test_a_declared_shape_puts_the_channels_last(run):
    write_graph("m.onnx", "(float[N,H,W,3] x) => (float[N,4] y)", LINEAR)
    images = IMAGES[:8].view(8, 4, 3, 3)
    np.savez("d.npz", images=images, labels=LABELS[:8])
    figures = figures_of(run, "m.onnx --data d.npz --layout nhwc --norm L0 --eps 1 --out r")
    changed = robfast.load("r").adversarial != images
    assert (figures["clean_accuracy"], changed.any(3).sum((1, 2)).max()) == (1, 1)


def test_an_encoders_output_is_found_by_its_name(run):
    np.savez("d.npz", images=IMAGES[:2], labels=MODEL(IMAGES[:2]).detach())
    for name in ("pooler_output", "vector"):
        signature = f"(float[N,1,6,6] x) => (float[N,36] last_hidden_state, float[N,4] {name})"
        body = f"last_hidden_state = Flatten(x) {name} = MatMul(last_hidden_state, w)"
        write_graph(f"{name}.onnx", signature, body)
    task = "--data d.npz --task embedding"
    assert "as in vector.onnx:vector" in run(f"evaluate vector.onnx {task}")[2]
    for model in ("pooler_output.onnx", "vector.onnx:vector"):
        assert figures_of(run, f"{model} {task}")["metrics"]["cosine"]["clean"] == pytest.approx(1)
