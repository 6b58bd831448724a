"""Stands before NumPy on `sys.path` under `c2dropout run`, and so in the script's workers too."""

from c2dropout.compat import _old_numpy

_old_numpy.import_numpy()
