"""Hugging Face models under accelerate() and keyed()."""

import contextlib
import itertools

import pytest
import torch

import c2dropout
from c2dropout import Key
from tests.acceleration.models import BATCH, MODELS, built, loss_of
from tests.acceleration.support import KEY, accelerated, gradients
from tests.functional.support import TRACER_WARNINGS, no_draws, seeded
from tests.support import ROOT, python_blocks

pytestmark = pytest.mark.filterwarnings(*TRACER_WARNINGS, "ignore:None of the inputs have requires_grad")


def each_way(compiled, compiled_with_checkpoints):
    """Every model in eager mode, and those that are named through the compiler, which takes many seconds."""
    ways = [(name, reentrant, None) for name in MODELS for reentrant in (None, False, True)]
    ways += [(name, None, "aot_eager") for name in compiled]
    ways += [(name, False, "aot_eager") for name in compiled_with_checkpoints]
    return pytest.mark.parametrize(("name", "reentrant", "backend"), ways)


def stepped(model, cuts=(0, BATCH), device="cpu", backend=None, is_served=True, key=KEY):
    """The loss and the gradients, and the calls that were taken. The last part's backward pass comes first."""
    losses, run = [], torch.compile(model, backend=backend, dynamic=False) if backend else model
    with accelerated(model if is_served else None) as handle, no_draws(device):
        for samples in itertools.starmap(range, itertools.pairwise(cuts)):
            with c2dropout.keyed(key, samples):
                losses.append(loss_of(run, samples, device))
        for loss in reversed(losses):
            loss.backward()
        report = handle.report()
    assert not report["left"] and not report["layers_left"]
    return (sum(losses).detach(), gradients(model)), report["taken"]


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-5, check_device=False)


@each_way(["bert", "gpt2", "t5"], ["bert, eager attention", "llama"])
@pytest.mark.usefixtures("fresh_compiler")
def test_micro_batches_on_any_device_equal_one_batch_on_the_cpu(device, name, reentrant, backend):
    expected, _ = stepped(built(name))
    cuts = (0, 3, 6) if backend else (0, 1, 4, 6)
    assert_near(stepped(built(name, device, reentrant=reentrant), cuts, device, backend)[0], expected)
    assert abs(stepped(built(name), key=Key(1))[0][0] - expected[0]) > 1e-4


@each_way(["llama"], ["bert, eager attention"])
@pytest.mark.usefixtures("fresh_compiler")
def test_fused_lora_equals_unfused(device, name, reentrant, backend):
    expected, unfused = stepped(built(name, has_lora=True), is_served=False)
    found, fused = stepped(built(name, device, True, reentrant), (0, 3, 6), device, backend)
    assert_near(found, expected)
    assert fused["lora_dropout"] and "lora_dropout" not in unfused


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert"])
@pytest.mark.usefixtures("fresh_compiler")
def test_inductor(device, name):
    model = built(name, device, has_lora=name == "gpt2", reentrant=False if name == "bert" else None)
    assert_near(stepped(model, (0, 3, 6), device, "inductor")[0], stepped(model, device=device)[0])


def keyed_trainer():
    """The one in the docs."""
    (block,) = [each for each in python_blocks(ROOT / "docs" / "keyed.md") if "class KeyedTrainer" in each]
    exec(block, names := {"c2dropout": c2dropout})
    return names["KeyedTrainer"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:'pin_memory'")
@pytest.mark.parametrize(("is_keyed", "has_lora"), [(False, False), (True, True)])
def test_a_pretrained_model_learns_through_trainer_and_resumes_bit_for_bit(pretrained, tmp_path, is_keyed, has_lora):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    animals, tools = ["cat", "dog", "horse", "sheep"], ["hammer", "saw", "drill", "wrench"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    data = [
        {**tokenizer(f"there is a {word} {place} the house", padding="max_length", max_length=12), "labels": label}
        for label, words in enumerate([animals, tools])
        for word, place in itertools.product(words, ["in", "near", "behind", "by"])
    ]

    def trained(folder, resumed=None, parts=2):
        model = seeded(transformers.AutoModelForSequenceClassification.from_pretrained, pretrained)
        if has_lora:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", lora_dropout=0.1))
        options = dict(per_device_train_batch_size=8 // parts, gradient_accumulation_steps=parts, use_cpu=True)
        options |= dict(max_steps=10, save_steps=6, logging_steps=1, learning_rate=4e-3 if has_lora else 2e-4)
        given = transformers.TrainingArguments(tmp_path / folder, gradient_checkpointing=True, **options)
        trainer = (keyed_trainer() if is_keyed else transformers.Trainer)(model, given, train_dataset=data)
        trainer.model_accepts_loss_kwargs = False  # Or it would add up the parts' mean losses.
        with accelerated(model) as handle, contextlib.redirect_stdout(None):
            trainer.train(resume_from_checkpoint=resumed)
            assert ("lora_dropout" if has_lora else "dropout") in handle.report()["taken"]
        return model.state_dict(), [each["loss"] for each in trainer.state.log_history if "loss" in each]

    weights, losses = trained("whole")
    assert losses[-1] < 0.9 * losses[0]
    torch.testing.assert_close(trained("resumed", tmp_path / "whole" / "checkpoint-6")[0], weights, rtol=0, atol=0)
    if is_keyed:
        torch.testing.assert_close(trained("cut", parts=4)[1], losses, rtol=0, atol=1e-3)
