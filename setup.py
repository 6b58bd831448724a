"""Hands the CPU kernels to CMake. Everything else about the package is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


def cmake(*arguments: str | Path) -> None:
    try:
        subprocess.run(["cmake", *arguments], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = f"cmake cannot be run: {error}" if isinstance(error, OSError) else "CMake's messages are above"
        raise CompileError(
            f"c2dropout's kernels could not be built ({cause}). They need a C++17 compiler (GCC or Clang; set CXX to "
            "choose one), make and Python's headers. On Debian or Ubuntu: apt install g++ make python3-dev"
        ) from error


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        build = Path(self.build_temp).resolve()
        definitions = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "nanobind_DIR": nanobind.cmake_dir(),
        }
        options = [f"-D{name}={value}" for name, value in definitions.items()]
        cmake("-S", Path(__file__).resolve().parent, "-B", build, *options)
        cmake("--build", build, "--config", "Release", "-j", str(os.cpu_count() or 1))


setup(ext_modules=[Extension("c2dropout.kernels._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
