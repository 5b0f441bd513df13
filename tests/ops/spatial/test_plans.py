"""Every launch that the planners can ask for is one that the kernels can serve."""

import random

from opbuild.ops.spatial.cuda.norm_plan import plan_norm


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
