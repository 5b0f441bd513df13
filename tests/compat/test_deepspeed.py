"""DeepSpeed's own builders and accelerators, on our base classes.

Each function that imports deepspeed runs in a process of its own.
"""

import ast
import importlib
import inspect
import os
import pkgutil
import sys
import tempfile
from unittest import mock

import pytest
import torch

import opbuild
from opbuild import compat
from opbuild.jit import targets
from tests.compat import peer

CPU = "deepspeed.accelerator.cpu_accelerator:CPU_Accelerator"
VENDOR_MODULES = ("habana_frameworks.torch.hpu", "habana_frameworks.torch")


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    return peer.Swapped(tmp_path_factory.mktemp("swapped"))


def methods_of(file, name):
    tree = ast.parse((peer.installed() / "deepspeed" / file).read_text())
    (kind,) = (node for node in tree.body if getattr(node, "name", "") == name)
    return {node.name: node for node in kind.body if isinstance(node, ast.FunctionDef)}


def lacking(ours, methods):
    """The methods that `ours` does not have, or that do not take DeepSpeed's arguments."""
    found = []
    for name, node in methods.items():
        names = [argument.arg for argument in node.args.args if argument.arg != "self"]
        try:
            if isinstance(inspect.getattr_static(ours, name), property):
                continue
            signature = inspect.signature(getattr(ours, name))
            named = dict.fromkeys(argument.arg for argument in node.args.kwonlyargs)
            signature.bind(*names, **named)
            signature.bind(**dict.fromkeys(names), **named)
            signature.bind(*names[: len(names) - len(node.args.defaults)], **named)
        except (AttributeError, TypeError):
            found.append(name)
    return found


@pytest.mark.parametrize("base", ["OpBuilder", "CUDAOpBuilder"])
def test_every_builder_member_in_use_exists_with_its_arguments(base):
    methods = methods_of("ops/op_builder/builder.py", base)
    # Only its own base class calls these, to drive hipcc.
    own = ("_", "rocm_", "get_rocm_")
    used = {name: node for name, node in methods.items() if not name.startswith(own)}
    assert len(used) > 10
    assert lacking(getattr(compat, base)("op"), used) == []
    assert lacking(object(), used) == list(used)


@pytest.mark.parametrize(
    ("file", "base"),
    [("abstract_accelerator", "DeepSpeedAccelerator"), ("cuda_accelerator", "CUDA_Accelerator")],
)
def test_every_accelerator_member_exists_with_its_arguments(file, base):
    methods = methods_of(f"accelerator/{file}.py", base)
    used = {n: node for n, node in methods.items() if n[0] != "_" or n.startswith("_torch")}
    assert len(used) > 50
    assert lacking(getattr(compat, base)(), used) == []


def every_builder():
    package = importlib.import_module("deepspeed.ops.op_builder")
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if found.name != f"{package.__name__}.builder":
            for name, kind in vars(importlib.import_module(found.name)).items():
                is_builder = name.endswith("Builder") and hasattr(kind, "NAME") and kind.NAME
                if is_builder and kind.__module__ == found.name:
                    yield kind


def ask_every_builder():
    import deepspeed  # noqa: F401

    # Ascend's builders cannot be made without its SDK.
    os.environ["ASCEND_HOME_PATH"] = tempfile.mkdtemp(dir=".")
    ascend = importlib.import_module("deepspeed.ops.op_builder.npu.builder")
    ascend.torch_npu = mock.Mock(__file__="torch_npu/__init__.py")
    kinds = list(every_builder())
    assert len(kinds) > 80
    assert all(issubclass(kind, compat.OpBuilder) for kind in kinds)
    answers = {}
    for gpus in (targets.visible_gpus(), [], [(7, 5)], [(9, 0)]):
        with mock.patch.object(targets, "visible_gpus", lambda gpus=gpus: gpus):
            given = {f"{k.__module__}.{k.__name__}": k().is_compatible() for k in kinds}
        assert all(isinstance(answer, bool) for answer in given.values())
        answers[tuple(gpus)] = given["deepspeed.ops.op_builder.fp_quantizer.FPQuantizerBuilder"]
    assert (answers[()], answers[(7, 5),], answers[(9, 0),]) == (True, False, True)


def accept_every_accelerator():
    import deepspeed.accelerator as package

    for name in VENDOR_MODULES:
        sys.modules[name] = sys.modules[name.partition(".")[0]] = mock.Mock()
    for name in package.real_accelerator.SUPPORTED_ACCELERATOR_LIST:
        module = importlib.import_module(f"{package.__name__}.{name}_accelerator")
        opbuild.set_accelerator(getattr(module, f"{name.upper()}_Accelerator")())
        made = opbuild.get_accelerator()
        assert (made.name, made.device_type) == (name, "cuda" if name == "klxpu" else name)
        if name in ("cpu", "cuda", "xpu", "mps", "mlu", "sdaa"):
            portable = made.get_op_builder("spatial_inference")
            assert portable.__module__ == "opbuild.builders.portable.spatial_inference"
            assert made.get_op_builder("SpatialInferenceBuilder") is not portable
            assert made.get_op_builder("fused_adam") is made.get_op_builder("FusedAdamBuilder")
            assert made.build_extension() is opbuild.cpp_extension.BuildExtension


def both():
    ask_every_builder()
    accept_every_accelerator()


def test_every_builder_can_be_asked_and_every_accelerator_chosen(deepspeed):
    deepspeed.call(both)


def check_the_cpu_accelerator():
    from opbuild.testing import run_checks

    op = opbuild.get_accelerator().create_op_builder("AttentionBuilder").load()
    q, k, v = torch.randn(3, 2, 4, 33, 16)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(op.attention(q, k, v), wanted)
    results = run_checks()
    print(*results, sep="\n")
    faults = {result.member for result in results if result.status == "failed"}
    # Its own: docs/migrating.md says what each does wrong.
    assert faults <= {"device", "is_fp16_supported", "set_rng_state", "is_pinned"}
    status = {result.check: result.status for result in results}
    assert {status[name] for name in status if name.startswith(("streams", "graphs"))} == {
        "skipped"
    }
    assert {status[name] for name in status if name.startswith(("ops", "builders"))} == {"passed"}


def test_its_cpu_accelerator_runs_our_ops_and_passes_the_kit(deepspeed):
    deepspeed.call(check_the_cpu_accelerator, OPBUILD_ACCELERATOR=CPU, DS_ACCELERATOR="cpu")


def expect_adamw(optimizer, device):
    torch.manual_seed(0)
    theirs = torch.nn.Parameter(torch.randn(1003, device=device))
    stock = torch.nn.Parameter(theirs.detach().clone())
    options = {"lr": 0.01, "weight_decay": 0.1}
    steps = optimizer([theirs], **options), torch.optim.AdamW([stock], **options)
    for _ in range(5):
        theirs.grad = torch.randn_like(theirs)
        stock.grad = theirs.grad.clone()
        for each in steps:
            each.step()
    torch.testing.assert_close(theirs, stock)


def built_by_us(op):
    assert op.__file__.startswith(os.environ["OPBUILD_CACHE_DIR"])
    return op


def cpu_adam():
    from deepspeed.ops.adam import DeepSpeedCPUAdam
    from deepspeed.ops.op_builder import CPUAdamBuilder

    # Optimising its templates takes minutes.
    own = CPUAdamBuilder.cxx_args
    CPUAdamBuilder.cxx_args = lambda self: [*own(self), "-O0"]
    built_by_us(CPUAdamBuilder().load())
    expect_adamw(DeepSpeedCPUAdam, "cpu")


def fused_adam():
    from deepspeed.ops.adam import FusedAdam
    from deepspeed.ops.op_builder import FusedAdamBuilder

    built_by_us(FusedAdamBuilder().load())
    expect_adamw(FusedAdam, "cuda")


def quantizer():
    from deepspeed.ops.op_builder import QuantizerBuilder

    op = built_by_us(QuantizerBuilder().load())
    x = torch.randn(16, 1024, device="cuda", dtype=torch.half)
    quantized, steps = op.quantize(x, 16, 8, op.Symmetric)
    largest = x.float().abs().amax(1, keepdim=True)
    wanted = (x.float() * 128 / largest).round().clamp(-128, 127)
    torch.testing.assert_close(quantized.float(), wanted, atol=1, rtol=0)
    back = op.dequantize(quantized, steps, 16, 8, op.Symmetric)
    assert ((back - x).abs() <= 1.1 * largest / 128).all()


def fused_lion():
    from deepspeed.ops.lion import FusedLion
    from deepspeed.ops.op_builder import FusedLionBuilder

    built_by_us(FusedLionBuilder().load())
    weight = torch.nn.Parameter(torch.randn(1003, device="cuda"))
    wanted, momentum = weight.detach().clone(), torch.zeros_like(weight)
    lion = FusedLion([weight], lr=0.01, betas=(0.9, 0.99), weight_decay=0.1)
    for _ in range(5):
        weight.grad = torch.randn_like(weight)
        lion.step()
        wanted = wanted * (1 - 0.01 * 0.1) - 0.01 * momentum.lerp(weight.grad, 0.1).sign()
        momentum.lerp_(weight.grad, 0.01)
    torch.testing.assert_close(weight.detach(), wanted)


@pytest.mark.parametrize(
    "op",
    [
        cpu_adam,
        *(pytest.param(f, marks=pytest.mark.gpu) for f in (fused_adam, quantizer, fused_lion)),
    ],
)
def test_its_op_builds_and_gives_the_right_numbers(deepspeed, op):
    deepspeed.call(op)
