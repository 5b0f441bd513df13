"""Every launch that the planners can ask for is one that the kernels can serve."""

import math
import random
import re

from opbuild.ops import op_source
from opbuild.ops.spatial.cuda.norm_plan import plan_norm
from opbuild.ops.spatial.hopper.plan import FEW_LAYERS, TILES, Problem, Tile, candidates, plan


def test_the_planner_and_the_kernel_number_the_tiles_alike():
    source = op_source("spatial/hopper/gemm.cu").read_text()
    cases = re.findall(r"case (\d+): return run<Tile<(\d+), (\d+)(, true)?>>", source)
    found = {int(index): Tile(int(m), int(n), bool(turns)) for index, m, n, turns in cases}
    assert found == dict(enumerate(TILES))


def test_every_gemm_has_a_plan_within_the_limits_of_the_hardware():
    rng = random.Random(0)
    for _ in range(300):
        layers = rng.choice([1, 1, 3, 24])
        problem = Problem(
            *(rng.randint(1, 9), rng.randint(1, 130), rng.randint(1, 700)),
            outputs=32 * layers * rng.randint(1, 40),
            steps=rng.randint(1, 400),
            stride=rng.choice([1, 2]),
            activation=rng.choice([None, "geglu", "gelu"]) if layers == 1 else None,
            upsampled=rng.random() < 0.2,
            layers=layers,
            boundary=0 if layers == 1 else 32 * rng.randint(1, 10),
        )
        processors = rng.choice([16, 114, 132])
        plans = [each for _, each in candidates(problem, processors)]
        assert plan(problem, processors) in plans
        for each in plans:
            tile, box = TILES[each.tile], (each.box_images, each.box_height, each.box_width)
            assert 0 < math.prod(box) <= tile.pixels
            assert max(box[1:]) * problem.stride <= 256
            assert problem.boundary % tile.outputs == 0
            assert layers <= FEW_LAYERS or each.tile < 2
            assert each.splits == 1 or not (problem.activation or problem.upsampled)


def test_a_norm_is_cut_into_whole_groups_and_whole_packs():
    rng = random.Random(0)
    for _ in range(2000):
        groups, size = rng.choice([1, 3, 8, 32, 256]), rng.choice([1, 2, 4, 7, 10, 16, 30, 80, 999])
        channels, element, cluster = groups * size, rng.choice([2, 4]), rng.choice([1, 8])
        head = rng.choice([channels, rng.randint(1, channels)])
        pixels = rng.choice([1, 64, 4096, 10**6])
        cut = plan_norm(rng.randint(1, 64), pixels, channels, head, groups, element, 132, cluster)
        if cut is None:
            assert size > 256
            continue
        pack = 16 // element if cut.wide else 1
        assert groups % cut.slab_groups == 0
        assert cut.slab_groups * size % pack == head % pack == 0
        assert cut.slab_groups * size <= 256 * pack
        assert all((at + pack - 1) // size - at // size <= 1 for at in range(0, 8 * size, pack))
        assert cut.chunks >= 1
        assert cut.two_passes or cut.chunks <= cluster
