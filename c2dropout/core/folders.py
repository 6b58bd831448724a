"""Where operators put the files that they name themselves."""

import os
from collections.abc import Callable

root: Callable[[], str] = os.getcwd
"""Gives the current workspace's root folder. Operators cannot import the workspace, so it sets this."""
