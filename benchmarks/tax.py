"""The dropout tax: a training step's time and peak memory with dropout, over the same public model's without.

The models are built from their configs, with a ratio of 0.1 wherever they have one, and 0.05 in LoRA's layers. A step
is forward and backward. The peak is that above what was allocated before the step, so it leaves out the weights.
"""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import OURS, Comparison, Options, P, Within, Work, accelerated, peak_gibibytes, race

BASELINE = "no dropout"


class Case(NamedTuple):
    make: Callable[[float], Any]
    """The model, for a ratio."""
    shape: tuple[int, ...]
    """Of a batch: tokens if it has two axes."""
    is_compiled: bool = False
    has_autocast: bool = False
    """If not, a model on a GPU is converted to bfloat16."""


def _built(name: str, ratios: str, p: float, **options: Any) -> Any:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**dict.fromkeys(ratios.split(), p), **options))


bert = functools.partial(_built, "BertModel", "hidden_dropout_prob attention_probs_dropout_prob")
gpt2 = functools.partial(_built, "GPT2Model", "attn_pdrop resid_pdrop embd_pdrop", use_cache=False)
t5 = functools.partial(_built, "T5EncoderModel", "dropout_rate", d_model=768, d_ff=3072, num_heads=12, num_layers=12)


def lora(has_wide_adapters: bool, p: float) -> Any:
    import peft

    sizes = dict(num_hidden_layers=4, intermediate_size=14336, num_key_value_heads=8, use_cache=False)
    config = peft.LoraConfig(r=16, lora_dropout=p / 2, target_modules="all-linear")
    base = _built("LlamaModel", "", p, **sizes).bfloat16()
    return peft.get_peft_model(base, config, autocast_adapter_dtype=has_wide_adapters)


def vit(p: float) -> Any:
    import timm

    return timm.create_model("vit_large_patch16_224", drop_path_rate=4 * p)


def encoder(p: float) -> Any:
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, p, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 6)


CASES = {
    "cuda": {
        "BERT-base, 64 x 512": Case(bert, (64, 512)),
        "BERT-base, 32 x 128, bound by the host": Case(bert, (32, 128)),
        "BERT-base, 64 x 128, bound by the host": Case(bert, (64, 128)),
        "BERT-base, 64 x 512, eager attention": Case(functools.partial(bert, attn_implementation="eager"), (64, 512)),
        "GPT-2, 32 x 1024": Case(gpt2, (32, 1024)),
        "GPT-2, 4 layers, compiled": Case(functools.partial(gpt2, n_layer=4), (32, 1024), is_compiled=True),
        "T5 encoder, 32 x 512": Case(t5, (32, 512)),
        "Llama layers with LoRA, bfloat16 adapters": Case(functools.partial(lora, False), (4, 2048), has_autocast=True),
        "Llama layers with LoRA, float32 adapters": Case(functools.partial(lora, True), (4, 2048), has_autocast=True),
        "nn.TransformerEncoder, 6 layers, 32 x 512": Case(encoder, (32, 512, 768)),
        "ViT-L with timm's DropPath up to 0.4": Case(vit, (128, 3, 224, 224)),
    },
    "cpu": {
        "BERT, 4 layers, 4 x 512": Case(functools.partial(bert, num_hidden_layers=4), (4, 512)),
        "GPT-2, 4 layers, 1 x 1024": Case(functools.partial(gpt2, n_layer=4), (1, 1024)),
    },
}


def _step(model: Any, x: Tensor, has_autocast: bool) -> None:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=has_autocast):
        result = model(x)
    getattr(result, "last_hidden_state", result).mean().backward()
    model.zero_grad()


def entrants(case: Case, device: torch.device) -> dict[str, Work]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        models = [case.make(p).train() for p in (0.0, P)]
        x = torch.randint(1000, case.shape) if len(case.shape) == 2 else torch.randn(case.shape, dtype=dtype)
    models = [each if case.has_autocast else each.to(dtype) for each in models]
    plain, dropping = (
        functools.partial(_step, torch.compile(each) if case.is_compiled else each, x, case.has_autocast)
        for each in models
    )
    return {OURS: Within(functools.partial(accelerated, models[1]), dropping), "torch": dropping, BASELINE: plain}


def compare(name: str, case: Case, device: torch.device) -> Iterator[Comparison]:
    steps = entrants(case, device)
    yield Comparison(name, race(steps, turn=0.1))
    if device.type == "cuda":
        yield Comparison(f"{name}, peak", {who: peak_gibibytes(work) for who, work in steps.items()}, "GiB")


def run(options: Options) -> Iterator[Comparison]:
    for name, case in CASES[options.device.type].items():
        yield from compare(name, case, options.device)
        gc.collect()
        torch.cuda.empty_cache()
