"""The fine-tuning example, under torchrun, on a miniature GPT-2."""

import os
import re
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from opbuild import deepcompile as dc
from tests import ROOT

EXAMPLE = ROOT / "examples/finetune_gpt2.py"


def test_the_example_learns_and_writes_a_model_that_transformers_loads(tmp_path):
    letters = {letter: number for number, letter in enumerate(["<|endoftext|>", *"abcde"])}
    GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 16, "vocab_size": 6}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(
        tmp_path / "base"
    )
    (tmp_path / "text.txt").write_text("abcde" * 40)
    # What the example's earlier, hand-written loop left after ten steps.
    earlier = dc.shard(GPT2LMHeadModel.from_pretrained(tmp_path / "base"))
    optimizer = torch.optim.AdamW(earlier.parameters(), lr=0.01)
    dc.save_checkpoint(tmp_path / "finetuned/checkpoint", earlier, optimizer, extra=10)

    launch = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    options = (
        "text.txt --model base --backend eager --length 8 --steps 40 --micro-batches 2 --lr 0.01"
    )
    result = subprocess.run(
        [sys.executable, *launch.split(), *rendezvous.split(), EXAMPLE, *options.split()],
        cwd=tmp_path,
        env={**os.environ, "OPBUILD_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 30 and losses[-1] < losses[0] / 2
    assert "step 11: loss" in result.stdout
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "finetuned/model")
    assert tuned(torch.tensor([[1, 2, 3, 4]])).logits.argmax(-1).tolist() == [[2, 3, 4, 5]]
    assert (tmp_path / "finetuned/checkpoint-40/model_and_optimizer/latest.json").exists()
