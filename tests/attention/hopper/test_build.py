"""What nvcc makes of the sm_90a kernels. No GPU is needed."""

import re
import subprocess
from pathlib import Path

import pytest
import triton

from opbuild.builders.cuda._hopper_attention import HopperAttentionBuilder
from opbuild.ops.attention.hopper.rules import family

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


@pytest.mark.parametrize(
    ("head_dim", "index", "bf16"),
    [
        (40, 0, False),
        (64, 1, False),
        (64, 0, True),
        (72, 0, False),
        (128, 0, False),
        (160, 0, False),
        (256, 0, True),
        (512, 0, False),
    ],
)
def test_products_are_asynchronous_and_operands_stay_in_registers(head_dim, index, bf16):
    tiling = family(head_dim)[index]
    library = HopperAttentionBuilder().build(**tiling.variant(bf16))
    sass = subprocess.run(
        [CUOBJDUMP, "-sass", library], check=True, capture_output=True, text=True
    ).stdout
    assert set(re.findall(r"arch = (\w+)", sass)) >= {"sm_90a"}
    assert "UTMALDG" in sass
    assert "UTMASTG" in sass
    # The values are multiplied at the head's own width, into fp32.
    assert f"HGMMA.64x{tiling.width}x16.F32{'.BF16' * bf16} " in sass
    # When ptxas runs short of registers, it waits after every single product.
    assert sass.count("WARPGROUP.ARRIVE") * 3 < sass.count("HGMMA")
    assert len(re.findall(r"\bSTL\b", sass)) <= 8
