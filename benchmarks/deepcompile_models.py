"""The model and the training step that DeepCompile's benchmarks share."""

import contextlib

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

# 1.13B parameters: four of Llama 3 8B's layers.
LARGE = {"hidden": 4096, "intermediate": 14336, "layers": 4, "vocab": 32000, "head": 128}
DEEP = {"hidden": 2048, "intermediate": 5632, "layers": 32, "vocab": 32000, "head": 128}
SMALL = {"hidden": 512, "intermediate": 1408, "layers": 4, "vocab": 8192, "head": 64}
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def llama(hidden, intermediate, layers, vocab, head, device="cpu"):
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        vocab_size=vocab,
        num_attention_heads=hidden // head,
        num_key_value_heads=max(1, hidden // head // 4),
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return LlamaForCausalLM(config)


def fsdp2(model, **options):
    """Each layer and the loss compiled, and each layer its own FSDP group."""
    model.loss_function = torch.compile(model.loss_function)
    for layer in model.model.layers:
        layer.compile()
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def batches(count, rows, length, vocab, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(vocab, (count, rows, length), generator=generator).to(device)


def step(model, optimizer, micro_batches, no_sync=contextlib.nullcontext):
    """One optimizer step. All but the last micro-batch run inside `no_sync()`."""
    for number, tokens in enumerate(micro_batches, 1):
        with no_sync() if number < len(micro_batches) else contextlib.nullcontext():
            loss = model(input_ids=tokens, labels=tokens).loss / len(micro_batches)
            loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach() * len(micro_batches)
