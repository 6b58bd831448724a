"""Replaces a file in one step, so that a kill or a full disk leaves the old one whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f'cannot write "{path}": there is no folder "{target.parent}"')
    if target.exists() and not target.is_file():
        raise ValueError(f'cannot write "{path}": it exists, and is not a regular file')
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, f'cannot write "{path}", which is unchanged: {error.strerror or error}') from error
    finally:
        draft.unlink(missing_ok=True)
    # Syncing the folder makes the new name survive a power cut. Some file systems refuse, and the file is whole anyway.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
