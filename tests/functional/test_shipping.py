"""torch.export, jit.trace and ONNX export write files of torch's own operators, which run without this package."""

import copy
import io

import pytest
import torch

from c2dropout import Key, nn
from c2dropout import functional as F
from tests.functional.support import TRACER_WARNINGS, ours_in, seeded, traced, with_gradient
from tests.functional.zoo import LAYERS, Model, X, drops
from tests.support import assert_rate, run_python

pytestmark = [
    pytest.mark.filterwarnings(*TRACER_WARNINGS, "error::torch.jit.TracerWarning"),
    pytest.mark.usefixtures("fresh_compiler"),
]
each_layer = pytest.mark.parametrize("name", LAYERS)
assert_close = torch.testing.assert_close
ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)


def exported(model, x=X, strict=False):
    program = torch.export.export(model, (x,), dynamic_shapes=ANY_BATCH, strict=strict)
    assert not ours_in(program)
    return program.module()


def jit_traced(model, x=X):
    trace = torch.jit.trace(model, x, check_trace=False)
    assert "c2dropout::" not in str(trace.inlined_graph)
    return trace


RECORDERS = {"export": exported, "strict": lambda *given: exported(*given, strict=True), "trace": jit_traced}
each_recorder = pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)


def with_torchs_masks(name, p=0.3):
    """The model of that name, from torch's modules."""
    model, functional = Model(name), torch.nn.functional
    steps = {
        "axes": lambda h, x: h * functional.dropout(h.new_ones(len(h), 1, 3, 1), p),
        "path": lambda h, x: h * functional.dropout(h.new_ones(len(h), 1, 1, 1), p),
        "1d": lambda h, x: functional.dropout1d(h.flatten(2), p),
        "2d": lambda h, x: functional.dropout2d(h, p),
        "3d": lambda h, x: functional.dropout3d(h, p),
        "alpha": lambda h, x: functional.alpha_dropout(h, p, True),
        "feature alpha": lambda h, x: functional.feature_alpha_dropout(h, p, True),
        "gelu": lambda h, x: functional.dropout(functional.gelu(h + model.bias), p) + x,
        "relu in place": lambda h, x: functional.dropout((h + model.bias).relu(), p) + x,
        "norm": lambda h, x: functional.layer_norm(functional.dropout(h, p) + x, [4]),
    }
    return lambda x: steps.get(name, lambda h, x: functional.dropout(h, p))(model.linear(x), x)


@each_layer
@each_recorder
def test_a_recording_has_torchs_masks_and_gradients(name, record):
    x = torch.cat([X, X[:5]]).requires_grad_()
    expected = with_gradient(with_torchs_masks(name), x)
    for model in (Model(name), Model(name, always=True).eval()):
        assert_close(with_gradient(record(model), x), expected, rtol=1e-4, atol=1e-4)
    assert_close(record(Model(name).eval())(x), Model(name).eval()(x))


@pytest.mark.parametrize("name", ["plain", "2d", "alpha", "gelu"])
@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("p", [0.0, 1.0, torch.tensor(0.0), torch.tensor(1.0)], ids=repr)
def test_the_ratios_at_the_edges(name, always, p):
    assert_close(exported(Model(name, p, always=always))(X), Model(name, p)(X))


@each_layer
@pytest.mark.parametrize("p", [0.3, torch.tensor(0.3)], ids=["number", "tensor"])
def test_pt2e_switches_dropout_off_and_on_but_leaves_always(name, p):
    pt2e = pytest.importorskip("torchao.quantization.pt2e")
    program = exported(Model(name, p))
    assert drops(program)
    assert_close(pt2e.move_exported_model_to_eval(program)(X), Model(name).eval()(X))
    assert drops(pt2e.move_exported_model_to_eval(exported(Model(name, p, always=True))))
    assert drops(pt2e.move_exported_model_to_train(exported(Model(name, p).eval())))


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@each_recorder
def test_a_ratio_that_is_computed_in_the_graph(device, record):
    model = Call(lambda x: F.fused_dropout(torch.ones_like(x), x.mean(), activation="relu"))
    program = record(model, torch.full((9,), 0.5, device=device))
    for p in (0.125, 0.75):
        y = program(torch.full((20_000,), p, device=device)).cpu()
        assert_rate(y == 0, p)
        assert_close(y.max().item(), 1 / (1 - p))


@each_recorder
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_types_are_kept(device, record, dtype):
    layers = nn.Sequential(
        nn.DropPath(), nn.AlphaDropout(), nn.Dropout(always=True), nn.FusedDropout(activation="silu")
    )
    x = X.to(device, dtype)
    assert record(layers, x)(x).dtype is dtype


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("options", [dict(key=Key(1)), dict(shard=((30, 5, 3, 4), (2, 0, 0, 0)))], ids=str)
def test_a_mask_that_only_we_can_draw_keeps_our_operator(strict, options):
    for training in (False, True):
        model = Call(
            lambda x, mode=training: F.fused_dropout(
                F.dropout(x, 0.3, mode, **options), 0.3, mode, residual=x, **options
            )
        )
        program = torch.export.export(model, (X,), strict=strict)
        assert len(ours_in(program)) == 2 * training
        assert_close(seeded(program.module(), X), seeded(model, X))


@pytest.mark.parametrize("name", ["plain", "gelu", "norm"])
def test_compiled_code_is_no_recording(device, name):
    model, x = Model(name).to(device), X.to(device)
    exported(model, x, strict=True)
    assert_close(seeded(traced(model), x), seeded(model, x))


class Everything(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.models = nn.ModuleList(Model(name, **options) for name in LAYERS)

    def forward(self, x):
        return torch.stack([model(x * (1 + i)).flatten(1) for i, model in enumerate(self.models)])


def test_the_files_run_in_a_process_without_us(tmp_path):
    models = {"train": Everything(), "eval": Everything().eval(), "always": Everything(always=True).eval()}
    for name, model in models.items():
        torch.export.save(torch.export.export(model, (X,)), tmp_path / f"{name}.pt2")
        torch.jit.save(trace := jit_traced(model), tmp_path / f"{name}.pt")
        torch.save((X, seeded(trace, X).detach()), tmp_path / f"{name}.expected")
    code = f"""
import sys, torch
sys.modules["c2dropout"] = None
for name in {list(models)}:
    x, expected = torch.load(name + ".expected")
    for model in (torch.export.load(name + ".pt2").module(), torch.jit.load(name + ".pt")):
        torch.manual_seed(1)
        torch.testing.assert_close(model(x), expected)
        print("equal")
"""
    assert run_python("-c", code, cwd=tmp_path).stdout.count("equal") == 6


def as_onnx(model, dynamo):
    onnx = pytest.importorskip("onnx")
    if dynamo:
        return torch.onnx.export(model, (X,), input_names=["x"], verbose=False).model_proto
    options = dict(input_names=["x"], training=torch.onnx.TrainingMode.PRESERVE, do_constant_folding=not model.training)
    torch.onnx.export(model, (X,), file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def runner(proto, **options):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"], **options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode", "ignore:It is recommended that")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("mode", ["eval", "train", "always"])
def test_onnx(dynamo, mode):
    model = Everything(always=mode == "always").train(mode == "train")
    proto = as_onnx(copy.deepcopy(model), dynamo)
    assert {node.domain for node in proto.graph.node} == {""}
    assert sum(node.op_type == "Dropout" for node in proto.graph.node) == (0 if mode == "eval" else len(LAYERS))
    # By default the runtime removes the dropouts of a model in training mode, as it does torch's.
    run = runner(proto, disabled_optimizers=["EliminateDropout"] if mode == "train" else [])
    if mode == "eval":
        assert_close(run(X), model(X), rtol=1e-4, atol=1e-4)
    else:
        ours, theirs = (torch.stack([each(X).detach() for _ in range(200)]) for each in (model, run))
        assert_close(*(each.std(0).mean((1, 2)) for each in (theirs, ours)), rtol=0.1, atol=0)
