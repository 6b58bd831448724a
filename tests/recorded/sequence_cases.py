"""More cases, for the operators that sequence models use. The rules at the top of cases.py hold here too."""

import numpy as np

from tests.recorded.cases import ints, operator, values

BLOCK, MATRIX, SQUARE = values(2, 3, 2), values(2, 3), values(3, 3)

_STEP = [values(1, 3, 2), values(1, 3, 6)]
operator("GRUUnit", "GRUUnit", [*_STEP, ints(2, 1, 0), ints(1)], forget_bias=1.0)
operator("GRUUnit_drop_states", "GRUUnit", [*_STEP, ints(2, 1, 3), ints(1)], drop_states=True)
operator("GRUUnit_no_lengths", "GRUUnit", [*_STEP, ints(5)], sequence_lengths=False)
operator("ReversePackedSegs", "ReversePackedSegs", [values(3, 3, 1), ints(2, 0, 3)])
for _mode in ("upper", "lower", "upperdiag", "lowerdiag"):
    operator("SequenceMask_" + _mode, "SequenceMask", [MATRIX], mode=_mode, fill_val=7.0)
for _name, _inputs, _arguments in [
    ("sequence", [BLOCK, ints(4, 9)], {}),
    ("axis", [values(2, 1, 3), ints(-1, 2)], {"axis": 2}),
    ("batch", [BLOCK, ints(1, 0, 2)], {"batch": 0, "axis": 2}),
    ("repeat", [BLOCK, ints(1, 2)], {"repeat_from_axis": -1}),
    ("window", [values(2, 5), ints(0, 3)], {"mode": "window", "radius": 1}),
]:
    operator("SequenceMask_" + _name, "SequenceMask", _inputs, **{"mode": "sequence", "fill_val": 7.0, **_arguments})

operator("Reshape", "Reshape", [MATRIX], 2, shape=[0, 1, -1])
operator("Reshape_input", "Reshape", [MATRIX, ints(-1, 2)], 2)
operator("Reshape_empty", "Reshape", [values(0, 3)], 2, shape=[3, 0])
operator("Flatten", "Flatten", [BLOCK])
operator("Flatten_last", "Flatten", [MATRIX], axis=2)
operator("FlattenToVec", "FlattenToVec", [MATRIX])
operator("ResizeLike", "ResizeLike", [MATRIX, values(6, 1)], differentiate=None)
operator("ExpandDims", "ExpandDims", [MATRIX], dims=[3, 0])
operator("Squeeze", "Squeeze", [values(1, 2, 1, 1)], dims=[2, 0])
operator("Transpose", "Transpose", [MATRIX])
operator("Transpose_axes", "Transpose", [BLOCK], axes=[1, 2, 0])
operator("Shape", "Shape", [BLOCK], differentiate=None)
operator("Shape_axes", "Shape", [MATRIX], differentiate=None, axes=[1, 0])
operator("Slice", "Slice", [MATRIX], starts=[0, 1], ends=[-1, -2])
operator("Slice_inputs", "Slice", [MATRIX, ints(0, -3), ints(9, 9)])
operator("Tile", "Tile", [MATRIX], tiles=2, axis=-1)
operator("Tile_inputs", "Tile", [MATRIX, ints(2), ints(0)])
operator("Alias", "Alias", [MATRIX])
operator("CopyOnDeviceLike", "CopyOnDeviceLike", [MATRIX, ints(1)], differentiate=None)
operator("Cast", "Cast", [MATRIX * 9], differentiate=None, to="int32")
operator("Cast_back", "Cast", [MATRIX.astype(np.float64)], to=1, from_type="double")
for _kind in ("EQ", "NE", "LT", "LE", "GT", "GE"):
    operator(_kind, _kind, [ints(1, 2, 3), ints(2)], differentiate=None, broadcast=1)

for _a, _b in np.ndindex(2, 2):
    _left, _right = values(2, *((3, 1) if _a else (1, 3))), values(2, *((2, 3) if _b else (3, 2)))
    operator(f"MatMul_{_a}{_b}", "MatMul", [_left[0], _right[0]], trans_a=_a, trans_b=_b)
    operator(f"BatchMatMul_{_a}{_b}", "BatchMatMul", [_left, _right], trans_a=_a, trans_b=_b)
operator("MatMul_axes", "MatMul", [BLOCK, values(1, 2, 1)], differentiate=None, axis_a=2, axis_b=2)
operator("BatchMatMul_broadcast", "BatchMatMul", [values(2, 1, 1, 2), values(2, 2, 1)], 1, None, broadcast=1)
operator("BatchMatMul_vector", "BatchMatMul", [values(2), BLOCK], 1, None, trans_a=1, trans_b=1)
operator("BatchMatMul_vectors", "BatchMatMul", [values(3), values(3, seed=1)], 1, None)

for _kind in ("ReduceFrontSum", "ReduceBackSum", "ReduceFrontMean", "ReduceBackMean"):
    operator(_kind, _kind, [BLOCK], num_reduce_dim=2)
    operator(_kind + "_lengths", _kind, [SQUARE, ints(1, 3, 2)])

_BASES = values(2, 3, low=0.2)
operator("Log", "Log", [_BASES])
operator("Pow_tensor", "Pow", [_BASES, MATRIX])
operator("Pow_broadcast", "Pow", [_BASES, values(2)], broadcast=1, axis=0)
operator("Pow_one_exponent", "Pow", [_BASES, values(1)], broadcast=1)
operator("SumReduceLike", "SumReduceLike", [BLOCK, values(3)], differentiate=None, axis=1)
operator("LayerNorm", "LayerNorm", [BLOCK], 3)
operator("LayerNorm_affine", "LayerNorm", [MATRIX, values(3), values(3, seed=1)], 3, epsilon=0.1, elementwise_affine=1)
operator("ElementwiseLinear", "ElementwiseLinear", [BLOCK, values(2), values(2, seed=1)], axis=2)
