"""Hands the CPU kernels to CMake. Everything else about the package is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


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
        subprocess.run(["cmake", "-S", Path(__file__).resolve().parent, "-B", build, *options], check=True)
        subprocess.run(["cmake", "--build", build, "--config", "Release", "-j", str(os.cpu_count() or 1)], check=True)


setup(ext_modules=[Extension("c2dropout.kernels._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
