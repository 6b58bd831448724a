"""The examples learn. rnn/ and parallel/ have the tests of the other two."""

import re

from tests.support import ROOT, run_python


def test_the_convnet_example(device, tmp_path):
    printed = run_python(ROOT / "examples" / "convnet.py", tmp_path, "--device", device, "--epochs", 6).stdout
    assert float(re.search(r"accuracy ([\d.]+)%", printed)[1]) > 90
    assert {path.name for path in tmp_path.iterdir()} == {"init_net.pb", "predict_net.pb"}


def test_the_digits_example(device, engine):
    arguments = ["--device", device, "--engine", engine, "--epochs", 10, "--seeds", 2]
    printed = run_python(ROOT / "examples" / "digits.py", *arguments).stdout
    accuracies = [float(found) for found in re.findall(r"accuracy ([\d.]+)%", printed)]
    assert len(accuracies) == 2
    assert min(accuracies) > 90


def test_the_keyed_example(device, pretrained):
    arguments = ["--model", pretrained, "--device", device, "--steps", 3]
    printed = run_python(ROOT / "examples" / "one_loss_curve.py", *arguments).stdout
    usual, keyed = map(float, re.findall(r"differ by at most (\S+)", printed))
    assert keyed < 1e-5 and usual > 1e-3
