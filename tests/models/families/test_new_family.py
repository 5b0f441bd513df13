"""A family is one file and one entry in a list."""

import copy

import torch
from torch.testing import assert_close

import opbuild
from opbuild.models import families
from tests.models.families import toy


def test_a_registered_family_is_fused_graphed_reported_and_restored(graph_device, request):
    stock, x = toy.Toy().to(graph_device), torch.randn(2, 3, 32, device=graph_device)
    assert opbuild.optimization_report(opbuild.optimize(stock)).replaced == {}
    families.FAMILIES.append(toy.FAMILY)
    request.addfinalizer(families.FAMILIES.pop)

    ours = opbuild.optimize(copy.deepcopy(stock))
    for _ in range(3):
        assert_close(ours(x), stock(x), rtol=1e-4, atol=1e-4)
    report = opbuild.optimization_report(ours)
    assert report.replaced == {"Toy.layers.0": "toy layer", "Toy.layers.1": "toy layer"}
    assert report.left == {}
    assert report.graphs["Toy"].replays == 1
    assert torch.equal(opbuild.restore(ours)(x), stock(x))
