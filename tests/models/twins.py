"""A stock pipeline beside a sped-up one, changed in step and compared."""

import torch
from torch.testing import assert_close

import opbuild
from opbuild.models import GraphedClipEncoder, GraphedUNet, GraphedVAE
from tests.models.pipelines import generate, pipeline

TOLERANCE = 1e-3
WRAPPERS = {
    "unet": GraphedUNet,
    "controlnet": GraphedUNet,
    "vae": GraphedVAE,
    "text_encoder": GraphedClipEncoder,
    "text_encoder_2": GraphedClipEncoder,
}


def wrap(pipe):
    for name, wrapper in WRAPPERS.items():
        if hasattr(pipe, name):
            setattr(pipe, name, wrapper(getattr(pipe, name)))
    return pipe


def speed_up(pipe, way):
    return wrap(pipe) if way == "wrappers" else opbuild.optimize(pipe)


def count(pipe, part, what):
    """Sum one of `GraphStats`' counts over a model's runners."""
    model = getattr(pipe, part)
    stats = getattr(model, "graph_stats", None) or opbuild.optimization_report(model).graphs
    return sum(getattr(each, what) for each in stats.values())


class Twins:
    def __init__(self, way, device, family="sd15", task="text", dtype=torch.float32):
        self.stock = pipeline(family, task, device, dtype)
        self.ours = speed_up(pipeline(family, task, device, dtype), way)
        self.tolerance = TOLERANCE if dtype == torch.float32 else 3e-2
        self.last = None

    def __iter__(self):
        return iter((self.stock, self.ours))

    def agree(self, runs=1, replays=("unet",), **options):
        """Compare the images. The named models must have replayed, and no other path is proof."""
        expected = generate(self.stock, **options)
        assert expected.isfinite().all()
        before = {part: count(self.ours, part, "replays") for part in replays}
        for _ in range(runs):
            assert_close(generate(self.ours, **options), expected, rtol=0, atol=self.tolerance)
        for part in replays:
            assert count(self.ours, part, "replays") > before[part], f"{part} did not replay"
        self.last = expected
        return expected

    def differ(self, **options):
        """`agree`, on an image that is not the last one: a change that was missed would show."""
        before = self.last
        after = self.agree(**options)
        assert before.shape != after.shape or (before - after).abs().max() > 4 * self.tolerance
        return after
