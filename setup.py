"""Lists the packages, and hands the CPU kernels to CMake. Everything else about the package is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import nanobind
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, SetupError

UNLINKED = [name for name in ("operators", "helpers") if not Path("c2dropout", name).is_dir()]
"""Subpackages that lie at the top level, and whose links in c2dropout/ this clone has as plain files."""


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
    def run(self) -> None:
        if self.inplace and not self.editable_mode and UNLINKED:
            raise SetupError(
                "c2dropout/operators and c2dropout/helpers are not symbolic links here, so the package cannot be "
                "imported in place. Run `pip install -e .` instead, or clone with `git clone -c core.symlinks=true`"
            )
        super().run()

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


top_level = [name for name in find_packages() if name.partition(".")[0] in UNLINKED]
setup(
    packages=[*find_packages(include=["c2dropout*"]), *(f"c2dropout.{name}" for name in top_level)],
    # With a root alone, an editable install is a plain path, which type checkers can follow, and not an import hook.
    package_dir={f"c2dropout.{name}": name for name in UNLINKED} or {"": "."},
    ext_modules=[Extension("c2dropout.kernels._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
