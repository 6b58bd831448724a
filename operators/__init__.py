"""The built-in operators. Importing this package registers them, and the registry does so at its first look-up."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
