"""Hides each private name of torch from this package in turn, each in a forked child, and prints what then happens."""

import importlib
import json
import os
import pkgutil
import sys
import traceback
import warnings

import numpy as np
import torch
import torch._dynamo
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def hide(path):
    """Only from us: torch's own code may need it, as it would not in a torch that had dropped it."""
    home, name = path.rsplit(".", 1)
    owner = pkgutil.resolve_name(home) if ".ops." not in path else getattr(torch.ops, home.split(".")[-1])
    kind = owner if isinstance(owner, type) else type(owner)
    if name == "_backward_cls":
        kind = type(owner)
    usual = kind.__getattribute__

    def look_up(self, wanted):
        if wanted == name and sys._getframe(1).f_globals["__name__"].startswith("c2dropout._torch"):
            raise AttributeError(f"no attribute {name!r}")
        return usual(self, wanted)

    def look_further(self, wanted):
        if wanted == name:
            raise AttributeError(f"no attribute {name!r}")
        return further(self, wanted)

    changes = {"__getattribute__": look_up}
    if further := getattr(kind, "__getattr__", None):
        changes["__getattr__"] = look_further
    if isinstance(owner, type):
        for method, function in changes.items():
            setattr(kind, method, function)
    else:
        owner.__class__ = type(kind.__name__, (kind,), changes)


def essentials():
    from c2dropout import Key, brew, functional, model_helper, workspace

    x = torch.ones(1000, requires_grad=True)
    y = functional.dropout(x, 0.5, key=Key(1))
    assert torch.equal(y, 2.0 * functional.keep_mask(1000, 0.5, Key(1))) and 400 < y.count_nonzero() < 600
    y = functional.dropout(x * 1, 0.5, inplace=True)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)

    model = model_helper.ModelHelper(name="hidden")
    model.AddGradientOperators(
        [brew.dropout(model, brew.relu(model, "x", "h"), "y", ratio=0.5, is_test=0).AveragedLoss()]
    )
    workspace.FeedBlob("x", np.ones(1000, np.float32))
    workspace.RunNetOnce(model.net)
    np.testing.assert_allclose(workspace.FetchBlob("x_grad") * 1000, workspace.FetchBlob("y"), rtol=1e-6)


def features():
    import c2dropout
    from c2dropout import _torch, core, functional, nn

    x = torch.ones(64, requires_grad=True)

    def watched():
        with FlopCounterMode(display=False):
            functional.dropout(x)

    def traced_in_backward():
        y = x * 1
        y.register_hook(lambda _: torch.compile(functional.dropout, backend="aot_eager")(x) * 0)
        with torch.enable_grad():
            torch.autograd.grad(y.sum(), x, create_graph=True)

    def profiled():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
            functional.dropout(x)
        assert "c2dropout_plain" in [event.name for event in profile.events()]

    def converted():
        net = core.Net("converted")
        net.Relu("x")
        c2dropout.to_torch(net, inputs={"x": (2, 3)})

    def compiled():
        c2dropout.accelerate()
        with c2dropout.keyed(c2dropout.Key(1)):
            torch.compile(lambda x: torch.dropout(x, 0.5, True), backend="eager")(x)

    def recomputed(backward=lambda y: y.sum().backward(), preserves=True):
        c2dropout.accelerate()
        with c2dropout.keyed(c2dropout.Key(1)):
            y = checkpoint(
                lambda x: torch.dropout(x, 0.5, True).sin(), x, use_reentrant=False, preserve_rng_state=preserves
            )
        backward(y)

    def after_relu():
        model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout())
        c2dropout.accelerate(model)
        model(torch.ones(2**16))

    def mapped():
        with c2dropout.keyed(c2dropout.Key(1)):
            torch.vmap(functional.dropout, randomness="same")(x)

    def lowered():
        with torch._inductor.config.patch({"fx_graph_cache": False, "triton.cudagraphs": True}):
            torch.compile(lambda x: functional.dropout(functional.dropout(x) * 2))(x.detach())

    return {
        "accelerate() and keyed()": lambda: recomputed(preserves=False),
        "accelerate() and keyed() under torch.compile": compiled,
        "a recomputation under torch.func": lambda: recomputed(
            lambda y: torch.vmap(lambda v: torch.autograd.grad(y, x, v))(y.detach()[None])
        ),
        "keyed() under torch.func": mapped,
        "keys under torch.compile": lambda: importlib.reload(_torch.dynamo),
        "ReLU before dropout": after_relu,
        "accelerate(model)": lambda: _torch.has_hooks(nn.Identity()),
        "fusing dropout into compiled code": lowered,
        "to_torch()": converted,
        "exporting a recurrent net": lambda: _torch.scan(lambda a, b: [a + b, a * b], [x[0]], [x], []),
        "dropout that bypasses the dispatcher": lambda: functional.dropout(x),
        "fused dropout": lambda: functional.fused_dropout(x, activation="relu"),
        "fused modules": lambda: nn.FusedDropout(activation="relu")(x),
        "dropout under tracers and torch.func": watched,
        "dropout that is traced in a backward pass": traced_in_backward,
        "the profiler": profiled,
        "backward passes": lambda: functional.dropout(x).sum().backward(),
        "work in place": lambda: functional.dropout((x * 1)[1:], inplace=True),
        "a ratio on a GPU": lambda: _torch.version_of(x),
        "forward-mode AD": lambda: torch.func.jvp(functional.dropout, (x,), (x,)),
        "torch.compile": lambda: torch.compile(lambda x: functional.dropout(x) * 2, backend="aot_eager")(x),
        "step nets": lambda: _torch.copy_all([torch.ones(4)], [torch.zeros(4)]),
        "accelerate()": c2dropout.accelerate,
    }


def outcome(path, feature):
    hide(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        essentials()
        try:
            features()[feature]()
        except Exception as error:
            return str(error)
    return " ".join(str(each.message) for each in caught if "c2dropout" in str(each.message))


if __name__ == "__main__":
    for path, feature in json.loads(sys.argv[1]).items():
        if os.fork() == 0:
            try:
                result = outcome(path, feature)
            except Exception:
                result = "BROKEN " + traceback.format_exc()
            print(json.dumps([path, result]), flush=True)
            os._exit(0)
        os.wait()
