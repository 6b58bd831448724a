"""Recognizes what a clone made without Git LFS has in place of a large file."""

_START = b"version https://git-lfs"


def refuse_lfs_pointer(head: bytes, subject: str) -> None:
    if head.startswith(_START):
        raise ValueError(f"{subject} is a Git LFS pointer, not the data; fetch that with `git lfs pull`")
