"""The launches of the sm_90a kernels, on a stand-in for the driver."""

import struct
from dataclasses import replace

import pytest
import torch

from opbuild.builders.cuda._hopper_attention import HopperAttentionBuilder
from opbuild.ops.attention.checks import describe
from opbuild.ops.attention.hopper.rules import family
from opbuild.ops.attention.hopper.tiling import Launch
from opbuild.ops.attention.protocol import Extras
from tests.cuda.fake_driver import recording

pytestmark = pytest.mark.usefixtures("nvrtc")

TILING = family(128)[0]


def launches_of(launch, dtype=torch.bfloat16, mask=None, extras=(), **options):
    q = torch.empty(1, 1000, 4, 128, dtype=dtype).transpose(1, 2)
    problem = replace(describe(q, q, q, mask), device=torch.device("cuda", 0), **options)
    with recording() as launches:
        HopperAttentionBuilder().load().kernel(problem, launch).run(q, q, q, mask, q, *extras)
    return q, launches


def test_twins_are_a_cluster_and_a_plain_call_is_one_launch():
    q, (launch,) = launches_of(Launch(TILING, 5, 12, splits_keys=True, twins=True), torch.float16)
    assert (launch.grid, launch.block) == ((2, 5, 1), (512, 1, 1))
    assert (2, 1, 1) in launch.attributes.values()
    assert struct.unpack_from("<Q", launch.parameters[0]) == (q.data_ptr(),)


def test_a_mask_has_a_table_for_each_row_that_differs():
    mask = torch.ones(1, 4, 1, 1000, dtype=torch.bool)
    for rows, view in ((4, mask), (1, mask[:, :1])):
        _, (table, attention) = launches_of(Launch(TILING, 5, 0), mask=view)
        assert "tabulate_keys" in table.name
        assert table.grid == (rows, 1, 1)
        assert table.parameters[1] in attention.parameters[0]


def test_the_map_of_packed_rows_starts_at_its_tensor():
    offsets = torch.tensor([0, 400, 1000], dtype=torch.int32)
    extras = Extras(seed=offsets[:2], cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    q, (listing, attention) = launches_of(
        Launch(TILING, 5, 0, draws=True), extras=[extras],
        batch=2, packed=(1000, 1000), softcap=30.0, dropout=0.1,
    )  # fmt: skip
    assert "list_tiles" in listing.name
    # The stand-in's map holds the address, and then the sizes.
    address, *sizes = struct.unpack_from("<Q8x5Q", attention.parameters[0])
    assert (address, sizes) == (q.data_ptr(), [128, 2**30, 4, 1001, 2**30 + 1])
