import pytest

from c2dropout import workspace


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch, clean_slate):
    monkeypatch.chdir(tmp_path)
    workspace.ResetWorkspace(".")
    yield
    workspace.ResetWorkspace(".")
