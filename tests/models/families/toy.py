"""A library's model, and its family as CONTRIBUTING.md has one written."""

from torch import nn

from opbuild.models.families.family import Block, Family, Model
from opbuild.models.fused import layers


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.proj = nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, x):
        return x + self.proj(self.norm(x))


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(2))

    def forward(self, x):
        for each in self.layers:
            x = each(x)
        return x


def layer(block, x):
    return layers.linear(block.proj, layers.layer_norm(block.norm, x), residual=x)


FAMILY = Family(
    models={f"{__name__}.Toy": Model()},
    blocks={
        f"{__name__}.Toy": Block(),
        f"{__name__}.Layer": Block("toy layer", layer, children="norm proj"),
    },
)
