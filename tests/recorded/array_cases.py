"""Cases of the arithmetic and tensor operators. The rules of cases.py hold here too."""

import numpy as np

from caffe2.python import core, workspace

from .cases import fetch, ints, listing, values

NUMBERS, STRUCTURES = {}, {}


def operator(kind, *inputs, name="", outputs=1, slopes=1, **arguments):
    """Its outputs, and its inputs' gradients from its first `slopes` outputs. A second case lists the operators.

    `outputs` is a count, or their names.
    """
    sources = [f"in{position}" for position in range(len(inputs))]
    targets = [f"out{position}" for position in range(outputs)] if isinstance(outputs, int) else outputs

    def build():
        net = core.Net("operator")
        getattr(net, kind)(sources, targets, **arguments)
        return net

    def differentiate(net):
        return net.AddGradientOperators({blob: net.AddExternalInput(blob + "_slope") for blob in targets[:slopes]})

    def run():
        for blob, value in zip(sources, inputs):
            workspace.FeedBlob(blob, np.asarray(value))
        net = build()
        workspace.RunNetOnce(net)
        results = {blob: fetch(blob) for blob in targets}
        if slopes:
            for seed, blob in enumerate(targets[:slopes]):
                workspace.FeedBlob(blob + "_slope", np.asarray(values(*results[blob]["shape"], seed=9 + seed)))
            gradients = differentiate(net)
            workspace.RunNetOnce(net)
            results.update({blob + "_grad": fetch(gradients[blob]) for blob in sources if blob in gradients})
        return results

    def structure():
        net = build()
        differentiate(net)
        return listing(net)

    NUMBERS[f"operator_{kind}{name}"] = run
    if slopes and not name:
        STRUCTURES[f"gradient_of_{kind}"] = structure


def forward(kind, *inputs, **options):
    operator(kind, *inputs, slopes=0, **options)


X, OTHER, POSITIVE = values(2, 3), values(2, 3, seed=1), values(2, 3, low=0.1)
CUBE, TIES = values(2, 3, 2), np.array([[1, 1, -2], [0, 0, 0]], np.float32)

for _kind in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh"):
    operator(_kind, X)
for _kind in ("Erf", "Log1p", "Cbrt", "Cube", "Reciprocal", "Softsign", "NegateGradient"):
    operator(_kind, X)
operator("Rsqrt", POSITIVE)
operator("HardSigmoid", 5 * X)
operator("HardSigmoid", X, name="_steep", alpha=2.0, beta=0.25)
operator("Logit", POSITIVE - 0.1, eps=0.25)
for _kind in ("Ceil", "Floor", "Sign"):
    forward(_kind, 3 * X * (TIES != 1))
forward("Not", X > 0)
forward("IsNaN", np.where(X > 0, X, np.nan))

for _kind in ("DotProduct", "L1Distance", "CosineSimilarity"):
    operator(_kind, CUBE, values(2, 3, 2, seed=1))
    operator(_kind, X[0], OTHER[0], name="_vectors", slopes=_kind != "CosineSimilarity")
    forward(_kind, TIES, X, name="_zeros")
operator("FCTransposed", X, values(3, 4), values(4))
operator("FCTransposed", CUBE, values(3, 2, 1), values(1), name="_axes", axis_w=2)

operator("TopK", TIES, outputs=2, k=2)
operator("TopK", CUBE, name="_axis", outputs=3, k=2, axis=1)
operator("TopK", X, name="_too_few", outputs=3, k=5)
forward("TopK", X[0], np.array([3]), name="_input", outputs=2)
forward("Conditional", np.array([False, True]), X, OTHER)
forward("Where", X > 0, X, OTHER)
forward("Where", np.array([True, False]), X, OTHER, name="_rows", broadcast_on_rows=True)

operator("Normalize", CUBE)
operator("Normalize", CUBE, name="_axis", axis=1)
forward("Normalize", TIES, name="_zeros")
forward("NormalizeL1", X)
operator("LpNorm", X)
operator("LpNorm", TIES, name="_mean_magnitude", p=1, average=True)

for _kind in ("And", "Or", "Xor"):
    forward(_kind, X > 0, OTHER[:, 0] > 0, broadcast=1, axis=0)
    forward("Bitwise" + _kind, ints([5, -3], [12, 0]), ints(6, 9))
forward("Mod", ints(-7, 7, 0, 6), divisor=3)
forward("Mod", ints(-7, 7, 0, 6), name="_divisors_sign", divisor=-3, sign_follow_divisor=True)
forward("DivGradient", POSITIVE, X, OTHER, name="_of_older_nets", outputs=2)
operator("Min", X, TIES, np.minimum(X, 0))
operator("Mean", X, OTHER, TIES)
forward("SumInt", ints(1, 2), ints(3, -4))
forward("SumElementsInt", ints([1, 2], [3, -9]))
forward("ArgMin", TIES)
forward("ArgMin", CUBE, name="_axis", axis=1, keepdims=False)
operator("RowwiseMax", TIES[None])
operator("ColwiseMax", CUBE)

operator("Expand", values(3, 1), np.array([2, 1, 4]))
operator("Expand", CUBE, np.array([-1, 1]), name="_shorter")
operator("PrependDim", values(6, 2), name="_3", dim_size=3)
forward("MergeDim", CUBE)
for _kind in ("Size", "IsEmpty", "HasElements"):
    forward(_kind, CUBE)
    forward(_kind, values(2, 0), name="_empty")
operator("DepthConcat", X, values(2, 1), outputs=2)
operator("DepthSplit", X, outputs=2, slopes=2, split=[1, 2])
operator("EnsureDense", X)
operator("NanCheck", X, OTHER)

forward("DiagonalFill", shape=[2, 3], value=2.5)
forward("DiagonalFill", values(2, 2, 2), name="_integers", value=2, dtype=core.DataType.INT32)
forward("Float16UniformFill", shape=[1, 2], min=1.0, max=1.0001)  # Every number in between rounds to 1.
for _kind, _value in (("Double", 1.5), ("Int", 2), ("Int64", 2), ("Int16", 2), ("Bool", 1)):
    forward(f"GivenTensor{_kind}Fill", name="_with_dtype", shape=[1], values=[_value], dtype=core.DataType.FLOAT)
forward("Range", np.int32(4))
forward("Range", np.int64(4), np.int64(2), name="_empty")
forward("Range", np.float32(1), np.float32(-0.25), np.float32(-0.5), name="_down")
for _tenths in range(1, 10):
    forward("Range", np.float32(0), np.float32(_tenths / 10), np.float32(0.1), name=f"_to_{_tenths}_tenths")
forward("OneHot", np.array([2, 0, 2]), np.array([4]))
forward("IsMemberOf", ints(1, 2, 3, 2), value=[2, 9])
operator("BooleanMask", values(3), np.array([True, False, True]))
forward("BooleanMask", values(3, 2), np.array([False, True, True]), name="_indices", outputs=2)

operator("BatchGather", CUBE, ints([2, 0], [2, 1], [1, 1]))
operator("BatchGather", CUBE, ints([2, 0], [1, 1]), name="_outer", match_outer=True)
operator("Gather", values(2, 1, 3, 2), ints([[2, 0]], [[1, 1]]), name="_outer", axis=2, match_outer=True)
operator("SparseToDense", ints(2, 0, 2), values(3, 2))
forward("ScatterAssign", values(3, 2), ints(2, 0, 2), values(3, 2, seed=1), outputs=["in0"])
for _kind in ("Sum", "Mean"):
    operator("UnsortedSegment" + _kind, values(3, 2), ints(2, 0, 2))
    operator("SortedSegment" + _kind, values(3, 2), ints(0, 0, 1))
    operator("Lengths" + _kind, values(3, 2), ints(2, 0, 1))
for _kind in ("LengthsToSegmentIds", "LengthsToRanges", "LengthsRangeFill"):
    forward(_kind, ints(2, 0, 3))
for _kind in ("FrontSum", "BackMean"):
    forward(
        f"Reduce{_kind}Gradient", X, np.array([2, 2, 3] if _kind == "FrontSum" else [2, 3, 4]), name="_of_older_nets"
    )
forward("LengthsToOffsets", ints(2, 0, 3))
forward("LengthsToOffsets", ints(2, 0, 3), name="_and_total", include_last_offset=True)
forward("SegmentIdsToLengths", ints(0, 0, 2))
operator("AddPadding", values(3, 2), ints(1, 0, 2), outputs=2, end_padding_width=2)
forward("AddPadding", values(3, 2), ints(1, 2), values(2), values(2, seed=1), name="_rows", padding_width=2)
operator("RemovePadding", values(5, 2), ints(2, 3), outputs=2)
operator("RemovePadding", values(5), name="_one_segment", end_padding_width=0)
forward("ScaleBlobs", X, CUBE, outputs=2, scale=0.5)


operator("MakeTwoClass", POSITIVE)
