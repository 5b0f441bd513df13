"""What NVRTC makes of the sm_90a kernels. No GPU is needed."""

import re

import pytest

from opbuild.builders.cuda._hopper_attention import HopperAttentionBuilder
from opbuild.ops.attention.hopper.rules import family
from opbuild.ops.attention.hopper.tiling import KEY_MASK, PLAIN, Features
from tests.ops.attention.hopper.sass import disassemble, overwritten_operands

# The widest head of each family: narrower ones take less shared memory, and fewer registers.
WIDEST = (40, 64, 72, 80, 128, 160, 256, 512)
ALL_OPTIONS = Features(dealt=True, packed=True, softcap=True, dropout=True)
VARIANTS = [
    *((t, features) for size in WIDEST for t in family(size) for features in (PLAIN, KEY_MASK)),
    *((family(size)[0], ALL_OPTIONS) for size in (64, 128, 256, 512)),
]


def name_of(variant):
    tiling, features = variant
    return tiling.name + "_masked" * features.key_mask + "_packed" * features.packed


@pytest.mark.parametrize("variant", VARIANTS, ids=name_of)
@pytest.mark.usefixtures("nvrtc")
def test_wgmmas_are_asynchronous_and_operands_stay_in_registers(variant):
    tiling, features = variant
    bf16 = features != PLAIN
    folder = HopperAttentionBuilder().build(**tiling.variant(bf16, features)).parent
    (cubin,) = folder.glob("*.cubin")
    sass = disassemble(cubin)
    assert "code for sm_90a" in sass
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
