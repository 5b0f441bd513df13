import random

from opbuild.ops.divisor import divisor


def test_the_kernels_formula_divides_every_number_below_two_to_the_31():
    draw = random.Random(0)
    for by in (1, 2, 3, 7, 2**16, 2**31 - 1, *(int(2 ** draw.uniform(0, 31)) for _ in range(300))):
        _, multiplier, shift = divisor(by)
        assert multiplier < 2**32
        top = (2**31 - 1) // by * by
        for n in (0, by - 1, by, top - 1, top, 2**31 - 1, draw.randrange(2**31)):
            assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // by
