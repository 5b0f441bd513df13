"""Fine-tune a causal language model on a text file, sharded over ranks.

    torchrun --standalone --nproc-per-node 2 examples/finetune_gpt2.py book.txt --output run

Run it again, with any number of ranks, and it resumes from the checkpoint in the output folder.
Needs transformers: pip install "opbuild[transformers]".
"""

import argparse
import contextlib
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from opbuild import deepcompile


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", type=Path, default=Path("finetuned"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--micro-batches", type=int, default=4, help="for each step and rank")
    parser.add_argument("--batch-size", type=int, default=2, help="sequences in a micro-batch")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--save-every", type=int, default=50, help="steps")
    parser.add_argument("--memory-budget", help='for each rank, such as "4GiB"')
    parser.add_argument("--backend", default="inductor", choices=["inductor", "eager"])
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    return options


def micro_batches(tokens, options, seed):
    """Windows of the text, drawn from a seed so that a resumed run goes on with new ones."""
    windows = tokens.unfold(0, options.length, 1)
    shape = (options.micro_batches, options.batch_size)
    return windows[torch.randint(len(windows), shape, generator=torch.manual_seed(seed))]


def train_step(model, optimizer, batches):
    total = 0.0
    for number, batch in enumerate(batches, 1):
        with model.no_sync() if number < len(batches) else contextlib.nullcontext():
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss / len(batches)
            loss.backward()
        total += loss.detach()
    deepcompile.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(total)


def main():
    options = parse_options()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, fewer than --length.")

    model = deepcompile.shard(  # joins torchrun's process group
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train(),
        backend=options.backend,
        memory_budget=options.memory_budget,
        compute_dtype=torch.bfloat16 if options.bf16 else None,
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    checkpoint, done = options.output / "checkpoint", 0
    if (checkpoint / "latest.json").exists():
        done = deepcompile.load_checkpoint(checkpoint, model, optimizer)
    for step in range(done + 1, options.steps + 1):
        loss = train_step(model, optimizer, micro_batches(tokens, options, step * world + rank))
        if rank == 0:
            if step == done + 1:
                print(deepcompile.get_plan(model))
            print(f"step {step}: loss {loss:.4f}", flush=True)
        if step % options.save_every == 0 or step == options.steps:
            deepcompile.save_checkpoint(checkpoint, model, optimizer, extra=step)

    weights = deepcompile.full_state_dict(model, rank0_only=True)
    if rank == 0:
        model.save_pretrained(options.output / "model", state_dict=weights)
        tokenizer.save_pretrained(options.output / "model")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
