"""Unchanged models under accelerate()."""

import contextlib
import functools
import statistics

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import c2dropout
from c2dropout import functional as F
from tests.acceleration.support import KEY, accelerated, count_ours
from tests.functional.support import leaf, no_draws, saved_bytes, seeded, with_gradient
from tests.support import run_python

T = torch.nn.functional
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", ["dropout", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"])
def test_every_form_is_ours_until_it_is_undone(device, name, inplace, mode):
    def result(module):
        def drop(x):
            y = getattr(module, name)(x := x * 1, 0.3, True, inplace)
            assert (y.data_ptr() == x.data_ptr()) == inplace
            return y

        with mode():
            return with_gradient(drop, x) if mode is torch.enable_grad else seeded(drop, x)

    x = leaf(20, 9, 4, 5, device=device)
    theirs = result(T)
    with accelerated(at_any_size=True):
        assert_equal(result(T), result(F))
    assert_equal(result(T), theirs)


def test_it_lasts_until_every_call_is_undone():
    x = leaf(2**16)
    c2dropout.accelerate().remove()
    first, second = c2dropout.accelerate(), c2dropout.accelerate()
    try:
        first.remove()
        first.remove()
        assert count_ours(T.dropout(x)) == 1
    finally:
        second.remove()
    assert count_ours(T.dropout(x)) == 0


def test_it_outlives_its_handle_and_lets_the_process_end():
    code = "c2dropout.accelerate(); gc.collect(); print(torch.dropout(torch.ones(2**16).requires_grad_(), 0.5, True))"
    done = run_python("-c", f"import gc, torch, c2dropout; {code}")
    assert "C2Dropout" in done.stdout
    assert done.stderr == ""


def test_small_tensors_stay_with_torch(device):
    with accelerated():
        assert count_ours(T.dropout(leaf(16, device=device))) == 0
        with saved_bytes() as sizes:
            assert count_ours(T.dropout(leaf(2**23, device=device))) == 1
    assert sum(sizes) <= 2**20


@pytest.mark.parametrize("size", [0, 1, 2**12 - 1, 2**12, 2**14, 2**22])
@pytest.mark.parametrize(("p", "train"), [(0.3, True), (0.3, False), (0, True), (1.0, True)])
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode, lambda: c2dropout.keyed(KEY)])
def test_the_function_does_what_the_operator_does(device, size, p, train, context):
    def outcome(drop):
        with accelerated() as handle, context():
            y, after = seeded(lambda: (drop(x, p, train), torch.dropout(torch.ones(64, device=device), 0.5, True)))
        return (y, after, count_ours(y), y is x), handle.report()

    x = leaf(size, device=device)
    (ours, report), (expected, expected_report) = outcome(T.dropout), outcome(torch.dropout)
    assert_equal(ours, expected)
    assert report == expected_report


def test_torchscript_can_first_meet_the_function_while_it_is_ours():
    code = "c2dropout.accelerate(); print(torch.jit.script(torch.nn.Dropout()).inlined_graph)"
    assert "aten::dropout(" in run_python("-W", "ignore", "-c", f"import torch, c2dropout; {code}").stdout


def test_calls_inside_attention_and_lstms(device):
    x = leaf(6, 4, 16, device=device)
    with accelerated(at_any_size=True), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert count_ours(torch.nn.TransformerEncoderLayer(16, 2, 32, device=device)(x)) == 4
        assert count_ours(torch.nn.MultiheadAttention(16, 2, 0.1, device=device)(x, x, x)[0]) == 1
        lstm = torch.nn.LSTM(16, 8, 3, dropout=0.5, device=device)
        assert count_ours(lstm(x)[0]) == (0 if device == "cuda" else 2)
        with torch.backends.cudnn.flags(enabled=False):
            assert count_ours(lstm(x)[0]) == 2


def test_torchs_edges_stay(device):
    x = leaf(100, device=device)
    with accelerated(at_any_size=True):
        with no_draws(device):
            assert T.dropout(x, 0.0) is x
            assert T.dropout(x, 0.5, False) is x
            assert T.dropout(x[:0]).numel() == 0
        assert not T.dropout(x, 1.0).any()
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            torch.dropout(x, 1.5, False)
        with pytest.raises(RuntimeError, match="leaf Variable"):
            T.dropout(x, inplace=True)
        with pytest.raises(RuntimeError, match="at least 2 dimensions"):
            torch.feature_dropout(x, 0.5, True)


def exported(x):
    program = torch.export.export(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.AlphaDropout()), (x,))
    return program.graph_module.code, program.run_decompositions().graph_module.code


def drop(x):
    return T.dropout(x)


def nested(x, layout):
    return T.dropout(torch.nested.nested_tensor([x, x[1:]], layout=layout)).unbind()


NOT_OURS = {
    "export": exported,
    "make_fx": lambda x: make_fx(drop)(x).code,
    "pre-dispatch": lambda x: make_fx(drop, pre_dispatch=True)(x).code,
    "meta": lambda x: T.dropout(x.to("meta")),
    "nested": functools.partial(nested, layout=torch.strided),
    "jagged": functools.partial(nested, layout=torch.jagged),
    "sparse": lambda x: T.dropout(x.to_sparse()),
    "complex": lambda x: T.dropout(x.to(torch.complex64)),
    "integer": lambda x: T.dropout(x.long()),
    "wrapper subclass": lambda x: T.dropout(TwoTensor(x, x)),
    "subclass": lambda x: T.dropout(x.as_subclass(type("Image", (torch.Tensor,), {}))),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("case", NOT_OURS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_the_rest_goes_to_torchs_own_code(device, case, mode):
    def outcome():
        try:
            with mode():
                return str(seeded(NOT_OURS[case], torch.ones(8, 9, device=device)))
        except (RuntimeError, NotImplementedError) as error:
            assert case in ("sparse", "complex", "integer") or mode is torch.inference_mode
            return type(error)

    with accelerated(at_any_size=True):
        ours = outcome()
    theirs = outcome()
    if mode is torch.inference_mode and case in ("make_fx", "pre-dispatch"):
        assert "aten.dropout" in ours  # Torch would have recorded the operators that this one calls.
    elif mode is not torch.inference_mode or case != "wrapper subclass":  # It unwraps, and calls on plain tensors.
        assert ours == theirs


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_jit_trace_has_only_torchs_operator(device):
    with accelerated(at_any_size=True):
        graph = torch.jit.trace(drop, leaf(100, device=device), check_trace=False).graph
    assert [node.kind() for node in graph.nodes() if node.kind() != "prim::Constant"] == ["aten::dropout"]


def test_what_the_compiler_leaves_to_eager_mode_is_ours():
    lstm, x = torch.nn.LSTM(16, 8, 2, dropout=0.5), leaf(6, 4, 16)
    torch.compiler.reset()
    with accelerated(at_any_size=True):
        assert count_ours(torch.compile(lstm, backend="eager")(x)[0]) == 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda drop: torch.func.grad(lambda x: (drop(x) + drop(torch.ones_like(x)) * x).sum()),
        lambda drop: lambda x: torch.func.jvp(drop, (x,), (x,)),
        lambda drop: torch.func.vmap(drop, randomness="different"),
        lambda drop: torch.func.vmap(lambda x: drop(torch.ones(9, device=x.device)), randomness="different"),
        lambda drop: torch.func.vmap(drop, randomness="same"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torch_func_gets_our_masks(device, transform):
    x = torch.ones(8, 9, device=device)
    theirs = seeded(transform(T.dropout), x)
    with accelerated(at_any_size=True):
        assert_equal(seeded(transform(T.dropout), x), seeded(transform(F.dropout), x))
    assert_equal(seeded(transform(T.dropout), x), theirs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [torch.jit.script, torch.fx.symbolic_trace, functools.partial(torch.compile, backend="eager")]
)
def test_a_model_may_be_of_any_kind(fresh_compiler, wrap):
    model = wrap(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(64, 64)))
    with accelerated(model) as handle:
        model(leaf(64, 64))
    assert handle.report()["taken"] == {"dropout": 1}


def test_a_model_must_be_a_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        c2dropout.accelerate("bert")
    assert count_ours(T.dropout(leaf(2**16))) == 0


def test_higher_derivatives(device):
    x = leaf(12, device=device, dtype=torch.float64)
    with accelerated(at_any_size=True):
        assert torch.autograd.gradcheck(lambda x: seeded(T.dropout, x), x, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(lambda x: seeded(T.dropout, x).square(), x)


@pytest.mark.slow
def test_bert_learns_as_well(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        attn_implementation="eager",
    )

    def batch(data, size):
        """Whether most tokens are odd."""
        tokens = torch.randint(20, (size, 9), generator=data).to(device)
        return dict(input_ids=tokens, labels=(tokens % 2).sum(1) // 5)

    def train(seed, dropouts):
        model = seeded(transformers.BertForSequenceClassification, config, seed=seed).to(device)
        optimizer, data, losses = torch.optim.Adam(model.parameters(), 2e-3), torch.Generator().manual_seed(seed), []
        for _ in range(80):
            loss = model(**batch(data, 64)).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert count_ours(loss) == dropouts
        held_out = batch(data, 2000)
        accuracy = (model.eval()(**held_out).logits.argmax(1) == held_out["labels"]).float().mean().item()
        return accuracy, statistics.mean(losses[-30:])

    theirs = torch.tensor([train(seed, 0) for seed in range(4)]).mean(0)
    with accelerated(at_any_size=True):
        ours = torch.tensor([train(seed, 8) for seed in range(4)]).mean(0)
    assert theirs[0] > 0.9
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.04)
