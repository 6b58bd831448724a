"""No memory pass changes a result, a mask or a kept blob, and each saves memory."""

import contextlib
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import brew, core, model_helper, optimizer, workspace
from c2dropout.compat import memonger
from c2dropout.predictor import mobile_exporter
from c2dropout.proto import caffe2_pb2
from tests.core.autodiff.random_nets import RandomNet
from tests.rnn.stacks import Stack
from tests.stress.test_large_nets import assert_linear

SEARCH = memonger.AssignmentAlgorithm.DYNAMIC_PROGRAMMING


def any_order(graph):
    draws, waiting, order = random.Random(0), dict(graph.in_degree), []
    while ready := [node for node, count in waiting.items() if not count]:
        order.append(node := draws.choice(ready))
        del waiting[node]
        waiting.update({each: waiting[each] - 1 for each in graph.successors(node)})
    return order


def with_wrong_sizes(net, kept):
    sizes = {name: random.Random(name).choice([1, 5, 100]) for op in net.op for name in op.output[:1]}
    return memonger.optimize_interference(
        net, kept, memonger.topological_sort_traversal_longest_path, sizes, SEARCH
    ).net


def one_after_another(net, kept):
    for name in ("gradients", "activations", "fast", "fast", "release", "release", "shuffled"):
        net = PASSES[name](net, kept)
    return net


PASSES = {
    "gradients": lambda net, kept: memonger.share_grad_blobs(net, [], kept, ""),
    "activations": lambda net, kept: memonger.share_grad_blobs(net, [], [], "", kept, share_activations=True),
    "dag": memonger.optimize_inference_for_dag,
    "fast": memonger.optimize_inference_fast,
    "shuffled": lambda net, kept: memonger.optimize_interference(net, kept, any_order).net,
    "sizes": with_wrong_sizes,
    "release": memonger.release_blobs_when_used,
    "all": one_after_another,
}
each_pass = pytest.mark.parametrize("optimize", PASSES.values(), ids=PASSES)


def names(net):
    return {name for op in net.op for name in (*op.input, *op.output)}


def results_of(net):
    """The blobs whose last value no operator reads, and the masks."""
    unread = set()
    for op in net.op:
        unread = unread.difference(op.input).union(op.output)
    return unread | {name for name in names(net) if "mask" in name}


def runs(net, feeds, fetched, init_net=None):
    """What each run leaves in a new workspace. A failure counts as a result."""
    workspace.ResetWorkspace()
    torch.manual_seed(0)
    found = []
    if init_net is not None:
        workspace.RunNetOnce(init_net)
    for fed in feeds:
        for name, value in fed.items():
            workspace.FeedBlob(name, value)
        try:
            if not found:
                workspace.CreateNet(net)
            workspace.RunNet(net)
        except core.OperatorError:
            return [*found, "failed"]
        found.append({**{name: workspace.FetchBlob(name) for name in fetched}, "": workspace.get_dropout_state(net)})
    return found


def assert_same_runs(net, optimized, feeds, kept=(), init_net=None):
    expected, found = (runs(each, feeds, {*kept, *results_of(net)}, init_net) for each in (net, optimized))
    np.testing.assert_equal(found, expected)
    return expected


class LongerNet(RandomNet):
    """It adds operators with other shapes, types and kinds of state. Torch does not repeat these."""

    KINDS = (*["unary", "binary", "dropout"] * 3, "layer", "bias", "gather", "fused", "block", "noise", "joined")
    KINDS += ("reshaped", "small_first", "counted", "scaled")

    def __init__(self, seed, more):
        super().__init__(seed, kinds := self.KINDS + more)
        for _ in range(self.draws.randint(3, 12)):
            getattr(self, self.draws.choice(kinds))()

    def place(self, kind, inputs):
        return super().place(kind if self.draws.random() < 0.3 else "FC", inputs)

    def fresh(self):
        self.names.append(self.net.NextName())
        return self.names[-1]

    def noise(self):
        drawn = self.net.UniformFill(self.pick())
        self.net.Mul([self.pick(), self.net.ConstantFill([self.pick(), drawn.SumElements()])], self.fresh())

    def joined(self):
        both, _ = self.net.Concat([self.pick(), self.pick()], 2, axis=1)
        self.net.Sum(self.net.Split(both, 2, axis=1), self.fresh())

    def reshaped(self):
        flat, shape = self.net.Reshape(self.pick(), 2, shape=[-1])
        self.net.Reshape([flat.Tanh(), shape], [self.fresh(), self.net.NextName()])

    def small_first(self):
        self.net.Add([self.net.Tanh("bias"), self.pick()], self.fresh())

    def counted(self):
        self.net.Add(["count", self.net.StopGradient(self.pick()).SumElements().Cast(to="float")], "count")

    def scaled(self):
        kind, arguments = self.draws.choice(
            [("Scale", {"scale": 0.5}), ("Elu", {}), ("Clip", {"max": 0.5}), ("Sqr", {})]
        )
        self.add(kind, [self.pick()], None, **arguments)


def changing_feeds(seed):
    """Shapes and types change. The weights are fed again only when they must be."""
    draws, feeds, last = np.random.default_rng(seed), [{"count": np.zeros(1, np.float32)}], None
    for _ in range(4):
        rows, dtype = draws.choice([1, 3, 3, 40]), draws.choice(["float32", "float32", "float64"])
        shapes = {"x": (rows, 4)} | ({} if last == (rows, dtype) else {"w": (rows, 4), "bias": 4, "matrix": (4, 4)})
        fed = {name: draws.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
        feeds.append({**fed, "rows": draws.integers(rows, size=rows)})
        last = rows, dtype
    return [feeds[0] | feeds[1], *feeds[2:]]


@each_pass
@given(st.integers(0, 2**32), st.sampled_from([(), (), ("alias", "python", "change")]), st.booleans())
def test_random_nets_give_the_same_results(optimize, seed, more, is_seeded):
    made = LongerNet(seed, more)
    with contextlib.suppress(core.OperatorError):  # One that overwrites what a gradient needs serves for inference.
        made.net.AddGradientOperators([made.net.SumElements(made.names[-1], "loss")])
    if is_seeded:
        made.net.set_rand_seed(3, sequence_seed=False)
    net = made.net.Proto()
    kept, before = made.draws.sample(sorted(names(net)), 2), net.SerializeToString()
    optimized = optimize(net, kept)
    assert net.SerializeToString() == before
    assert_same_runs(net, optimized, changing_feeds(seed), kept)


def perceptron(layers=6, widths=(16,), is_test=False, scope=""):
    model, blob, width = model_helper.ModelHelper(name="perceptron"), "x", 16
    with core.NameScope(scope):
        for layer in range(layers):
            blob = brew.fc(model, blob, f"fc{layer}", width, width := widths[layer % len(widths)])
            blob = brew.dropout(model, brew.relu(model, blob, f"relu{layer}"), f"drop{layer}", is_test=is_test)
        if not is_test:
            model.AddGradientOperators([model.net.SoftmaxWithLoss([blob, "label"], ["prob", "loss"])[1]])
            optimizer.build_sgd(model, 0.1, momentum=0.9)
    return model


def batches(*sizes, scope=""):
    draws = np.random.default_rng(0)
    return [{f"{scope}x": draws.random((n, 16), np.float32), f"{scope}label": np.ones(n, np.int32)} for n in sizes]


def blobs_with_rows(count):
    """How many of the workspace's blobs hold an activation or its gradient."""
    values = workspace.FetchBlobs(workspace.Blobs())
    return sum(getattr(each, "dtype", None) == np.float32 and each.shape == (count, 16) for each in values)


@pytest.mark.parametrize(("name", "most"), [("gradients", 42), ("activations", 31), ("fast", 29), ("release", 2)])
def test_training_needs_less_memory(name, most):
    model = perceptron(12)
    net, kept = model.net.Proto(), ["loss", *map(str, model.param_to_grad.values())]
    runs(net, batches(50), [], model.param_init_net)
    assert blobs_with_rows(50) == 75
    assert "failed" not in assert_same_runs(net, PASSES[name](net, kept), batches(3, 50), kept, model.param_init_net)
    assert blobs_with_rows(50) <= most


def test_only_the_scopes_gradients_are_shared_unless_activations_are_asked_for():
    model = perceptron(scope="a")
    net, gradients = model.net.Proto(), model.param_to_grad.values()
    assert memonger.share_grad_blobs(model.net, ["a/loss"], gradients, "b", share_activations=True) == net
    gone = names(net) - names(shared := memonger.share_grad_blobs(model.net, ["a/loss"], gradients, "a"))
    assert gone and all(name.endswith("_grad") for name in gone)
    assert all(name.startswith("a/") for name in names(shared) - names(net))
    left = names(memonger.share_grad_blobs(model.net, ["a/loss"], gradients, "a/", ["a/fc1"], True))
    assert {"a/fc1", "a/fc4", "a/fc5", "a/prob"} <= left and "a/fc2" not in left


def test_an_optimizer_may_follow_and_a_sparse_gradient_is_kept():
    def train(share):
        model = model_helper.ModelHelper(name="sparse")
        table = model.param_init_net.ConstantFill([], "table", shape=[2, 3], value=0.5)
        model.AddParameter(table)
        model.AddGradientOperators([model.net.Gather([table, "label"], "h").Tanh().Sigmoid().Tanh().SumElements()])
        if share:
            model.net._net = memonger.share_grad_blobs(model.net, [], model.param_to_grad.values(), "")
            assert any("shared" in name for name in names(model.net.Proto()))
        optimizer.build_sgd(model, 0.1)
        return runs(model.net, batches(2, 3), ["table"], model.param_init_net)[1]["table"]

    np.testing.assert_equal(train(share=True), train(share=False))


@each_pass
@pytest.mark.parametrize("options", [{}, {"engine": "STEPWISE"}, {"unroll": 3}], ids=str)
def test_recurrent_nets_give_the_same_results(optimize, options):
    stack = Stack(unroll=options.get("unroll"), every_output=True)
    net, draws = stack.net.Proto(), np.random.default_rng(0)
    for op in net.op:
        op.engine = options.get("engine", "") if op.type.startswith("RecurrentNetwork") else op.engine
    feeds = [
        {"x": draws.random((3, batch, 4), np.float32), "lengths": np.full(batch, 3, np.int32)}
        | {str(state): draws.random((1, batch, 4), np.float32) for state in stack.initial}
        for batch in (2, 2, 5)
    ]
    optimized = optimize(net, ["loss"])
    assert optimized != net
    fetched = ["loss", *(str(stack.gradients[blob]) for blob in ("x", *stack.model.params))]
    found = [runs(each, feeds, fetched, stack.model.param_init_net) for each in (net, optimized)]
    np.testing.assert_equal(*found)
    assert "failed" not in found[0]


def chain(net, blob, *outputs):
    for name in outputs:
        blob = net.Gelu(blob, name)
    return blob


@each_pass
def test_a_step_net_may_read_a_blob_that_its_operator_does_not_list(optimize):
    stack, net = Stack(layers=1, forward_only=True), core.Net("outer")
    chain(net, "h0", "a", "gain", "b", "c", "d")
    net.extend_ops(stack.net.Proto().op)
    (step,) = (each.n for op in net.Proto().op for each in op.arg if each.name == "step_net")
    state = next(op.output[0] for op in step.op if op.type == "LSTMUnit")
    step.op.append(core.CreateOperator("Mul", [state, "gain"], [state]))
    fed = {name: np.ones((1, 2, 4), np.float32) for name in ("x", "h0", "c0")} | {"lengths": np.ones(2, np.int32)}
    kept = list(map(str, stack.states))
    assert "failed" not in assert_same_runs(
        net.Proto(), optimize(net.Proto(), kept), [fed] * 2, kept, stack.model.param_init_net
    )


@each_pass
def test_saved_blobs_keep_their_names_and_loaded_ones_arrive(optimize, tmp_path):
    file = dict(db=str(tmp_path / "blobs"), db_type="minidb", absolute_path=True)
    saving, loading = core.Net("saving"), core.Net("loading")
    chain(saving, "x", "a", "b", "c", "d", "e")
    saving.Save(["a", "c"], [], **file)
    runs(optimize(saving.Proto(), []), batches(2), [])
    chain(loading, loading.Negative("x", "z"), "y", "a")
    loading.Load([], [], load_all=True, **file)
    chain(loading, "a", "b", "out")
    expected = runs(saving.Proto(), batches(2), ["c"])[0]["c"]
    np.testing.assert_equal(runs(optimize(loading.Proto(), []), batches(2), ["out"])[0]["out"], expected)


@each_pass
def test_an_output_that_is_not_written_at_every_run_keeps_its_value(optimize):
    def remember(inputs, outputs):
        if len(inputs[0].data) == 2:
            outputs[0].feed(inputs[0].data)

    net = core.Net("memory")
    chain(net, net.Python(remember)(chain(net, "x", "a", "b", "c"), "held"), "d", "e", "f", "out")
    assert "failed" not in assert_same_runs(net.Proto(), optimize(net.Proto(), []), batches(2, 3, 4))


@each_pass
@pytest.mark.usefixtures("scratch_registry")
def test_a_users_operator_may_hand_out_a_view(optimize):
    core.register_operator("View", inputs=1, outputs=1)(lambda op: op.outputs[0].share)
    net = core.Net("views")
    net.Add([net.View(net.Gelu("x", "a"), "view"), chain(net, "x", "b", "c", "d")], "out")
    assert "failed" not in assert_same_runs(net.Proto(), optimize(net.Proto(), []), batches(2, 2))


def test_devices_share_nothing_and_sizes_on_the_host_stay_apart():
    net, blob = core.Net("devices"), "x"
    for number, option in enumerate([(caffe2_pb2.CPU, 0), (caffe2_pb2.CUDA, 0), (caffe2_pb2.CUDA, 1)] * 2):
        with core.DeviceScope(core.DeviceOption(*option)):
            blob, shape = net.Reshape(net.Copy(blob).Gelu().Gelu(), [f"flat{number}", f"shape{number}"], shape=[-1])
            blob, _ = net.Reshape([blob, shape], 2)
    shared = memonger.optimize_inference_fast(net.Proto(), [])
    writers = {(name, op.device_option.SerializeToString()) for op in shared.op for name in op.output}
    assert len(writers) == len(dict(writers)) < len(names(net.Proto())) - 10
    assert {f"shape{number}" for number in range(6)} <= names(shared)
    freeing = memonger.release_blobs_when_used(shared, [])
    assert {(name, op.device_option.SerializeToString()) for op in freeing.op for name in op.output} == writers


def test_two_shared_nets_run_side_by_side():
    """Their names are alike, and one has a blob with the name that a shared blob would get."""
    nets, same = [], []
    workspace.FeedBlob("x", batches(2000)[0]["x"])
    for stem in "ab":
        net = core.Net("twin")
        net.Scale("x", f"{stem}0__shared", scale=len(nets) + 1.0)
        chain(net, f"{stem}0__shared", *(f"{stem}{layer}" for layer in range(8)))
        workspace.RunNetOnce(net)
        kept = [f"{stem}7", f"{stem}0__shared"]
        nets.append((shared := memonger.optimize_inference_fast(net.Proto(), kept), kept, workspace.FetchBlobs(kept)))
        workspace.CreateNet(shared)
    assert names(nets[0][0]) & names(nets[1][0]) == {"x"}

    def work(net, kept, expected):
        for _ in range(20):
            workspace.RunNet(net)
            same.append(np.array_equal(workspace.FetchBlobs(kept), expected))

    threads = [threading.Thread(target=work, args=each) for each in nets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert same == [True] * 40


def test_assignments_say_who_shares_and_what_that_saves():
    model = perceptron(9, widths=(64, 2, 16, 200), is_test=True)
    runs(net := model.net.Proto(), batches(100), [], model.param_init_net)
    sizes, totals = memonger.collect_blob_sizes(net), []
    assert sizes["fc0"] == 100 * 64 * 4
    for algo in memonger.AssignmentAlgorithm:
        made = memonger.optimize_interference(net, ["relu3"], blob_sizes=sizes, algo=algo)
        assert memonger.verify_graph_equality(net, made.net)
        assert [made.blob_assignments.get(op.output[0], op.output[0]) for op in net.op] == [
            op.output[0] for op in made.net.op
        ]
        assert len(made.assignments) == len(names(made.net))
        assert [("relu3", memonger.LiveRange(10, 11, 100 * 200 * 4))] in made.assignments
        baseline, optimized = memonger.compute_statistics(made.assignments)
        assert baseline == sum(sizes.values()) > 2 * optimized
        totals.append(optimized)
    assert totals[1] <= totals[0]
    assert not memonger.verify_graph_equality(net, memonger.release_blobs_when_used(net, []))


def test_the_search_finds_a_packing_that_the_greedy_rule_misses():
    net = core.Net("sizes")
    net.Gelu(net.Gelu("x", "a"), "first")
    net.Concat([net.Gelu("x", "b"), net.Gelu("x", "c")], "second")
    sizes = {"a": 10, "b": 5, "c": 10}
    greedy, searched = (
        memonger.optimize_interference(net, [], blob_sizes=sizes, algo=algo) for algo in memonger.AssignmentAlgorithm
    )
    assert (set(greedy.blob_assignments), set(searched.blob_assignments)) == ({"a", "b"}, {"a", "c"})


def test_the_longest_path_order_finishes_one_branch_at_a_time():
    net = core.Net("branches")
    starts = [net.Gelu("x") for _ in range(5)]
    for start in starts:
        start.Gelu()
    usual, ordered = (
        len(names(memonger.optimize_interference(net, [], order).net))
        for order in (memonger.topological_sort_traversal, memonger.topological_sort_traversal_longest_path)
    )
    assert (usual, ordered) == (11, 7)


@pytest.mark.parametrize(("order", "message"), [([1, 0], "operator 1 before operator 0"), ([0, 0], "each of the 2")])
def test_a_wrong_order_raises(order, message):
    chain(net := core.Net("ordered"), "x", "a", "b")
    with pytest.raises(ValueError, match=message):
        memonger.optimize_interference(net, [], lambda graph: order)


def test_free_follows_the_last_reader_of_each_chosen_blob():
    chain(net := core.Net("freeing"), "x", "a", "b", "c", "out")
    freeing = memonger.release_blobs_when_used(net.Proto(), "b", lambda name: name != "c")
    assert [(op.type, op.output[0]) for op in freeing.op[1:4]] == [("Gelu", "b"), ("Free", "a"), ("Gelu", "c")]
    assert len(freeing.op) == 5
    assert runs(freeing, batches(2), ["a"])[0]["a"] == b"a, uninitialized"
    assert workspace.InferShapesAndTypes([freeing])[0]["a"] == [2, 16]
    with pytest.raises(core.OperatorError, match="works in place"):
        workspace.RunOperatorOnce(core.CreateOperator("Free", "x", "y"))


def test_a_predictor_shares_all_but_its_inputs_weights_and_outputs():
    model = perceptron(12, is_test=True)
    model.net.AddExternalOutput("drop11", "relu4")
    model.param_init_net.set_rand_seed(1)
    feeds, before = batches(3, 50, 50), model.net.Proto().SerializeToString()
    expected = runs(model.net, feeds, ["drop11", "relu4"], model.param_init_net)
    predictor = workspace.Predictor(model.param_init_net, model.net)
    for fed, wanted in zip(feeds, expected, strict=True):
        np.testing.assert_equal(predictor.run({"x": fed["x"]}), [wanted["drop11"], wanted["relu4"]])
    assert sum(getattr(blob.value, "shape", None) == (50, 16) for blob in predictor._blobs.values()) == 5
    assert model.net.Proto().SerializeToString() == before


@given(st.integers(0, 2**32))
def test_a_predictor_of_a_random_net_gives_the_nets_results(seed):
    made = LongerNet(seed, ("alias", "python"))
    net = made.net.Proto()
    for op in net.op:
        if "Dropout" in op.type:
            op.arg.add(name="always", i=1)
    net.external_output.extend(sorted({made.names[-1], made.draws.choice(made.names[-3:])} & names(net)))
    fed = {name: value for name, value in changing_feeds(seed)[0].items() if name in net.external_input}
    if (expected := runs(net, [fed], net.external_output)[0]) != "failed":
        torch.manual_seed(0)
        found = workspace.Predictor(core.Net("init"), net).run(fed)
        np.testing.assert_equal(found, [expected[name] for name in net.external_output])


@each_pass
def test_an_optimized_net_that_declares_no_output_predicts_and_exports_the_same(optimize):
    net, init_net, x = core.Net("undeclared"), core.Net("init"), batches(2)[0]["x"]
    chain(net, net.Gelu("x", "a"), "b", "c", "out")
    expected, optimized = workspace.Predictor(init_net, net).run([x]), optimize(net.Proto(), [])
    np.testing.assert_equal(workspace.Predictor(init_net, optimized).run([x]), expected)
    np.testing.assert_equal(workspace.Predictor(*mobile_exporter.Export(workspace, optimized, [])).run([x]), expected)


def test_a_predictors_errors_name_the_users_blobs():
    net = core.Net("mistaken")
    net.ConstantFill(chain(net, "x", "a", "b", "c"), "words", value="text", dtype=core.DataType.STRING)
    chain(net, "words", "d", "out")
    with pytest.raises(core.OperatorError, match=r'Gelu \(operator 4 .*input "words" must be a tensor'):
        workspace.Predictor(core.Net("init"), net).run([np.ones(2, np.float32)])
    net.Proto().op[3].output.append("words")
    with pytest.raises(core.OperatorError, match="takes 1 output"):
        workspace.Predictor(core.Net("init"), net)


@pytest.mark.parametrize("name", ["activations", "fast", "release", "longest"])
def test_ten_times_the_operators_take_ten_times_the_calls(name):
    def longest(net, kept):
        return memonger.optimize_interference(net, kept, memonger.topological_sort_traversal_longest_path)

    assert_linear(lambda size: {**PASSES, "longest": longest}[name](perceptron(size // 5).net.Proto(), []))
