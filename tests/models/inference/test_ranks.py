"""Two real processes on gloo. This file is also their program."""

import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import opbuild
from opbuild.errors import InputError, UnsupportedError
from opbuild.models import DiffusersAttention, InferenceConfig, SoftmaxContextOp, WorkspaceOp
from tests import ROOT
from tests.ops.inference.helpers import assert_near


def check_layer(group, alone):
    from diffusers.models.attention_processor import Attention

    convert = DiffusersAttention.from_diffusers
    for cross, dtype in [(None, None), (24, None), (None, torch.int8), (24, torch.int8)]:
        stock = Attention(32, cross, heads=4, dim_head=8, bias=True).requires_grad_(False)
        one, half = convert(stock, dtype=dtype), convert(stock, dtype=dtype, mp_size=2, group=group)
        assert half.attn_ow.shape == (16, 32)
        x, context = torch.randn(3, 6, 32), cross and torch.randn(3, 6, cross)
        for mask in (None, torch.randn(3, 6), torch.randn(12, 6, 6), torch.randn(1, 4, 1, 6)):
            assert_near(half(x, context, mask), one(x, context, mask))
        if dtype is None:
            assert_near(half(x, context), stock(x, context))
    with pytest.raises(UnsupportedError, match="inference only"):
        half(x.requires_grad_(), context).sum().backward()
    with pytest.raises(InputError, match="group has 1 ranks"):
        convert(stock, mp_size=2, group=alone)


def check_decoder(rank):
    def run(qkv, heads, mp_size):
        config = InferenceConfig(dtype=torch.float32, mp_size=mp_size, max_out_tokens=8)
        op = SoftmaxContextOp(config, workspace=WorkspaceOp(config, private=True))
        return op(qkv.flatten(2), None, heads, -1, 0.5, True, 0, 1, alibi)[0]

    qkv, alibi = torch.randn(3, 5, 3, 4, 8), torch.randn(3 * 4, 1, 5)
    assert_near(run(qkv.chunk(2, 3)[rank], 2, 2), run(qkv, 4, 1).chunk(2, 2)[rank])


def main(rank, store):
    opbuild.set_accelerator("cpu")
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, 2),
        rank=rank,
        world_size=2,
        timeout=timedelta(minutes=5),
    )
    singles = [dist.new_group([index]) for index in range(2)]
    check_layer(dist.new_group([0, 1]), singles[rank])
    check_decoder(rank)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_with_half_the_heads_each_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tests.models.inference.test_ranks",
                str(rank),
                tmp_path / "store",
            ],
            cwd=ROOT,
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
