"""Small Hugging Face models, built from their configs."""

import pytest
import torch

from tests.functional.support import seeded

BATCH, LENGTH, WORDS = 6, 10, 50
_ENCODER = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48)
MODELS = {
    "bert": ("BertForMaskedLM", _ENCODER, ["query", "dense"]),
    "bert, eager attention": ("BertForMaskedLM", _ENCODER | dict(attn_implementation="eager"), ["value"]),
    "gpt2": (
        "GPT2LMHeadModel",
        dict(n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0),
        ["c_attn", "c_fc"],
    ),
    "llama": ("LlamaForCausalLM", _ENCODER | dict(num_key_value_heads=1, attention_dropout=0.1), "all-linear"),
    "t5": (
        "T5ForConditionalGeneration",
        dict(d_model=64, d_kv=16, d_ff=48, num_layers=1, num_heads=2, decoder_start_token_id=0),
        ["q", "v", "wo"],
    ),
}
"""For each: its class, its config, and the layers that LoRA adapts."""


def built(name, device="cpu", has_lora=False, reentrant=None):
    """With `reentrant`, each layer is a checkpoint of that kind."""
    kind, options, targets = MODELS[name]
    kind = getattr(pytest.importorskip("transformers"), kind)
    model = seeded(kind, kind.config_class(vocab_size=WORDS, use_cache=False, **options))
    if reentrant is not None:
        model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    if has_lora:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=4, lora_dropout=0.2, target_modules=targets, fan_in_fan_out=name == "gpt2")
        model = seeded(peft.get_peft_model, model, config)
        for each in (each for name, each in model.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(each, std=0.1)
    return model.to(device).train()


def loss_of(model, samples, device="cpu"):
    """Their share of the whole batch's. Some of its rows are padded."""
    tokens = torch.randint(1, WORDS, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    is_seen = torch.arange(LENGTH) < LENGTH - torch.arange(BATCH)[:, None] % 3
    tokens, is_seen = (each[samples.start : samples.stop].to(device) for each in (tokens, is_seen))
    return model(input_ids=tokens, attention_mask=is_seen.long(), labels=tokens).loss * len(samples) / BATCH
