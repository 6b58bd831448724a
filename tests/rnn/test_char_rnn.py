"""The character language model learns, and reads text as people save it."""

import re
import runpy
import sys

import pytest

from tests.support import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "char_rnn.py"))
TEXT = "the café is open\nall night long\n" * 60


def test_it_learns_a_text(device, engine, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    options = f"--device {device} --engine {engine} --width 24 --steps 8 --batch 4 --epochs 3 --rate 2".split()
    monkeypatch.setattr(sys, "argv", ["char_rnn.py", str(tmp_path / "text"), *options])
    EXAMPLE["main"]()
    losses = [float(found) for found in re.findall(r"best validation ([\d.]+)", capsys.readouterr().out)]
    assert len(set(losses)) == 2
    assert max(losses) < 1


def test_the_default_text_is_there():
    assert len(EXAMPLE["python_manual"]()) == EXAMPLE["DEFAULT_LENGTH"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_encodings_and_line_endings(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert EXAMPLE["read_text"](tmp_path / "text", encoding if encoding == "cp1252" else None) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (bytes(range(256)) * 50, "is a binary file"),
        (TEXT.encode("cp1252"), "name its encoding"),
        (b"short", "has 5 characters, but needs 5280"),
    ],
    ids=["missing", "binary", "unknown encoding", "short"],
)
def test_an_unusable_file_gets_a_reason(tmp_path, monkeypatch, capsys, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["char_rnn.py", str(tmp_path / "text")])
    with pytest.raises(SystemExit):
        EXAMPLE["main"]()
    assert message in capsys.readouterr().err
