"""Compiles CUDA source with NVRTC, and keeps the results on disk. It needs no GPU."""

import functools
from typing import Any

from c2dropout.kernels.backends import structs
from c2dropout.kernels.backends.cuda.runtime import cache


class UnavailableError(RuntimeError):
    """This installation cannot compile or load the CUDA kernels."""


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The library itself is loaded by the first call.
    except (ImportError, OSError, RuntimeError) as error:
        raise UnavailableError(f"NVRTC cannot be loaded through the cuda-bindings package ({error})") from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def nvrtc_version() -> str:
    return "{}.{}".format(*_checked(_nvrtc().nvrtcVersion()))


def target_for(capability: tuple[int, int]) -> str:
    """Machine code for a GPU that NVRTC knows; for a newer one, PTX that the driver will finish."""
    wanted = capability[0] * 10 + capability[1]
    known = _checked(_nvrtc().nvrtcGetSupportedArchs())[0]
    if wanted in known:
        return "sm_90a" if wanted == 90 else f"sm_{wanted}"  # With the instructions that only Hopper has.
    if wanted < min(known):
        raise UnavailableError(f"NVRTC {nvrtc_version()} cannot compile for sm_{wanted}")
    return f"compute_{max(arch for arch in known if arch < wanted)}"


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {name.encode(): text.encode() for name, text in structs.headers("cuda").items()}


def compile_cached(source: str, target: str) -> bytes:
    """The image that the driver loads. A damaged cache entry is compiled again."""
    options = [f"--gpu-architecture={target}".encode(), b"--std=c++17", b"--fmad=false", b"-default-device"]
    identity = repr((source, _headers(), options, nvrtc_version())).encode()
    if (image := cache.read(identity)) is None:
        image = _compile(source, options, "CUBIN" if target.startswith("sm_") else "PTX")
        cache.write(identity, image)
    return image


def _compile(source: str, options: list[bytes], product: str) -> bytes:
    nvrtc, headers = _nvrtc(), _headers()
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(headers), list(headers.values()), list(headers))
    )

    def fetch(part: str) -> bytes:
        buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{part}Size")(program))[0])
        _checked(getattr(nvrtc, f"nvrtcGet{part}")(program, buffer))
        return bytes(buffer)

    try:
        if status := nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            # NVRTC opens its second library, libnvrtc-builtins, only now.
            kind = UnavailableError if status.name == "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE" else RuntimeError
            raise kind(f"NVRTC {nvrtc_version()} could not compile a c2dropout kernel ({status.name}):\n{log}")
        return fetch(product)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
