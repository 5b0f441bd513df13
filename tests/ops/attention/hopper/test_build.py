"""What nvcc makes of the sm_90a kernels. No GPU is needed."""

import re

import pytest

from opbuild.builders.cuda._hopper_attention import HopperAttentionBuilder
from opbuild.ops.attention.hopper.rules import family
from tests.ops.attention.hopper.sass import disassemble, overwritten_operands


@pytest.mark.parametrize(
    ("head_dim", "index", "bf16"),
    [
        (40, 0, False),
        (64, 1, False),
        (64, 0, True),
        (80, 1, False),
        (128, 0, False),
        (160, 1, False),
        (256, 0, True),
        (512, 0, False),
    ],
)
@pytest.mark.usefixtures("nvcc")
def test_wgmmas_are_asynchronous_and_operands_stay_in_registers(head_dim, index, bf16):
    tiling = family(head_dim)[index]
    sass = disassemble(HopperAttentionBuilder().build(**tiling.variant(bf16)))
    assert set(re.findall(r"arch = (\w+)", sass)) >= {"sm_90a"}
    assert "UTMALDG" in sass
    assert "UTMASTG" in sass
    # The values are multiplied at the head's own width, into fp32.
    assert f"HGMMA.64x{tiling.width}x16.F32{'.BF16' * bf16} " in sass
    # When ptxas runs short of registers, it waits after every single wgmma.
    assert sass.count("WARPGROUP.ARRIVE") * 3 < sass.count("HGMMA")
    assert len(re.findall(r"\bSTL\b", sass)) <= 8
    assert not overwritten_operands(sass)


@pytest.mark.parametrize(("still_running", "expected"), [(0, set()), (1, {0x30})])
def test_a_write_to_a_running_wgmmas_operand_is_found(still_running, expected):
    sass = f"""
        /*0000*/ HGMMA.64x64x16.F32 R24, gdesc[UR8], RZ, !UPT, gsb0 ;
        /*0010*/ HGMMA.64x64x16.F32 R56, R88, gdesc[UR8].tnspB, R56, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {still_running:#x} ;
        /*0030*/ MUFU.EX2 R90, R24 ;
        /*0040*/ EXIT ;
    """
    assert overwritten_operands(sass) == expected
