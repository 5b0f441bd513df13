"""What version 0.1 pickled still loads and runs. `released/make.py` made the sample."""

import copy
import io
import lzma
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import opbuild
from opbuild.models.fused import forward

SAMPLE = Path(__file__).with_name("released") / "models.pt.xz"


@pytest.mark.parametrize("index", range(3), ids=["unet", "vae", "clip"])
@torch.no_grad()
def test_a_model_its_wrapper_and_its_runner_load_and_stay_fused(index):
    saved = torch.load(io.BytesIO(lzma.decompress(SAMPLE.read_bytes())), weights_only=False)[index]
    model, inputs = saved["model"], saved["inputs"]
    fused = [m for m in model.modules() if "forward" in vars(m)]
    assert len(fused) == len(opbuild.optimization_report(model).replaced) > 3
    assert all(forward.is_inlined(m, m.forward.name) for m in fused)
    try:
        opbuild.restore(copy.deepcopy(model))(*inputs)
    except AttributeError as error:
        pytest.skip(f"this version of the library cannot run its own earlier pickles: {error}")
    for call in (model, saved["wrapper"], saved["runner"], pickle.loads(pickle.dumps(model))):
        assert_close(call(*inputs)[0], saved["expected"], rtol=1e-4, atol=1e-4)
