"""The fused transformers give the stock result, with every argument that their pipelines pass."""

import copy

import pytest
import torch

import opbuild
from opbuild.models.fused import fuse
from tests.models.families.dit.models import FAMILIES, SAMPLES
from tests.models.families.test_results import error

pytestmark = pytest.mark.usefixtures("inference")


@pytest.mark.parametrize("name", SAMPLES)
def test_a_fused_transformer_gives_the_stock_result(device, name, stock_calls):
    make, call = SAMPLES[name]
    model = make().to(device)
    expected = call(model)
    fusion = fuse(model)
    with stock_calls(model) as calls:
        assert 0 < error(call(model), expected) < 2e-5
    assert not [path for path in fusion.left if "blocks" in path]
    assert calls == ({"LayerNorm"} if name == "sd3 with layer norms" else set())
    fusion.undo()
    assert torch.equal(call(model), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_is_as_close_to_float32_as_stock_is(device, family, dtype, tmp_path):
    make, call = SAMPLES[family]
    model = make(head=64 if family == "sd3" else 128)
    # Loading keeps some of Wan's parameters in fp32.
    model.save_pretrained(tmp_path)
    stock = type(model).from_pretrained(tmp_path, torch_dtype=dtype).to(device)
    exact = call(copy.deepcopy(stock).float())
    ours = opbuild.optimize(copy.deepcopy(stock))
    for _ in range(3):
        assert error(call(ours, dtype=dtype), exact) <= 1.5 * error(call(stock, dtype=dtype), exact)
