"""What the front refuses, and how it meets torch's tracers."""

import pytest
import torch

import opbuild
from opbuild.errors import InputError, UnsupportedError

IMAGE, ROWS, KERNEL = torch.ones(2, 8, 4, 4), torch.ones(3, 8), torch.ones(6, 8, 3, 3)

FAULTS = {
    "must be a tensor": lambda op: op.layer_norm([1.0]),
    "float16, bfloat16 or float32": lambda op: op.geglu(ROWS.double()),
    "sparse": lambda op: op.layer_norm(ROWS.to_sparse()),
    r"\[batch, channels, height, width\]": lambda op: op.group_norm(ROWS, 2),
    "3 groups do not divide 8": lambda op: op.group_norm(IMAGE, 3),
    "groups must be a positive integer": lambda op: op.group_norm(IMAGE, 0),
    r"weight must be \[8\]": lambda op: op.group_norm(IMAGE, 2, torch.ones(7)),
    r"shift must be \[2, 8\]": lambda op: op.group_norm(IMAGE, 2, shift=ROWS),
    r"skip must be \[2, any, 4, 4\]": lambda op: op.group_norm(IMAGE, 2, skip=KERNEL),
    "bias is torch.float16": lambda op: op.layer_norm(ROWS, None, torch.ones(8).half()),
    "on meta": lambda op: op.layer_norm(ROWS, torch.ones(8, device="meta")),
    "eps must be": lambda op: op.layer_norm(ROWS, eps=float("nan")),
    r"residual must be \[3, 8\]": lambda op: op.add_layer_norm(ROWS, ROWS[:1]),
    "even width": lambda op: op.geglu(ROWS[:, 1:]),
    "must be one of": lambda op: op.activation(ROWS, "relu"),
    r"bias must be \[8\]": lambda op: op.bias_add(IMAGE, torch.ones(4)),
    r"size must be \(height, width\)": lambda op: op.upsample_nearest(IMAGE, 8),
    "each size": lambda op: op.upsample_nearest(IMAGE, (4, 0)),
    "width must be even": lambda op: op.timestep_embedding(torch.ones(2), 7),
    r"weight must be \[any, 8\]": lambda op: op.linear(ROWS, ROWS.T),
    "activation or a residual": lambda op: op.linear(
        ROWS, torch.eye(8), activation="silu", residual=ROWS
    ),
    "2 weights came with 1": lambda op: op.linears(ROWS, [ROWS, ROWS], [None]),
    "does not fit into": lambda op: op.conv2d(IMAGE[:, :, :2], KERNEL),
    "padding must be": lambda op: op.conv2d(IMAGE, KERNEL, padding="same"),
    r"residual must be \[2, 6, 2, 2\]": lambda op: op.conv2d(IMAGE, KERNEL, residual=IMAGE),
    r"shortcut.weight must be \[6, 8, 1, 1\]": lambda op: op.conv2d(
        IMAGE, KERNEL, padding=1, shortcut=op.Shortcut(IMAGE, KERNEL)
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises(InputError, match=message):
        FAULTS[message](opbuild.load_op("spatial_inference", device="cpu"))


def chain(op, x, weight, vector):
    """Calls every method."""
    x = op.group_norm(x, 4, vector, vector, shift=vector[None], silu=True)
    x = op.conv2d(x, weight, vector, padding=1, shortcut=op.Shortcut(x, weight[:, :, :1, :1]))
    x = op.conv2d(op.upsample_nearest(op.bias_add(x, vector, x)), weight, stride=2, padding=(0, 1))
    tokens, matrix = x.flatten(2).transpose(1, 2), weight[:, :, 1, 1]
    total, normed = op.add_layer_norm(*op.linears(tokens, [matrix, matrix], [vector, None]))
    gated = op.linear(op.layer_norm(total), matrix, activation="geglu") + op.geglu(normed)
    return gated + op.timestep_embedding(vector[:1], 16).to(x.dtype)


@pytest.fixture
def inputs(device):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 32, 5, 6), (32, 32, 3, 3), (32,)
    return [
        torch.randn(shape, generator=generator).to(device, torch.float16) / 4 for shape in shapes
    ]


def test_every_method_traces_in_one_graph_with_true_strides(op, inputs):
    def checked(graph, example_inputs):
        class Checker(torch.fx.Interpreter):
            def run_node(self, node):
                real, fake = super().run_node(node), node.meta.get("example_value")
                if isinstance(real, torch.Tensor) and "opbuild" in str(node.target):
                    assert (real.shape, real.stride()) == (fake.shape, fake.stride()), node
                return real

        return Checker(graph).run

    torch.compiler.reset()
    traced = torch.compile(chain, backend=checked, fullgraph=True, dynamic=False)
    torch.testing.assert_close(traced(op, *inputs), chain(op, *inputs), rtol=2e-2, atol=2e-2)


def test_one_graph_serves_every_batch_and_image_size(op, inputs):
    graphs, (x, *layer) = [], inputs

    def counted(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    traced = torch.compile(lambda x: chain(op, x, *layer), backend=counted, fullgraph=True)
    for axis in (0, 2, 3):
        torch._dynamo.mark_dynamic(x, axis)
    for image in (x, x.repeat(2, 1, 2, 3)):
        torch.testing.assert_close(traced(image), chain(op, image, *layer), rtol=2e-2, atol=2e-2)
    assert len(graphs) == 1


def test_backward_says_that_the_op_is_for_inference(op, inputs):
    out = op.group_norm(inputs[0].requires_grad_(), 4)
    with pytest.raises(UnsupportedError, match="inference only"):
        out.sum().backward()


def test_autocast_changes_nothing(op, device, inputs):
    with torch.autocast(device, torch.bfloat16):
        out = chain(op, *inputs)
    assert torch.equal(out, chain(op, *inputs))


def test_an_empty_batch_gives_an_empty_result(op, inputs):
    assert chain(op, inputs[0][:0], *inputs[1:]).shape == (0, 30, 16)


def test_tensors_that_start_off_a_16_byte_boundary_give_the_same_result(op, inputs):
    def moved(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    torch.testing.assert_close(chain(op, *map(moved, inputs)), chain(op, *inputs))
