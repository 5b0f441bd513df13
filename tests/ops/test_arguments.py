"""What holds for every tensor of every built-in op."""

import pickle
import subprocess
import sys

import pytest
import torch

import opbuild
from opbuild.errors import InputError
from tests import ROOT
from tests.ops.inference.helpers import small_cache, tokens


def cache_on(device):
    return small_cache(opbuild.load_op("workspace"), device, dtype=torch.float16)


IMAGE, ROWS, KERNEL, VECTOR = (2, 32, 4, 4), (3, 32), (32, 32, 1, 1), (32,)

# The op, a call, and the shapes of its tensors: float16 unless a dtype comes first.
CALLS = {
    "attention": ("attention", lambda op, *t: op.attention(*t), [(1, 2, 16, 64)] * 3 + [(16, 16)]),
    "append": (
        "workspace",
        lambda op, *t: small_cache(op, t[0].device, dtype=torch.float16).append(0, *t),
        [(2, 2, 1, 8), (2, 2, 1, 8), (torch.int32, 1)],
    ),
    "rotate_append": (
        "inference",
        lambda op, qkv, end, at: op.rotate_append(
            qkv, cache_on(qkv.device), 0, end=end, positions=at, rotary_dim=8
        ),
        [(2, 1, 48), (torch.int32, 1), (torch.int32, 2, 1)],
    ),
    "quantised": (
        "inference",
        lambda op, *t: op.linear(*t),
        [ROWS, (torch.int8, 32, 32), VECTOR, VECTOR],
    ),
    "split_heads": ("inference", lambda op, *t: op.split_heads(*t, 1), [(2, 3, 8)] * 3),
    "group_norm": (
        "spatial_inference",
        lambda op, x, w, b, skip, added, shift: op.group_norm(
            x, 2, w, b, skip=skip, input_bias=added, shift=shift
        ),
        [(2, 16, 4, 4), VECTOR, VECTOR, (2, 16, 4, 4), VECTOR, (2, 32)],
    ),
    "layer_norm": ("spatial_inference", lambda op, *t: op.layer_norm(*t), [ROWS, VECTOR, VECTOR]),
    "add_layer_norm": (
        "spatial_inference",
        lambda op, *t: op.add_layer_norm(*t),
        [ROWS, ROWS, VECTOR, VECTOR],
    ),
    "geglu": ("spatial_inference", lambda op, x: op.geglu(x), [ROWS]),
    "bias_add": ("spatial_inference", lambda op, *t: op.bias_add(*t), [IMAGE, VECTOR] * 2),
    "upsample": ("spatial_inference", lambda op, x: op.upsample_nearest(x, (4, 4)), [IMAGE]),
    "timesteps": ("spatial_inference", lambda op, t: op.timestep_embedding(t, 8), [VECTOR]),
    "linear": (
        "spatial_inference",
        lambda op, x, w, b, residual: op.linear(x, w, b, residual=residual),
        [ROWS, (32, 32), VECTOR, ROWS],
    ),
    "linears": (
        "spatial_inference",
        lambda op, x, v, w, b: op.linears(x, [v, w], [None, b]),
        [ROWS, (32, 32), (32, 32), VECTOR],
    ),
    "conv2d": (
        "spatial_inference",
        lambda op, x, w, b, residual: op.conv2d(x, w, b, residual=residual),
        [IMAGE, KERNEL, VECTOR, IMAGE],
    ),
    "shortcut": (
        "spatial_inference",
        lambda op, x, w, *second: op.conv2d(x, w, shortcut=op.Shortcut(*second)),
        [IMAGE, KERNEL, IMAGE, (32, 64, 1, 1), VECTOR, IMAGE],
    ),
}


def tensor_of(shape, device):
    if isinstance(shape[0], torch.dtype):
        return torch.ones(shape[1:], dtype=shape[0], device=device)
    return torch.randn(shape, device=device).half()


@pytest.fixture(params=CALLS)
def case(request, device, portable):
    name, call, shapes = CALLS[request.param]
    op = opbuild.load_op(name, portable=portable)
    return lambda *tensors: call(op, *tensors), [tensor_of(shape, device) for shape in shapes]


@pytest.fixture(params=[False, True], ids=["native", "portable"])
def portable(request):
    return request.param


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_tensor_whose_storage_was_freed_or_shrunk_is_refused(case, share):
    call, tensors = case
    call(*tensors)
    for index, tensor in enumerate(tensors):
        freed = tensor.clone()
        freed.untyped_storage().resize_(int(share * tensor.nbytes))
        with pytest.raises(InputError, match="freed or shrunk"):
            call(*tensors[:index], freed, *tensors[index + 1 :])


def test_no_input_is_changed_by_a_call_or_by_a_write_to_its_results(case):
    call, tensors = case
    before = [tensor.clone() for tensor in tensors]
    results = call(*tensors)
    for result in [results] if isinstance(results, torch.Tensor) else results:
        result.fill_(77)
    assert all(map(torch.equal, tensors, before))


def test_a_module_with_ops_and_a_cache_unpickles_in_a_fresh_process(device):
    module, first = torch.nn.Module(), tokens(3, device)
    for name in ("attention", "inference", "spatial_inference", "workspace"):
        setattr(module, name, opbuild.load_op(name))
    module.cache, module.first = small_cache(module.workspace, device), first
    module.cache.append(0, *first)
    module.expected = module.spatial_inference.layer_norm(
        module.attention.attention(first[0], *first)
    )
    program = """
import pickle, sys, torch
m = pickle.load(sys.stdin.buffer)
q = m.first[0]
_, k, v = m.inference.rotate_append(q.new_ones(2, 1, 48), m.cache, 0)
out = m.spatial_inference.layer_norm(m.attention.attention(q, k[:, :, :3], v[:, :, :3]))
torch.testing.assert_close(out, m.expected)
assert k.size(2) == 4 and m.workspace.nbytes() > 0
"""
    subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(module), cwd=ROOT, check=True
    )
