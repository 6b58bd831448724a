"""The names that NumPy had in Caffe2's day. Only `c2dropout run` puts them back."""

import sys
from pathlib import Path
from typing import Any

_STAND_IN = str(Path(__file__).parent / "children" / "old-numpy")
_RENAMED = {
    "float_": "float64", "complex_": "complex128", "string_": "bytes_", "unicode_": "str_", "bool8": "bool_",
    "int0": "intp", "NaN": "nan", "NAN": "nan", "Inf": "inf", "Infinity": "inf", "infty": "inf", "PINF": "inf",
    "product": "prod", "cumproduct": "cumprod", "alltrue": "all", "sometrue": "any", "round_": "round",
    "row_stack": "vstack", "mat": "asmatrix", "trapz": "trapezoid",
}  # fmt: skip


def install() -> None:
    """Waits for NumPy's import, since a script may first set the environment that NumPy reads as it loads."""
    if "numpy" in sys.modules:
        _add_names(sys.modules["numpy"])
    sys.path.insert(1, _STAND_IN)


def import_numpy() -> None:
    """Puts the real NumPy in place of the stand-in that is being imported."""
    del sys.modules["numpy"]
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if entry != _STAND_IN]
    try:
        import numpy
    finally:
        sys.path[:] = path
    _add_names(numpy)


def _add_names(np: Any) -> None:
    parse = np.fromstring

    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
        return parse(string, dtype, count, sep=sep) if sep else np.frombuffer(string, dtype, count).copy()

    names = {
        **{kind.__name__: kind for kind in (bool, int, float, complex, object, str)},
        **{old: vars(np)[new] for old, new in _RENAMED.items() if new in vars(np)},
        "long": int,
        "unicode": str,
        "NINF": -np.inf,
        "asscalar": lambda a: a.item(),
        "asfarray": lambda a, dtype=float: np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else float),
        "in1d": lambda *arrays, **options: np.isin(*arrays, **options).ravel(),
    }
    vars(np).update(names | vars(np), fromstring=fromstring)
