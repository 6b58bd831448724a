"""Compiles CUDA source with NVRTC, and keeps the results on disk. It needs no GPU."""

import contextlib
import functools
import hashlib
import os
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

from c2dropout.kernels.fallback import warn_once

_DIGEST_BYTES = hashlib.sha256().digest_size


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
        return f"sm_{wanted}"
    if wanted < min(known):
        raise UnavailableError(f"NVRTC {nvrtc_version()} cannot compile for sm_{wanted}")
    return f"compute_{max(arch for arch in known if arch < wanted)}"


def cache_directory() -> Path:
    if chosen := os.environ.get("C2DROPOUT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "c2dropout"


@functools.cache
def _headers() -> dict[bytes, bytes]:
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    return {file.name.encode(): file.read_bytes() for file in files if file.name.endswith(".cuh")}


def compile_cached(source: str, target: str) -> bytes:
    """The image that the driver loads. A damaged cache entry is compiled again."""
    options = [f"--gpu-architecture={target}".encode(), b"--std=c++17", b"--fmad=false"]
    identity = repr((source, _headers(), options, nvrtc_version())).encode()
    path = cache_directory() / f"{hashlib.sha256(identity).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        digest, image = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if digest == hashlib.sha256(image).digest():
            return image
    image = _compile(source, options, "CUBIN" if target.startswith("sm_") else "PTX")
    try:
        _write_atomically(path, hashlib.sha256(image).digest() + image)
    except OSError as error:
        warn_once(
            f"cannot write the kernel cache in {path.parent} ({error.strerror}), so each process compiles its "
            "kernels again; set C2DROPOUT_CACHE_DIR to a writable folder"
        )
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


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
