"""Our modules are found, and switched off and on, wherever torch's are."""

import copy
import functools
import io
import pickle

import pytest
import torch
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.fx.experimental.optimization import remove_dropout

from c2dropout import PerformanceWarning, nn
from c2dropout import functional as F
from c2dropout._warnings import warn_once
from tests.functional.support import TRACER_WARNINGS, seeded, traced
from tests.functional.zoo import FUSED, LAYERS, Model, X, drops

pytestmark = [pytest.mark.filterwarnings(*TRACER_WARNINGS), pytest.mark.usefixtures("fresh_compiler")]
each_layer = pytest.mark.parametrize("name", LAYERS)
each_fused = pytest.mark.parametrize("name", FUSED)
quantizes = pytest.mark.filterwarnings("ignore::UserWarning:torch.ao", "ignore:.*quantize_per_tensor")
assert_close = torch.testing.assert_close


def saved_and_loaded(model):
    return pickle.loads(pickle.dumps(model))


def scripted(model):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def replace_dropouts(model, make):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Dropout):
                setattr(parent, name, make())
    return model


FORMS = {"eager": lambda model: model, "fx": torch.fx.symbolic_trace, "scripted": scripted, "compiled": traced}


@each_layer
@pytest.mark.parametrize("traced_in_training", [False, True])
@pytest.mark.parametrize("always", [False, True])
def test_an_fx_graph_follows_its_mode(name, traced_in_training, always):
    model = Model(name, always=always)
    graph = torch.fx.symbolic_trace(copy.deepcopy(model).train(traced_in_training))
    for each in (graph, copy.deepcopy(graph), saved_and_loaded(graph)):
        for training in (True, False):
            assert_close(seeded(each.train(training), X), seeded(model.train(training), X))
            assert drops(each) == (training or always)


@each_fused
@pytest.mark.parametrize("traced_in_training", [False, True])
def test_fx_keeps_a_fused_dropout_of_a_buffer(name, traced_in_training):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.table = LAYERS[name](0.3), nn.Buffer(X.clone())

        def forward(self, x):
            return x + (self.layer(self.table, None)[0] if name == "norm" else self.layer(self.table.clone()))

    graph = torch.fx.symbolic_trace(Table().train(traced_in_training))
    assert_close(graph.eval()(X), Table().eval()(X))
    assert drops(graph.train())


def test_fx_keeps_a_dropout_of_a_constant_and_runs_its_hook_once():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout()

        def forward(self, x):
            return x * self.drop(torch.ones(X.shape))

    model = Masked()
    model.drop.register_forward_hook(lambda module, args, y: y * 3)
    graph = torch.fx.symbolic_trace(model)
    assert drops(graph)
    assert_close(graph.eval()(X), X * 3)


@each_layer
@pytest.mark.parametrize("form", FORMS)
def test_the_loop_that_sets_p_to_zero(name, form):
    model = Model(name)
    expected, is_copy = model.eval()(X), form == "scripted"
    run = model.train() if is_copy else FORMS[form](model.train())
    assert drops(run)
    for module in run.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.p = 0
    assert_close((scripted(run) if is_copy else run)(X), expected)


@each_layer
def test_a_ratio_that_is_a_buffer_takes_a_number(name):
    model = Model(name, nn.Buffer(torch.tensor(0.5)))
    keys = list(model.state_dict())
    for p in (0, 0.25):
        for module in model.modules():
            if isinstance(module, torch.nn.modules.dropout._DropoutNd):
                module.p = p
        assert_close(seeded(model, X), seeded(Model(name, p), X))
    assert list(model.state_dict()) == keys


@each_layer
def test_the_loop_that_turns_only_dropout_on(name):
    model = Model(name)
    expected = seeded(model, X)
    for module in model.eval().modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.train()
    assert_close(seeded(model, X), expected)


def test_a_loop_with_our_names_finds_torchs_modules_too():
    class Mine(nn.Dropout):
        pass

    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2), nn.DropPath(), nn.FusedDropout(), Mine(), nn.Dropout2d())
    model.append(torch.nn.Dropout2d())

    def found(kind):
        return [module for module in model.modules() if isinstance(module, kind)]

    assert found(nn.Dropout) == found(torch.nn.Dropout)
    assert [len(found(kind)) for kind in (nn.Dropout, nn.Dropout2d, nn.DropPath, Mine)] == [6, 2, 1, 1]


@pytest.mark.parametrize("name", ["plain", "axes", "path", *FUSED])
def test_removing_dropout_leaves_the_rest(name):
    model = Model(name)
    expected = copy.deepcopy(model).eval()(X)
    assert_close(remove_dropout(copy.deepcopy(model))(X), expected)
    assert_close(replace_dropouts(torch.fx.symbolic_trace(copy.deepcopy(model)), nn.Identity)(X), expected)
    replace_dropouts(model, nn.Identity)
    for make in FORMS.values():
        assert_close(make(model)(X), expected)
    assert_close(torch.export.export(model, (X,)).module()(X), expected)


class Halves(torch.nn.Dropout):
    def forward(self, input):
        return input / 2


@each_fused
@pytest.mark.parametrize("change", ["subclass", "hook", "axes"])
def test_a_child_that_the_kernel_cannot_stand_for_is_called(name, change):
    model = Model(name)
    layer = model.layer
    if change == "hook":
        layer.dropout.register_forward_pre_hook(lambda module, args: args[0] / 2)
    else:
        layer.dropout = Halves() if change == "subclass" else nn.Dropout(axes=1)
    h = model.linear(X)
    if name == "norm":
        expected = F.layer_norm(seeded(layer.dropout, h) + X, [X.shape[-1]])
    else:
        expected = seeded(layer.dropout, getattr(F, layer.activation)(h + model.bias)) + X
    warn_once.cache_clear()
    with pytest.warns(PerformanceWarning, match="must call its dropout"):
        assert_close(seeded(model, X), expected)
    assert_close(seeded(traced(model), X), expected)
    if change != "hook":
        assert_close(seeded(scripted(model), X), expected)


@each_fused
def test_a_child_whose_forward_is_replaced_is_called(name):
    model = Model(name)
    model.layer.dropout.forward = lambda input: input
    warn_once.cache_clear()
    with pytest.warns(PerformanceWarning, match="must call its dropout"):
        assert_close(model(X), Model(name).eval()(X))
    assert_close(traced(model)(X), Model(name).eval()(X))


@each_fused
def test_p_and_always_are_the_childs(name):
    model = Model(name)
    layer, keys = model.layer, list(model.state_dict())
    assert not isinstance(layer, torch.nn.Dropout)
    assert not [key for key in keys if "dropout" in key]
    layer.p, layer.always = 0.6, True
    assert (layer.dropout.p, layer.dropout.always) == (0.6, True)
    assert_close(seeded(model.eval(), X), seeded(Model(name, 0.6), X))

    layer.dropout = torch.nn.Dropout(0.1)
    assert (layer.p, layer.always) == (0.1, False)
    assert_close(seeded(model, X), seeded(Model(name, 0.1), X))

    layer.dropout = nn.Identity()
    layer.p = 0
    assert layer.p == 0
    with pytest.raises(AttributeError, match="replaced by Identity"):
        layer.p = 0.5


@each_fused
def test_a_scripted_modules_ratio_can_be_changed(name):
    model = scripted(Model(name))
    model.layer.p = 0.6
    assert_close(seeded(model, X), seeded(Model(name, 0.6), X))
    assert not drops(model.eval())


@each_fused
def test_a_ratio_that_is_a_buffer_is_saved_and_loaded(name):
    model = Model(name, nn.Buffer(torch.tensor(0.5)))
    state = model.state_dict()
    del state["layer.dropout.p"]
    for key, value in [("layer.dropout.p", 0.25), ("layer.p", 0.75)]:
        model.load_state_dict({**state, key: torch.tensor(value)})
        assert_close(seeded(model, X), seeded(Model(name, value), X))


@each_layer
@pytest.mark.parametrize("form", ["eager", "fx", "compiled", "script"])
def test_a_ratio_in_a_tensor_follows_a_schedule(device, name, form):
    p, x = torch.tensor(0.5, device=device), X.to(device)
    run = FORMS.get(form, torch.jit.script)(Model(name, p).to(device))
    for value in (0.25, 0.0, 0.75, 1.0):
        p.fill_(value)
        assert_close(seeded(run, x), seeded(Model(name, value).to(device), x))
    assert_close(run.eval()(x), Model(name).to(device).eval()(x))


class Functional(nn.Sequential):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training)


@quantizes
@pytest.mark.parametrize("name", [*LAYERS, "function"])
def test_fx_quantization_switches_dropout_off(name):
    model = Functional(nn.Linear(4, 4)) if name == "function" else Model(name)
    prepared = quantize_fx.prepare_qat_fx(model, quantization.get_default_qat_qconfig_mapping(), (X,))
    prepared(X)
    assert drops(prepared.apply(quantization.disable_observer))
    assert not drops(converted := quantize_fx.convert_fx(prepared))
    assert not drops(converted.eval().train())
    assert not drops(copy.deepcopy(converted).train())


@quantizes
@each_layer
def test_dynamic_quantization_leaves_dropout_to_the_mode(name):
    model = quantization.quantize_dynamic(Model(name))
    assert not drops(model)
    assert drops(model.train())


@quantizes
def test_fx_quantization_leaves_always_on():
    prepared = quantize_fx.prepare_fx(Model("plain", always=True).eval(), quantization.get_default_qconfig_mapping(), X)
    prepared(X)
    assert drops(quantize_fx.convert_fx(prepared).eval())


@quantizes
def test_eager_quantization_switches_dropout_off():
    model = quantization.QuantWrapper(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)))
    model.qconfig = quantization.get_default_qat_qconfig()
    prepared = quantization.prepare_qat(model)
    assert drops(prepared)
    assert not drops(converted := quantization.convert(prepared))
    assert not drops(converted.train())


CALLS = {
    **{name: getattr(F, name) for name in ("dropout", "dropout2d", "dropout3d", "alpha_dropout", "fused_dropout")},
    "axes": functools.partial(F.dropout, axes=0),
    "relu": functools.partial(F.fused_dropout, activation="relu"),
    "norm": lambda x, p, training: F.dropout_add_norm(x, x, x[0, 0, 0], None, p, training),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_mode_is_a_bool_and_the_ratio_has_no_gradient(call):
    for _ in range(2):  # The second time finds a plan.
        call(X, 0.5, True)
        call(X, 0.5, False)
    for mode in (None, 2, 0.5, "False", torch.tensor(True)):
        with pytest.raises(TypeError, match="training must be a bool"):
            call(X, 0.5, mode)
    with pytest.raises(ValueError, match=r"p\.detach"):
        call(X, torch.tensor(0.5, requires_grad=True), True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("form", ["eager", "scripted", "compiled"])
@pytest.mark.parametrize(("norm", "theirs"), [("layer", nn.LayerNorm), ("rms", nn.RMSNorm)])
def test_the_default_eps_is_torchs(norm, theirs, form, dtype):
    ours, theirs = nn.DropoutAddNorm(4, norm=norm, dtype=dtype).eval(), theirs(4, dtype=dtype)
    assert ours.eps == theirs.eps
    run = FORMS[form](ours)
    for scale in (1e-3, 1e-8):
        x = X.to(dtype) * scale
        assert_close(run(x, None)[0], theirs(x))
