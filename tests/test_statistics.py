"""The statistical battery: its counts and p-values are right, it passes our masks, and it rejects faulty ones."""

import itertools
import math
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks.randomness import __main__ as command
from benchmarks.randomness import battery, bits, generators, keys, measures, significance
from c2dropout import Key
from tests.spec import mask_stream
from tests.support import DEVICES

CPU = torch.device("cpu")


def rows_of(mask, device="cpu"):
    return torch.from_numpy(np.packbits(mask, 1, bitorder="little").view(np.int64)).to(device)


def random_mask(rows, width, p, seed=0):
    return np.random.default_rng(seed).random((rows, width)) >= p


@pytest.fixture(scope="module")
def small():
    return battery.Battery(battery.SMALLEST_SIZE, CPU)


@pytest.mark.parametrize("where", DEVICES)
def test_counts_and_windows_equal_those_of_unpacked_masks(where):
    mask = np.vstack([random_mask(3, 640, 0.3), np.ones((1, 640), bool), np.zeros((1, 640), bool)])
    rows = rows_of(mask, where)
    assert bits.ones(rows).tolist() == bits.ones_by_arithmetic(rows).tolist() == mask.sum(1).tolist()
    for first in (0, 1, 63, 64, 130):
        assert torch.equal(bits.window(rows, first, 7), rows_of(mask[:, first : first + 448], where))


def test_runs_are_counted_by_length():
    mask = random_mask(5, 640, 0.2)
    lengths = [
        len(list(itertools.takewhile(bool, row[before + 1 :]))) for row in mask for before in np.flatnonzero(~row[:576])
    ]
    assert measures.runs_reaching(rows_of(mask), 20) == [sum(each >= n for each in lengths) for n in range(1, 21)]


@pytest.mark.parametrize(
    ("trials", "chance"), [(40, 0.3), (2**20, 1e-6), (2**32, 2**-26), (2**32, 0.5), (2**32, 0.999)]
)
def test_binomial_p_values_equal_scipys(trials, chance):
    exact = stats.binom(trials, chance)
    for score in (-9, -5, -1, 0, 0.3, 2, 5, 9):
        count = min(trials, max(0, round(exact.mean() + score * exact.std())))
        expected = min(1, 2 * (exact.cdf(count) if count < exact.mean() else exact.sf(count - 1)))
        assert significance.binomial(count, trials, chance) == pytest.approx(expected, rel=1e-3, abs=0)


@pytest.mark.parametrize(("terms", "score"), [(16, 0.2), (16, 2.0), (4096, 0.94), (4096, 1.0), (4096, 1.06)])
def test_chi_squares_equal_scipys_in_both_tails(terms, score):
    expected = 2 * min(tail(terms * score**2, terms) for tail in (stats.chi2.cdf, stats.chi2.sf))
    assert significance.chi_square([score] * terms) == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("p", [0.5, 0.1])
def test_every_kind_of_p_value_is_uniform_for_another_generator(p):
    found = {}
    for seed in range(200):
        rows = rows_of(random_mask(40, 2**14, p, seed))
        for test, p_value in itertools.chain(
            measures.rate("rate", rows, 1 - p),
            measures.run_count("runs", rows, p),
            measures.run_lengths("kept", rows, 1 - p),
            measures.run_lengths("dropped", ~rows, p),
            measures.within_rows("stride", rows, p, 3),
            measures.between_rows("lag", rows, p, 1, 8),
        ):
            found.setdefault(test, []).append(p_value)
    assert len(found) == 14
    assert [test for test, p_values in found.items() if stats.kstest(p_values, "uniform").pvalue < 1e-3] == []


def test_a_correlation_is_found_at_its_own_stride_only():
    mask = random_mask(64, 2**14, 0.5)
    mask[:, 100::20] = mask[:, 93:-7:20]
    least = {n: min(each.p_value for each in measures.within_rows("", rows_of(mask), 0.5, n)) for n in (6, 7, 8)}
    assert least[7] < 1e-20 < 1e-4 < min(least[6], least[8])


def test_only_a_p_value_at_or_above_the_threshold_passes():
    results = {"some": [significance.Result("", each) for each in (0.5, 2.6e-4, 2.4e-4, math.nan)]}
    assert battery.failures(results) == {"some": results["some"][2:]}


@pytest.mark.parametrize("generator", [generators.ours, generators.philox(10)], ids=["ours", "philox"])
def test_generators_at_full_strength_equal_the_reference(generator):
    for p in (0.3, 1e-5):
        generator(Key(2**63 + 5, 2**40), 2**35 - 64, p, mask := torch.empty(100_001, dtype=torch.uint8))
        assert mask.numpy().tobytes() == mask_stream.packed(mask_stream.keep(800_008, p, 2**63 + 5, 2**40, 2**35 - 64))


def test_keys_that_a_net_does_not_use_are_refused(monkeypatch):
    real = keys._create
    monkeypatch.setattr(keys, "_create", lambda *arguments: [Key(each.seed, 8) for each in real(*arguments)])
    for find in (keys.of_layers, keys.of_time_steps):
        with pytest.raises(RuntimeError, match="did not draw the mask"):
            find(4, 0)


@pytest.mark.parametrize("where", DEVICES)
def test_our_masks_pass(where):
    assert battery.failures(battery.Battery(22, torch.device(where)).run(generators.ours)) == {}


@pytest.mark.parametrize(
    ("fault", "families"),
    [
        ("Philox with 5 rounds", {"Strides", "Time steps"}),
        ("Draws of 16 bits", {"Keep rate", "Nearly equal ratios"}),
        ("The block's index wraps at 32 bits", {"Strides"}),
        ("The offset is added to the block's index", {"Successive offsets", "Time steps"}),
        ("The seed's high half is ignored", {"Seeds 2^32 apart"}),
    ],
)
def test_the_families_that_should_reject_a_fault_do(small, fault, families):
    assert set(battery.failures(small.run(generators.WEAKENED[fault]))) == families


def test_a_rate_that_is_too_even_is_rejected(small):
    failed = battery.failures(small.run(generators.WEAKENED["Exactly half of a mask is kept at p = 0.5"]))
    assert [each.test for each in failed["Keep rate"]] == ["p = 0.5: spread"]


def test_the_command_writes_its_table_and_fails_with_the_masks(monkeypatch, tmp_path, capsys):
    (page := tmp_path / "page.md").write_text("above\n<!-- cpu -->\nstale\n<!-- end of cpu -->\nbelow\n")
    monkeypatch.setattr(sys, "argv", ["randomness", "--size", "20", "--page", str(page)])
    assert command.main() == 0
    assert page.read_text() == f"above\n<!-- cpu -->\n{capsys.readouterr().out}<!-- end of cpu -->\nbelow\n"
    monkeypatch.setattr(generators, "ours", generators.philox(5))
    assert command.main() == 1
    assert "FAILED Strides" in capsys.readouterr().err
