"""A fused transformer notices what is done to it, and to the library's code."""

import copy
import pickle
from functools import partial

import pytest
import torch
from diffusers.models import normalization
from diffusers.models.attention import JointTransformerBlock
from diffusers.models.transformers import transformer_flux as flux
from diffusers.models.transformers import transformer_qwenimage as qwen
from diffusers.models.transformers import transformer_wan as wan
from peft.tuners import lora
from torch.nn.attention import SDPBackend, sdpa_kernel

import opbuild
from opbuild.errors import ToolchainError
from opbuild.models.families.dit import step
from opbuild.models.fused import fuse, library_code, ops
from tests.models.families.dit.models import FAMILIES, SAMPLES, add_lora, caller
from tests.models.families.test_results import error, noise

pytestmark = pytest.mark.usefixtures("inference")


def twins(name, device="cpu", head=16):
    make, call = SAMPLES[name]
    stock, ours = (make(head).to(device) for _ in range(2))
    return stock, ours, call, fuse(ours)


@pytest.mark.parametrize("name", ["flux", "sd3", "wan", "qwen editing"])
def test_a_hook_on_any_module_sees_and_keeps_what_it_does_in_a_stock_model(name):
    stock, ours, call, _ = twins(name)
    paths = [path for path, _ in stock.named_modules() if "blocks.0" in path]

    def watch(model, path, seen):
        def hook(module, args, out):
            seen.append(out[-1] if isinstance(out, tuple) else out)

        return model.get_submodule(path).register_forward_hook(hook)

    expected = {path: [] for path in paths}
    for path in paths:
        watch(stock, path, expected[path])
    result = call(stock)
    for path in paths:
        seen = []
        with watch(ours, path, seen):
            assert error(call(ours), result) < 2e-5, path
        torch.testing.assert_close(seen, expected[path], rtol=1e-3, atol=1e-4, msg=path)


def negate(weight, *_):
    weight.neg_()


def test_a_steps_modulations_run_together_unless_other_code_could_change_a_weight(
    device, monkeypatch
):
    stock, ours, call, _ = twins("flux", device)
    op, counts = ops.transformer_op(ours.proj_out.weight), []
    modulations = op.modulations
    monkeypatch.setattr(
        op, "modulations", lambda x, w, b: counts.append(len(w)) or modulations(x, w, b)
    )
    before = call(ours)
    # The first block's two, and then those of both single blocks and no more.
    assert counts == [2, 2]
    assert step._current.get() is None
    for model in (stock, ours):
        first, second = model.single_transformer_blocks
        first.proj_out.register_forward_hook(partial(negate, second.norm.linear.weight))
    assert error(call(ours), expected := call(stock)) < 2e-5 < error(before, expected)


def test_the_joint_sequence_is_concatenated_only_between_the_two_kinds_of_block(monkeypatch):
    _, ours, call, _ = twins("flux")
    cat, shapes = torch.cat, []

    def noting(tensors, *args, **kwargs):
        shapes.append((result := cat(tensors, *args, **kwargs)).shape[:2])
        return result

    monkeypatch.setattr(torch, "cat", noting)
    call(ours)
    assert shapes.count((2, 21)) == 1


def test_rotary_tables_that_turn_the_halves_of_a_pair_differently_are_honoured(device):
    stock, ours, call, _ = twins("flux", device)
    tables = noise(2, 21, 16).to(device).unbind()
    for model in (stock, ours):
        model.pos_embed.register_forward_hook(lambda *_: tables)
    assert error(call(ours), call(stock)) < 2e-5


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_other_kinds_of_lora_run_their_own_code(device, options):
    stock, ours, call, _ = twins("flux", device)
    before = call(ours)
    for model in (stock, ours):
        add_lora(model, **options)
        for name, weight in model.named_parameters():
            weight.mul_(2 if "magnitude" in name else 1)
    assert error(call(ours), call(stock)) < 2e-5 < error(before, call(stock))


def test_a_plain_lora_is_computed_without_a_call_of_its_layer(device, monkeypatch):
    stock, ours, call, _ = twins("wan with a LoRA", device)
    if not library_code.code_of(lora.Linear).is_checked:
        pytest.skip("this peft is newer than fused/checked.py: run check_release")
    expected = call(stock)
    monkeypatch.setattr(lora.Linear, "__call__", None)
    assert error(call(ours), expected) < 2e-5


@pytest.mark.parametrize("family", ["sd3", "qwen"])
def test_the_kernel_of_torchs_that_the_user_chose_runs(device, family, stock_calls):
    stock, ours, call, _ = twins(family, device)
    with torch.inference_mode(), sdpa_kernel(SDPBackend.MATH), stock_calls(ours) as calls:
        out = call(ours)
    assert calls == {"attention"}
    assert error(out, call(stock)) < 2e-5


@pytest.mark.parametrize("family", ["flux", "sd3", "qwen"])
def test_a_processor_of_the_users_gets_its_arguments_inside_a_fused_block(device, family):
    stock, ours, call, fusion = twins(family, device)
    library = next(iter(stock.attn_processors.values()))

    class Processor:
        def __call__(self, attn, x, *args, gain, image_rotary_emb=None, **kwargs):
            kwargs |= {"image_rotary_emb": image_rotary_emb} if family == "qwen" else {}
            return library(attn, gain * x, *args, **kwargs)

    keyword = "attention_kwargs" if family == "qwen" else "joint_attention_kwargs"
    before, call = call(ours), caller(family, **{keyword: {"gain": 2.0}})
    for model in (stock, ours):
        model.set_attn_processor(Processor())
    assert error(call(ours), call(stock)) < 2e-5 < error(before, call(stock))
    assert fusion.left["transformer_blocks.0.attn"] == "its processor is Processor"
    assert "transformer_blocks.0" in fusion.replaced


def test_without_the_kernels_the_stock_layers_run_and_say_so_once(monkeypatch, caplog):
    def refuse(name, device):
        raise ToolchainError(f"no compiler for {name}")

    monkeypatch.setattr(ops, "load_op", refuse)
    for name in ("_op", "_attention"):
        monkeypatch.setattr(ops, name, ops.cache(getattr(ops, name).__wrapped__))
    for family in FAMILIES:
        stock, ours, call, _ = twins(family)
        assert error(call(ours), call(stock)) < 2e-5
    assert caplog.text.count("no compiler for diffusion_transformer") == 1


RELEASES = {
    "block": ("sd3", JointTransformerBlock, "forward", ("(1 + scale_mlp", "(2 + scale_mlp")),
    "processor": ("flux", flux.FluxAttnProcessor, "__call__", ("attn.norm_k(key)", "key")),
    "helper": ("qwen", qwen, "apply_rotary_emb_qwen", ("x_rotated * freqs", "x_rotated / freqs")),
    "swapped tables": (
        "wan",
        wan.WanAttnProcessor,
        "__call__",
        ("*rotary_emb", "*rotary_emb[::-1]"),
    ),
    "adaptive norm": ("flux", normalization.AdaLayerNormZero, "forward", ("(1 + ", "(2 + ")),
    "norm": ("qwen", normalization.RMSNorm, "forward", ("variance + ", "2 * variance + ")),
    "lora": ("flux with a LoRA", lora.Linear, "forward", ("* scaling", "/ scaling")),
}


@pytest.mark.parametrize("name", RELEASES)
def test_a_release_that_changes_the_result_takes_effect(device, name, release):
    sample, owner, function, change = RELEASES[name]
    stock, ours, call, _ = twins(sample, device)
    before = call(ours)
    release(owner, function, change)
    assert error(call(ours), call(stock)) < 2e-5 < error(before, call(stock))


@pytest.mark.parametrize("name", ["flux", "sd3", "wan", "qwen editing"])
def test_unchecked_blocks_pass_their_trial_in_bf16(device, name, monkeypatch, stock_calls):
    monkeypatch.setattr(library_code, "_codes", {})
    monkeypatch.setattr(library_code, "_CHECKED", ())
    stock, ours, call, fusion = twins(name, device, head=128)
    expected = call(stock.bfloat16())
    assert error(call(ours.bfloat16()), expected) < 3e-2
    assert fusion.left == {}
    with stock_calls(ours) as calls:
        call(ours)
    assert "attention" not in calls


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_those_of_the_stock_model(family):
    stock, ours, call, _ = twins(family)
    gradients = []
    for model in (stock, ours):
        model.requires_grad_(False)
        weight = next(w for name, w in model.named_parameters() if name.endswith("to_k.weight"))
        with torch.enable_grad():
            weight.requires_grad_()
            gradients += torch.autograd.grad(call(model).square().sum(), weight)
    assert error(*gradients) < 1e-4


def test_copies_and_pickles_stay_fused(stock_calls):
    stock, ours, call, _ = twins("flux")
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with stock_calls(twin) as calls:
            out = call(twin)
        assert error(out, call(stock)) < 2e-5
        assert not calls


def test_torch_compile_traces_a_whole_optimized_model():
    make, call = SAMPLES["flux"]
    ours = opbuild.optimize(make())
    ours.compile(fullgraph=True, backend="eager")
    assert error(call(ours), call(make())) < 2e-5


def test_compiling_the_repeated_blocks_traces_each_kind_once():
    make, call = SAMPLES["wan"]
    ours, traced = opbuild.optimize(make()), []
    torch.compiler.reset()
    ours.compile_repeated_blocks(fullgraph=True, backend=lambda g, _: traced.append(g) or g)
    assert error(call(ours), call(make())) < 2e-5
    assert len(traced) == 1


@pytest.mark.parametrize("family", ["flux", "sd3", "wan"])
def test_only_calls_with_small_hidden_states_are_graphed(graph_device, family, monkeypatch):
    make, call = SAMPLES[family]
    ours = opbuild.optimize(make().to(graph_device))
    # Two samples of 16 tokens, each 32 wide.
    for limit, graphs in [(2 * 16 * 32 - 1, 0), (2 * 16 * 32, 1)]:
        monkeypatch.setattr(step, "_MAX_GRAPHED", limit)
        for _ in range(2):
            call(ours)
        (stats,) = opbuild.optimization_report(ours).graphs.values()
        assert (stats.graphs, stats.reasons) == (graphs, ())


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["flux", "sd3", "wan"])
def test_a_call_never_waits_for_the_device(family):
    make, call = SAMPLES[family]
    model = opbuild.optimize(make(head=128).to("cuda", torch.bfloat16))
    given = {}
    with model.register_forward_pre_hook(
        lambda _, a, kwargs: given.update(kwargs), with_kwargs=True
    ):
        call(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = model.forward(**given)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()
