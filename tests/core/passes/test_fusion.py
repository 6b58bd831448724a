"""core.fuse_dropout never changes a net's results, and says what it did."""

import re

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from c2dropout import brew, core, model_helper, workspace
from tests.support import option_for

pytestmark = pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")
SHAPES = {"x": (4, 6), "r": (4, 6), "b": (6,), "column": (4, 1), "one": (1, 1, 1)}


def net_from(text):
    """From lines such as `y = Dropout(x; is_test=1)`. A Dropout gets a mask, and trains unless it says otherwise."""
    net = core.Net("net")
    for line in text.split(" | "):
        output, kind, inputs, arguments = re.fullmatch(r"(\w+) = (\w+)\(([^;]*)(?:; (.*))?\)", line).groups()
        arguments = eval(f"dict({arguments or ''})")
        if kind == "Dropout":
            mask = arguments.pop("mask", f"{output}_mask")
            net.Dropout(inputs.split(", "), [output, mask], **{"is_test": 0, "ratio": 0.25, **arguments})
        else:
            getattr(net, kind)(inputs.split(", "), output, **arguments)
    net.set_rand_seed(1, sequence_seed=False)
    return net


def outcome_of(net, wanted, differentiate, inputs):
    """The wanted blobs after each of two runs, and their gradients. None if the net cannot do that."""
    workspace.ResetWorkspace()
    net, random = net.Clone("copy"), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        workspace.FeedBlob(name, random.normal(size=shape))
    try:
        if differentiate:
            gradients = net.AddGradientOperators([net.Sum([net.Sqr(name).SumElements() for name in wanted], "loss")])
            wanted = [*wanted, *(gradients[name] for name in inputs if name in gradients)]
        workspace.CreateNet(net)
        return [workspace.RunNet(net) and workspace.FetchBlobs(wanted) for _ in range(2)]
    except RuntimeError:
        return None


def check_unchanged(text, keep):
    before, after = net_from(text), net_from(text)
    report = core.fuse_dropout(after, keep)
    assert len(report) == text.count("Dropout")
    assert len(after.Proto().op) == len(before.Proto().op) - sum(
        len(o.operators) - (o.action == "fused") for o in report
    )
    ran, inputs = 0, [name for name in SHAPES if f"{name} = " not in text]
    for differentiate in (False, True):
        wanted = [name for name in keep if not (differentiate and name.endswith("mask"))]
        if (expected := outcome_of(before, wanted, differentiate, inputs)) is not None:
            found, ran = outcome_of(after, wanted, differentiate, inputs), ran + 1
            assert found is not None
            for first, second in zip(sum(expected, []), sum(found, []), strict=True):  # noqa: RUF017
                assert first.shape == second.shape
                np.testing.assert_allclose(second, first, rtol=1e-9, atol=1e-9)
    return report, after, ran


@st.composite
def random_nets(draw):
    """Mostly chains, with fan-out, in-place operators and names that are used again."""
    lines, defined, masks = [], list(SHAPES), []
    last = "x"
    steps = st.sampled_from(["Add", "activation", "Dropout", "Dropout", "Add", "Sum", "other"])
    chains = st.one_of(st.just(["Add", "activation", "Dropout", "Add"]), st.lists(steps, min_size=1, max_size=3))
    for step in [step for chain in draw(st.lists(chains, min_size=1, max_size=3)) for step in chain]:
        full = [name for name in defined if name not in ("b", "column", "one")]
        inputs = [draw(st.sampled_from([last] * 3 * len(full) + full))]
        kind, arguments = step, ""
        if step in ("Add", "Sum"):
            inputs.insert(draw(st.sampled_from([1, 1, 0])), draw(st.sampled_from(defined if step == "Add" else full)))
            arguments = (
                draw(st.sampled_from(["", "", "", "broadcast=1"])) if step == "Add" and inputs[0] in full else ""
            )
        elif step == "activation":
            kind, arguments = draw(
                st.sampled_from([("Relu", ""), ("Gelu", ""), ("Gelu", "fast_gelu=1"), ("Swish", "")])
            )
        elif step == "Dropout":
            arguments = draw(st.sampled_from(["", "", "", "is_test=1", "ratio=0.0", "is_test=1, always=1"]))
            if masks and draw(st.integers(0, 3)) == 3:
                arguments = ", ".join(filter(None, [arguments, f"mask='{draw(st.sampled_from(masks))}'"]))
        else:
            kind = "Tanh"
        names = [name for name in full if kind not in ("Gelu", "Swish") or name not in inputs]
        last = draw(
            st.sampled_from([f"v{len(lines)}"] * 3 * len(full) + [name for name in inputs if name in names] * 3 + names)
        )
        lines.append(f"{last} = {kind}({', '.join(inputs)}{'; ' + arguments if arguments else ''})")
        defined = list(dict.fromkeys([*defined, last]))
        masks += [f"{last}_mask"] if kind == "Dropout" and arguments != "is_test=1" and "mask" not in arguments else []
    used = sorted({*re.findall(r"(\w+) = ", " ".join(lines)), *masks})
    return " | ".join(lines), [last, *draw(st.sets(st.sampled_from(used), max_size=2)).difference([last])]


@settings(max_examples=8 * settings.default.max_examples)
@given(random_nets())
def test_random_nets_keep_their_results(device, made):
    text, keep = made
    report, _, ran = check_unchanged(text, [keep[0], *sorted(keep[1:])])
    event(f"ran {ran} ways")
    for each in report:
        event(f"{each.action} {len(each.operators)}")


@pytest.mark.parametrize(
    ("text", "operators"),
    [
        ("v = Add(x, b) | a = Gelu(v) | d = Dropout(a) | y = Add(d, r)", ("Add", "Gelu", "Dropout", "Add")),
        (
            "t = Negative(x) | u = Add(b, t) | u = Relu(u) | w = Dropout(u) | y = Sum(r, w)",
            ("Add", "Relu", "Dropout", "Sum"),
        ),
        ("y = Negative(r) | d = Dropout(x) | y = Add(d, y)", ("Dropout", "Add")),
        ("a = Swish(x) | y = Dropout(a)", ("Swish", "Dropout")),
        ("v = Add(x, one; broadcast=1) | y = Dropout(v)", ("Add", "Dropout")),
        ("v = Add(b, column) | a = Gelu(v) | d = Dropout(a) | y = Add(d, one)", ("Add", "Gelu", "Dropout", "Add")),
        ("d = Dropout(x) | s = Tanh(r) | y = Add(s, d)", ("Dropout", "Add")),
        ("y = Negative(r) | d = Dropout(x) | y = Sum(y, d)", ("Dropout", "Sum")),
    ],
)
def test_chains_are_fused(device, text, operators):
    (outcome,), net, ran = check_unchanged(text, ["y"])
    assert (outcome.action, outcome.operators, outcome.reasons, ran) == ("fused", operators, (), 2)
    assert [op.type for op in net.Proto().op if op.type not in ("Tanh", "Negative")] == ["FusedDropout"]


@pytest.mark.parametrize(
    ("text", "keep", "reason"),
    [
        ("a = Relu(x) | y = Dropout(a)", ["a"], '"a" is kept'),
        ("a = Relu(x) | y = Dropout(a)", ["y_mask"], '"y_mask" is kept'),
        ("a = Relu(x) | d = Dropout(a) | y = Mul(d, a)", [], '"a" is read elsewhere too'),
        ("x = Add(x, b) | y = Dropout(x)", [], 'the next run reads "x"'),
        ("d = Dropout(x) | x = Tanh(x) | y = Add(d, x)", [], '"x" is overwritten before'),
        ("d = Dropout(x) | y = Sum(d, r, x)", [], "the Sum has 3 terms"),
        ("v = Add(x, column; broadcast=1, axis=0) | y = Dropout(v)", [], "lines its inputs up by an axis"),
        ("a = Relu(x) | y = Dropout(a; axes=[0])", [], "its mask is shared"),
        ("a = Tanh(x) | y = Dropout(a)", [], "no neighbour"),
        ("t = Copy(x) | a = Gelu(t) | y = Dropout(a; mask='t')", [], 'the mask overwrites "t"'),
        ("t = Copy(b) | v = Add(x, t) | y = Dropout(v; mask='t')", [], 'the mask overwrites "t"'),
        ("y = Dropout(x; is_test=1)", [], '"y" is kept'),
        ("d = Dropout(x; is_test=1) | x = Tanh(x) | y = Mul(d, x)", [], '"x" is overwritten later'),
    ],
)
def test_what_is_left_has_a_reason(device, text, keep, reason):
    (outcome,), net, ran = check_unchanged(text, ["y", *keep])
    assert (outcome.action, outcome.operators) == ("left", ())
    assert reason in outcome.reasons[0]
    assert ran
    assert net.Proto().op == net_from(text).Proto().op


def test_a_mask_that_test_mode_only_names_keeps_its_value(device):
    report, _, ran = check_unchanged("a = Relu(x) | y = Dropout(a) | y = Dropout(y; is_test=1)", ["y", "y_mask"])
    assert ([each.action for each in report], ran) == (["left", "left"], 1)


@pytest.mark.filterwarnings("error::c2dropout.PerformanceWarning")
@pytest.mark.parametrize("order", ["x, t", "t, x"])
@pytest.mark.parametrize("activation", ["Relu", "Gelu"])
def test_the_bias_may_come_first_or_second(device, order, activation):
    text = f"t = Copy(b) | v = Add({order}) | a = {activation}(v) | y = Dropout(a)"
    (outcome,), _, ran = check_unchanged(text, ["y"])
    assert (outcome.operators, ran) == (("Add", activation, "Dropout"), 2)


def test_an_external_output_stays_and_the_rest_is_fused():
    net = net_from("v = Add(x, b) | a = Gelu(v) | y = Dropout(a)")
    net.AddExternalOutput("v")
    assert core.fuse_dropout(net) == [("y", "fused", ("Gelu", "Dropout"), ('"v" is kept, or is an external output',))]


def test_a_predict_net_loses_its_dropouts():
    text = "d = Dropout(x; is_test=1) | a = Negative(d) | a = Dropout(a; is_test=1) | e = Dropout(a; is_test=1)"
    text += " | y = Mul(e, d)"
    report, net, ran = check_unchanged(text, ["y"])
    assert ([each.action for each in report], ran) == (["removed"] * 3, 2)
    assert [(op.type, *op.input) for op in net.Proto().op] == [("Negative", "x"), ("Mul", "a", "x")]


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("forced", [None, "DEFAULT"])
def test_what_will_run_on_cudnn_is_left(monkeypatch, kind, forced):
    monkeypatch.setenv("C2DROPOUT_ENGINE", forced or "")
    model = model_helper.ModelHelper(name="model")
    with core.DeviceScope(option_for(kind)):
        brew.dropout(model, brew.relu(model, "x", "a"), "y", is_test=False)
    (outcome,) = core.fuse_dropout(model.net.Proto())
    on_cudnn = (kind, forced) == ("cuda", None)
    assert outcome.reasons == (("the Dropout will run on the CUDNN engine",) if on_cudnn else ())
    assert len(model.net.Proto().op) == 1 + on_cudnn


def test_operators_on_different_devices_stay_apart():
    net = net_from("a = Relu(x) | y = Dropout(a)")
    net.Proto().op[0].device_option.CopyFrom(option_for("cuda"))
    assert core.fuse_dropout(net)[0].reasons == ("the Relu is on another device",)


def test_modes_in_blobs_are_carried_over():
    net = net_from("a = Relu(x) | y = Dropout(a, p, testing)")
    core.fuse_dropout(net)
    assert [list(op.input) for op in net.Proto().op] == [["x", "p", "testing"]]


def test_a_net_with_gradients_is_left_and_bad_calls_change_nothing():
    net = net_from("a = Relu(x) | y = Dropout(a)")
    with pytest.raises(ValueError, match='no blob "z" to keep'):
        core.fuse_dropout(net, "z")
    with pytest.raises(TypeError, match="edits a Net or a NetDef, got ModelHelper"):
        core.fuse_dropout(model_helper.ModelHelper(name="model"))
    broken = net_from("a = Relu(x) | y = Dropout(a) | z = Dropout(y; is_test='no')")
    with pytest.raises(RuntimeError, match=r"Dropout \(operator 2"):
        core.fuse_dropout(broken)
    assert len(broken.Proto().op) == 3
    net.AddGradientOperators(["y"])
    assert core.fuse_dropout(net)[0].reasons == ("the net has its gradients already",)
