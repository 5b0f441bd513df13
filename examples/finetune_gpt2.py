"""Fine-tune a causal language model on a text file, sharded over ranks.

    torchrun --standalone --nproc-per-node 2 examples/finetune_gpt2.py book.txt --output run

Run it again, with any number of ranks, and it resumes from the checkpoint in the output folder.
It ends by writing run/model, which transformers loads, and with --lora also run/adapter.
Needs transformers and accelerate, and peft for --lora.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import opbuild
from opbuild import deepcompile


def parse_options(arguments=None):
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
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters of this rank")
    options = parser.parse_args(arguments)
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    return options


class Windows(torch.utils.data.Dataset):
    """Every run of --length tokens in the text."""

    def __init__(self, options, tokenizer):
        text = options.text.read_text(encoding="utf-8-sig")
        tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
        if len(tokens) < options.length:
            raise SystemExit(f"{options.text} has {len(tokens)} tokens, fewer than --length.")
        self.windows = tokens.unfold(0, options.length, 1)

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        return {"input_ids": self.windows[index], "labels": self.windows[index]}


def with_adapters(model, options):
    if not options.lora:
        return model
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=options.lora, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def sharded_model(options):
    """No rank ever holds the whole model."""
    config = AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = deepcompile.fully_shard(  # joins torchrun's process group
        with_adapters(model, options),
        backend=options.backend,
        memory_budget=options.memory_budget,
        compute_dtype=torch.bfloat16 if options.bf16 else None,
    )
    deepcompile.load_pretrained(model, options.model)
    return model


def training_arguments(options):
    return transformers.TrainingArguments(
        output_dir=str(options.output),
        max_steps=options.steps,
        gradient_accumulation_steps=options.micro_batches,
        per_device_train_batch_size=options.batch_size,
        lr_scheduler_type="constant",
        save_steps=options.save_every,
        save_total_limit=2,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=opbuild.get_accelerator().device_type == "cpu",
    )


def adamw(model, options):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=options.lr)


class Progress(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.first_step = state.global_step + 1

    def on_log(self, args, state, control, model, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            if state.global_step == self.first_step:
                print(deepcompile.get_plan(model))
            print(f"step {state.global_step}: loss {logs['loss']:.4f}", flush=True)


def steps_done(output):
    states = output.glob("checkpoint-*/trainer_state.json")
    return max((transformers.TrainerState.load_from_json(s).global_step for s in states), default=0)


def adopt(options, model, optimizer, scheduler):
    """Give the Trainer a checkpoint that a loop of one's own wrote, with its step as `extra`."""
    step = deepcompile.load_checkpoint(options.output / "checkpoint", model, optimizer)
    folder = options.output / f"checkpoint-{step}"
    extra = scheduler.state_dict()
    deepcompile.save_checkpoint(folder / "model_and_optimizer", model, optimizer, extra=extra)
    deepcompile.save_pretrained(model, folder)
    if dist.get_rank() == 0:
        transformers.TrainerState(
            global_step=step,
            train_batch_size=options.batch_size,
            save_steps=options.save_every,
            logging_steps=1,
            stateful_callbacks=[transformers.TrainerControl()],
        ).save_to_json(folder / "trainer_state.json")
    dist.barrier()
    return step


def finetune(options):
    transformers.set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    windows = Windows(options, tokenizer)
    model = sharded_model(options)
    optimizer = adamw(model, options)
    scheduler = transformers.get_constant_schedule(optimizer)

    done = steps_done(options.output)
    if not done and (options.output / "checkpoint/latest.json").exists():
        done = adopt(options, model, optimizer, scheduler)
    trainer = deepcompile.Trainer(
        model,
        training_arguments(options),
        train_dataset=windows,
        optimizers=(optimizer, scheduler),
        callbacks=[Progress()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if done < options.steps:
        trainer.train(resume_from_checkpoint=done > 0)
    elif done:
        deepcompile.load_pretrained(model, options.output / f"checkpoint-{done}")

    if options.lora:
        deepcompile.save_pretrained(model, options.output / "adapter")
        model = model.merge_and_unload()
    deepcompile.save_pretrained(model, options.output / "model")
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(options.output / "model")


if __name__ == "__main__":
    finetune(parse_options())
    dist.destroy_process_group()
