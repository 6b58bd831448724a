import importlib
import json

from hypothesis import strategies as st

from c2dropout import compat, core, workspace
from tests.support import ROOT

compat.install()
cases = importlib.import_module("tests.recorded.file_cases")
RECORDED = ROOT / "tests" / "recorded" / "files"
RESULTS = json.loads((RECORDED / "results.json").read_text())


def run(operator_type, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(operator_type, inputs, outputs, **arguments))


def save(names, db="db", **arguments):
    run("Save", names, [], **{"db": db, "db_type": "minidb", **arguments})


def load(names, db="db", **arguments):
    run("Load", [], names, **{"db": str(db), "db_type": "minidb", "absolute_path": True, **arguments})


@st.composite
def damaged(draw, name):
    """A recorded file with some bytes changed, and perhaps cut short."""
    data = bytearray((RECORDED / name).read_bytes())
    for position, byte in draw(st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), max_size=3)):
        data[position] = byte
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])
