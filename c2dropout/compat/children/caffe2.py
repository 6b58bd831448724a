"""Installs the alias in a child of multiprocessing, which inherits `sys.path` but not the parent's importer."""

import importlib
import sys

from c2dropout import compat

del sys.modules[__name__]
compat.install()
importlib.import_module(__name__)
