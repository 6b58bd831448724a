import pytest

from tests.meshes.rank import CHECKS
from tests.support import ROOT, run_python


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "count"), [*(("cpu", count) for count in (1, 2, 3, 4)), pytest.param("cuda", 1, marks=pytest.mark.cuda)]
)
def test_every_rank_passes_every_check(kind, count):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    output = run_python(*launcher, "-m", "tests.meshes.rank", kind, cwd=ROOT, timeout=600).stdout
    assert [output.count(f"{check.__name__} passed") for check in CHECKS] == [count] * len(CHECKS)
