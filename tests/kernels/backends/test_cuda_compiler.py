"""Compilation and its cache. None of this needs a GPU."""

import itertools
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import pytest
import torch

from c2dropout.kernels import attention
from c2dropout.kernels.backends.cuda import variants
from c2dropout.kernels.backends.cuda.attention.kernels import AttentionVariant, Pass
from c2dropout.kernels.backends.cuda.dropout import fused, masking, norm, strided
from c2dropout.kernels.backends.cuda.runtime import compiler
from c2dropout.kernels.backends.jobs import ACTIVATIONS, CELLS, FUNCTIONS, GATED
from c2dropout.kernels.operands import real_type
from tests.fused_reference import TYPE_PAIRS
from tests.support import DTYPES, run_python

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")
SOURCE = 'extern "C" __global__ void nothing() {}'
BOTH = (False, True)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("C2DROPOUT_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def compilations(monkeypatch):
    calls, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


def sample(kind, *choices):
    """Variants in which each pair of choices turns up. All of their combinations would take an hour to compile."""
    pairs_of = {each: set(itertools.combinations(enumerate(each), 2)) for each in itertools.product(*choices)}
    unseen = set().union(*pairs_of.values())
    while unseen:
        best = max(pairs_of, key=lambda each: len(pairs_of[each] & unseen))
        yield kind(*best)
        unseen -= pairs_of[best]


def strided_variant(dtype, walk, wide, gathered, rank, huge, *rest):
    geometry = strided.Geometry(walk, 16 // dtype.itemsize if wide else 1, gathered, rank, huge)
    return strided.StridedVariant(dtype, geometry, *rest)


def fused_variant(types, backward, activation, bias, second, *rest):
    return fused.FusedVariant(*types, backward, activation, bias, activation in GATED if backward else second, *rest)


def norm_variant(types, float_parameters, centred, mask, indirect, aligned, share, backward):
    parameter = real_type(types[1]) if float_parameters else types[1]
    return norm.NormVariant(*types, parameter, centred, mask, indirect, aligned, *share, backward)


def some_of_every_variant():
    yield from sample(variants.FlatVariant, DTYPES, get_args(variants.Mask)[:3], BOTH, BOTH, BOTH)
    yield from map(variants.MaskVariant, BOTH)
    yield from map(variants.SumVariant, DTYPES)
    yield from sample(variants.CellVariant, DTYPES, CELLS, BOTH)
    yield from sample(variants.ProductVariant, (1, 5), (1, 4), (4, 6))
    yield from sample(variants.MomentumVariant, ["momentum"], DTYPES)
    yield from (*map(variants.ElementwiseVariant, FUNCTIONS), variants.LossVariant())
    yield from sample(variants.ImageVariant, ("max_pool_gradient", "lrn", "lrn_gradient"), DTYPES, BOTH)
    walks = get_args(strided.Walk)
    yield from sample(strided_variant, DTYPES, walks, BOTH, BOTH, (2, 5), BOTH, ("kRead", "kDraw"), BOTH, BOTH)
    masks, biases = ("kAll", "kDraw", "kRead"), get_args(fused.Bias)
    yield from sample(fused_variant, TYPE_PAIRS, BOTH, ACTIVATIONS, biases, BOTH, masks, BOTH, BOTH, BOTH, [2])
    yield from sample(norm_variant, TYPE_PAIRS, BOTH, BOTH, masks[:2], BOTH, BOTH, [(4, 1), (256, 2), (512, 0)], BOTH)
    wholes = [variants.FlatVariant(DTYPES[n], "kDrawAndSave", True, True, False) for n in (1, 2)]
    wholes += [variants.MaskVariant(False), strided_variant(DTYPES[0], "ragged", 1, False, 2, False, "kDraw", 0, 0)]
    wholes.append(fused_variant(TYPE_PAIRS[0], False, "gelu", "kVectors", True, "kDraw", False, True, True, 2))
    wholes.append(norm_variant(TYPE_PAIRS[0], False, True, "kDraw", True, False, (4, 1), True))
    forms = [
        masking.ShardForm(1, False, False, False),
        masking.ShardForm(3, True, True, False),
        masking.ShardForm(2, False, True, True),
    ]
    yield from itertools.starmap(masking.ShardVariant, itertools.product(wholes, forms))


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_the_variants_compile(target):
    every = [variant.kernel() for variant in some_of_every_variant()]
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda variant: compiler.compile_cached(variant.source, target), every))
    for variant, image in zip(every, images, strict=True):
        assert image.startswith(b"\x7fELF")
        assert variant.name.encode() in image


def attention_variant(target, room, length, name, dtype, sizes, bias, causal, source, ragged, bias_gradient, sums):
    bias = dtype if bias == "like the query" else bias
    draws, indirect = source != "bits" or name == "forward", source == "device key"
    options = causal, draws, indirect, ragged and draws, bias_gradient and bias in (dtype, torch.float32), sums
    warpgroups = target == "sm_90a" and dtype is not torch.float32
    return AttentionVariant(name, dtype, *sizes, bias, *options, warpgroups).fitted(room * 1024, length)


ATTENTION = get_args(Pass), attention.DTYPES, [(8, 24), (64, 64), (80, 112), (128, 128)]
BIASES = None, torch.bool, "like the query", torch.float32


@pytest.mark.parametrize(("target", "room"), [("sm_80", 163), ("sm_86", 99), ("sm_90a", 227)])
def test_attention_compiles(target, room):
    others = ATTENTION[2], BIASES, BOTH, ("bits", "key", "device key"), BOTH, BOTH, BOTH
    choose = random.Random(target).choice
    for name, dtype in itertools.product(*ATTENTION[:2]):
        kernel = attention_variant(target, room, choose([40, 999]), name, dtype, *map(choose, others)).kernel()
        assert kernel.name.encode() in compiler.compile_cached(kernel.source, target)


@pytest.mark.parametrize("target", ["sm_100", "sm_120", "compute_90"])
def test_attention_compiles_for_gpus_after_hopper(target):
    for name in get_args(Pass)[:3]:
        kernel = attention_variant(target, 99, 999, name, torch.bfloat16, (64, 64), None, 1, "bits", 0, 0, 0).kernel()
        assert kernel.name.encode() in compiler.compile_cached(kernel.source, target)


def test_attention_has_tiles_for_the_smallest_gpu():
    for length, *options in itertools.product([1, 999], *ATTENTION, BIASES):
        variant = attention_variant("sm_86", 99, length, *options, False, "bits", False, False, False)
        assert 0 < variant.shared_bytes <= 99 * 1024


def test_every_generation_of_gpu_that_nvrtc_knows():
    """These variants have all the code that depends on the generation."""
    some = [variants.FlatVariant(dtype, "kDraw", True, False, False) for dtype in (torch.float16, torch.bfloat16)]
    some.append(fused_variant((torch.float32,) * 2, False, "relu", "kVectors", True, "kDraw", False, True, True, 2))
    known = compiler._nvrtc().nvrtcGetSupportedArchs()[1]
    assert 90 in known
    for number, variant in itertools.product(known, some):
        image = compiler.compile_cached(variant.kernel().source, compiler.target_for(divmod(number, 10)))
        assert image.startswith(b"\x7fELF")


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_an_error():
    assert compiler.target_for((9, 0)) == "sm_90a"
    assert b".entry nothing" in compiler.compile_cached(SOURCE, compiler.target_for((99, 0)))
    with pytest.raises(compiler.UnavailableError, match="cannot compile for sm_20"):
        compiler.target_for((2, 0))


def test_the_cache_is_keyed_on_source_target_headers_and_version(compilations, monkeypatch):
    assert compiler.compile_cached(SOURCE, "sm_90") == compiler.compile_cached(SOURCE, "sm_90")
    assert len(compilations) == 1
    compiler.compile_cached(SOURCE + " ", "sm_90")
    compiler.compile_cached(SOURCE, "sm_80")
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: "0.0")
    compiler.compile_cached(SOURCE, "sm_90")
    monkeypatch.setattr(compiler, "_headers", lambda: {b"other.cuh": b""})
    compiler.compile_cached(SOURCE, "sm_90")
    assert len(compilations) == 5


def test_a_failed_compilation_shows_the_log():
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC_ERROR_COMPILATION.*undeclared_name"):
        compiler.compile_cached("__global__ void f() { undeclared_name; }", "sm_90")


def test_nvrtc_without_its_second_library_is_unavailable(tmp_path):
    compiler.nvrtc_version()
    loaded = next(word for word in Path("/proc/self/maps").read_text().split() if "/libnvrtc.so" in word)
    alone = shutil.copy(loaded, tmp_path)
    # Importing torch could load the other library, so the module runs by itself.
    code = f"""
import ctypes, runpy, sys, unittest.mock
ctypes.CDLL({alone!r})
for name in ("", ".cuda", ".cuda.runtime"):
    sys.modules["c2dropout.kernels.backends" + name] = unittest.mock.Mock()
compile = runpy.run_path({compiler.__file__!r})["_compile"]
compile.__globals__["_headers"] = dict
compile({SOURCE!r}, [], "PTX")
"""
    assert "UnavailableError: NVRTC" in run_python("-c", code, check=False).stderr
