"""attn_implementation="opbuild" gives the stock model's results."""

import copy
import inspect
import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import opbuild
from opbuild.errors import UnsupportedError
from opbuild.ops.attention import Attention
from tests import ROOT

PROMPTS = ["The capital of France is", "Hello", "In a hole in the ground there lived a"]
SMALL = {
    "vocab_size": 97, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
    # Large weights make attention sharp, so that a wrong mask moves the logits far.
    "initializer_range": 0.2,
}  # fmt: skip
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 16}


@pytest.fixture(autouse=True)
def _registered():
    opbuild.register_transformers()
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The arguments of every call that reached our op, by name."""
    seen = []

    def record(name):
        method = getattr(Attention, name)

        def recording(*args, **kwargs):
            call = inspect.signature(method).bind(*args, **kwargs)
            call.apply_defaults()
            seen.append(SimpleNamespace(**call.arguments))
            return method(*args, **kwargs)

        monkeypatch.setattr(Attention, name, recording)

    record("attention")
    record("attention_varlen")
    return seen


def pair(kind, device="cpu", auto=AutoModelForCausalLM, **settings):
    """A random model with stock eager attention, and the same one with ours."""
    config = AutoConfig.for_model(kind, **settings)
    torch.manual_seed(0)
    stock = auto.from_config(copy.deepcopy(config), attn_implementation="eager")
    ours = auto.from_config(config, attn_implementation="opbuild")
    ours.load_state_dict(stock.state_dict())
    return stock.to(device).eval(), ours.to(device).eval()


def tokens(device="cpu", padded=True, length=21):
    ids = torch.randint(2, 97, (3, length), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(length) >= torch.tensor([[0], [5], [length - 2]]) * padded
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def assert_same_where_real(ours, stock, batch, tolerance=1e-4):
    real = batch["attention_mask"].bool()
    assert ours.isfinite().all()
    torch.testing.assert_close(ours[real], stock[real], atol=tolerance, rtol=1e-4)


def assert_same_generation(ours, stock, batch, tolerance=1e-4, **options):
    options |= {"max_new_tokens": 8, "do_sample": False}
    got, want = (
        model.generate(**batch, **options, output_logits=True, return_dict_in_generate=True)
        for model in (ours, stock)
    )
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, atol=tolerance, rtol=1e-4)


@pytest.fixture(scope="module")
def distilgpt2():
    opbuild.register_transformers()
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    stock = AutoModelForCausalLM.from_pretrained(name)
    ours = AutoModelForCausalLM.from_pretrained(name, attn_implementation="opbuild")
    return tokenizer, stock, ours


@pytest.mark.parametrize("side", ["left", "right"])
def test_distilgpt2_gives_the_stock_logits_for_a_padded_batch(distilgpt2, calls, side):
    tokenizer, stock, ours = distilgpt2
    batch = tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt")
    assert not batch["attention_mask"].all()
    assert_same_where_real(ours(**batch).logits, stock(**batch).logits, batch)
    assert len(calls) == ours.config.n_layer


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["padded", "alone"])
def test_distilgpt2_generates_the_stock_text(distilgpt2, calls, prompts):
    tokenizer, stock, ours = distilgpt2
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    assert_same_generation(ours, stock, batch, pad_token_id=tokenizer.eos_token_id)
    assert len(calls) == 8 * ours.config.n_layer


def test_vit_gives_the_stock_logits(calls):
    load = transformers.AutoModelForImageClassification.from_pretrained
    name = "google/vit-base-patch16-224"
    coarse = torch.rand(1, 3, 9, 9, generator=torch.Generator().manual_seed(0)) * 2 - 1
    image = torch.nn.functional.interpolate(coarse, 224, mode="bicubic")
    ours = load(name, attn_implementation="opbuild")
    torch.testing.assert_close(ours(image).logits, load(name)(image).logits, atol=1e-4, rtol=1e-4)
    assert len(calls) == ours.config.num_hidden_layers


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_grouped_heads_and_sliding_windows_match(device, calls, kind, padded):
    window = {"sliding_window": 6} if kind == "mistral" else {}
    stock, ours = pair(kind, device, **GROUPED, **window)
    batch = tokens(device, padded)
    assert_same_where_real(ours(**batch).logits, stock(**batch).logits, batch)
    assert_same_generation(ours, stock, batch)
    assert {(call.q.size(1), call.k.size(1)) for call in calls} == {(4, 2)}


def test_an_unpadded_prompt_needs_no_mask(calls):
    pair("llama", **GROUPED)[1](**tokens(padded=False))
    assert [(call.mask, call.causal) for call in calls] == [(None, True)] * 2


@pytest.mark.parametrize("padded", [False, True])
def test_a_static_cache_hides_its_empty_slots(device, padded):
    stock, ours = pair("llama", device, **GROUPED)
    options = {"cache_implementation": "static", "disable_compile": True}
    assert_same_generation(ours, stock, tokens(device, padded), **options)


def test_a_prompt_can_be_continued_by_several_tokens(device):
    stock, ours = pair("llama", device, **GROUPED)
    ids = tokens(device, padded=False)["input_ids"]
    cache = ours(ids[:, :15]).past_key_values
    continued = ours(ids[:, 15:], past_key_values=cache).logits
    torch.testing.assert_close(continued, stock(ids).logits[:, 15:], atol=1e-4, rtol=1e-4)


def test_packed_sequences_do_not_see_each_other():
    stock, ours = pair("llama", **GROUPED)
    ids = tokens(padded=False)["input_ids"][:1]
    positions = torch.cat([torch.arange(9), torch.arange(12)])[None]
    packed = ours(ids, position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(packed[:, 9:], stock(ids[:, 9:]).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padded", [False, True])
def test_an_encoder_sees_both_ways(device, calls, padded):
    stock, ours = pair("bert", device, AutoModel, **SMALL)
    batch = tokens(device, padded)
    assert_same_where_real(ours(**batch)[0], stock(**batch)[0], batch)
    assert calls


@pytest.mark.parametrize("padded", [False, True])
def test_position_biases_and_cross_attention_match(device, padded):
    sizes = {"vocab_size": 97, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
    stock, ours = pair("t5", device, AutoModel, **sizes, num_heads=4)
    batch = tokens(device, padded)
    batch["decoder_input_ids"] = tokens(device, padded=False, length=7)["input_ids"]
    torch.testing.assert_close(ours(**batch)[0], stock(**batch)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_accurate_as_the_stock_model(device, dtype):
    stock, ours = pair("llama", device, **GROUPED)
    batch = tokens(device)
    real = batch["attention_mask"].bool()
    exact = stock(**batch).logits[real]
    theirs, mine = ((m.to(dtype)(**batch).logits[real] - exact).norm() for m in (stock, ours))
    assert mine <= 1.5 * theirs


def test_autocast_works(device):
    stock, ours = pair("llama", device, **GROUPED)
    batch = tokens(device, padded=False)
    exact = stock(**batch).logits
    with torch.autocast(device, torch.bfloat16):
        theirs, mine = ((m(**batch).logits - exact).norm() for m in (stock, ours))
    assert mine <= 1.5 * theirs


def test_a_model_compiles_whole_before_its_first_call(device):
    stock, ours = pair("llama", device, **GROUPED)
    batch, graphs = tokens(device), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    logits = torch.compile(ours, fullgraph=True, backend=backend)(**batch).logits
    assert_same_where_real(logits, stock(**batch).logits, batch)
    assert graphs[0].code.count("torch.ops.opbuild.attention") == 2


@pytest.mark.parametrize("padded", [False, True])
def test_a_model_with_its_own_attention_keeps_its_mask(calls, padded):
    stock, ours = pair("bloom", **SMALL)
    batch = tokens(padded=padded)
    assert_same_where_real(ours(**batch).logits, stock(**batch).logits, batch)
    assert not calls


def test_a_model_with_its_own_attention_is_reported_once(caplog):
    ours = pair("xglm", **SMALL, ffn_dim=32)[1]
    with caplog.at_level(logging.WARNING, "opbuild"):
        ours(**tokens())
        ours(**tokens())
    assert caplog.text.count("XGLMConfig have their own attention code") == 1


def test_a_model_that_sdpa_cannot_serve_matches_when_it_asks_for_nothing_more(calls):
    stock, ours = pair("gemma2", **GROUPED, attn_logit_softcapping=None, sliding_window=6)
    batch = tokens()
    assert_same_where_real(ours(**batch).logits, stock(**batch).logits, batch)
    assert calls


def test_attention_weights_are_refused():
    with pytest.raises(UnsupportedError, match="attention weights"):
        pair("llama", **GROUPED)[1](**tokens(), output_attentions=True)


def test_dropout_applies_in_training_only(calls):
    stock, ours = pair("llama", **GROUPED, attention_dropout=0.5)
    batch = tokens()
    assert_same_where_real(ours(**batch).logits, stock(**batch).logits, batch)
    assert not torch.equal(ours.train()(**batch).logits, ours(**batch).logits)
    assert [call.dropout for call in calls[:4]] == [0, 0, 0.5, 0.5]


DECODERS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 6},
    "gemma2": {**GROUPED, "sliding_window": 6, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**GROUPED, "sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def packed_tokens(device="cpu", cuts=(9, 21, 1)):
    positions = torch.stack([torch.cat([torch.arange(n), torch.arange(21 - n)]) for n in cuts])
    ids = tokens(device, padded=False)["input_ids"]
    return {"input_ids": ids, "position_ids": positions.to(device), "use_cache": False}


def assert_same_training(ours, stock, batch, real=None):
    """The outputs at real positions are the same, and so are the gradients of a loss on them."""
    real = batch.get("attention_mask") if real is None else real
    results = []
    for model in (ours, stock):
        model.zero_grad()
        with torch.enable_grad():
            out = model(**batch)[0]
            out = out if real is None else out[real.bool()]
            out.sin().mean().backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        results.append([out, *gradients])
    largest = max(gradient.norm() for gradient in gradients)
    for got, wanted in zip(*results, strict=True):
        # A key's bias has no gradient but rounding errors.
        assert (got - wanted).norm() <= 2e-4 * wanted.norm() + 1e-6 * largest


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_trains_as_eager_does_without_a_dense_mask(calls, kind):
    stock, ours = pair(kind, **DECODERS[kind])
    for batch in (tokens(padded=False), tokens(), packed_tokens()):
        assert_same_training(ours.train(), stock.train(), batch)
    masks = [getattr(call, "mask", "packed") for call in calls[::2]]
    assert (masks[0], masks[1].shape, masks[2]) == (None, (3, 1, 1, 21), "packed")
    assert {call.window for call in calls[::2]} == {None if kind == "llama" else (5, None)}


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "batch"), [("llama", tokens), ("gemma2", packed_tokens), ("gpt_oss", tokens)]
)
def test_a_decoder_trains_as_eager_does_on_a_gpu(device, kind, batch):
    stock, ours = pair(kind, device, **DECODERS[kind])
    assert_same_training(ours.train(), stock.train(), batch(device))


@pytest.mark.parametrize("batch", [tokens, packed_tokens])
def test_training_under_autocast_is_as_accurate_as_the_stock_model(device, batch):
    stock, ours = pair("gemma2", device, **DECODERS["gemma2"] | {"head_dim": 64})
    batch = batch(device)
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()

    def gradients(model, autocast=True):
        with torch.enable_grad(), torch.autocast(device, torch.bfloat16, autocast):
            loss = model(**batch).logits[real].float().logsumexp(-1).sum()
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])

    exact = gradients(stock, autocast=False)
    assert (gradients(ours) - exact).norm() <= 2 * (gradients(stock) - exact).norm()


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_caps_and_sinks_generate_the_stock_text(device, kind, cache):
    stock, ours = pair(kind, device, **DECODERS[kind])
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_same_generation(ours, stock, tokens(device), **options)
    assert_same_generation(ours, stock, tokens(device), prefill_chunk_size=8, **options)


def test_t5_trains_its_position_biases_and_generates(device):
    sizes = {"vocab_size": 97, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
    auto = transformers.AutoModelForSeq2SeqLM
    stock, ours = pair("t5", device, auto, **sizes, num_heads=4, decoder_start_token_id=0)
    targets = tokens(device, padded=False, length=7)
    batch = tokens(device) | {"decoder_input_ids": targets["input_ids"]}
    assert_same_training(ours, stock, batch, targets["attention_mask"])
    assert_same_generation(ours, stock, tokens(device))


def test_vit_trains(device):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64}
    stock, ours = pair(
        "vit", device, AutoModel, **sizes, intermediate_size=48, initializer_range=0.2
    )
    assert_same_training(ours, stock, {"pixel_values": torch.randn(2, 3, 64, 64, device=device)})


def test_an_encoders_window_reaches_both_ways(calls):
    ids = {f"{name}_token_id": 1 for name in ("cls", "sep", "eos")}
    stock, ours = pair("modernbert", auto=AutoModel, **SMALL | ids, local_attention=8)
    assert_same_training(ours, stock, tokens())
    assert [call.window for call in calls] == [None, (4, 4)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_get_the_rule_too(calls, reentrant):
    stock, ours = pair("gpt2", **SMALL, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(ours.train(), stock, tokens() | {"use_cache": False})
    assert [call.mask.shape for call in calls] == [(3, 1, 1, 21)] * 4


def test_a_collators_bounds_hold_even_with_a_cache():
    stock, ours = pair("mistral", **DECODERS["mistral"])
    rows = [{"input_ids": ids.tolist()} for ids in tokens()["input_ids"][0].split([9, 12])]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    wanted = stock(**collate(rows), use_cache=False).logits
    torch.testing.assert_close(ours(**collate(rows)).logits, wanted, atol=1e-4, rtol=1e-4)


def make_masks(models, batch, **more):
    from transformers.masking_utils import create_sliding_window_causal_mask as create

    rest = (batch.get("attention_mask"), None, batch.get("position_ids"))
    return [create(model.config, torch.zeros(3, 21, 1), *rest, **more) for model in models]


@pytest.mark.parametrize("batch", [tokens, packed_tokens])
def test_other_code_sees_the_dense_mask_and_may_write_to_it(batch):
    models = pair("gemma2", **DECODERS["gemma2"])
    masks = make_masks(models, batch())
    assert type(masks[1]) is not torch.Tensor
    assert torch.equal(*masks)
    outs = []
    for model, mask in zip(models, masks, strict=True):
        mask[:, :, :, :3] = 0  # A prefix that every query sees.
        outs.append(model(batch()["input_ids"], attention_mask=mask).logits)
    torch.testing.assert_close(*outs, atol=1e-4, rtol=1e-4)


def test_a_rule_with_something_laid_over_it_stays_dense():
    models = pair("gemma2", **DECODERS["gemma2"])
    blocks = torch.where(torch.arange(21) < 5, 0, -1).expand(3, -1)
    for more in ({"block_sequence_ids": blocks}, {"or_mask_function": lambda b, h, q, k: k < 2}):
        assert torch.equal(*make_masks(models, packed_tokens(), **more))


@pytest.mark.parametrize(
    ("how", "batch", "dense"),
    [
        ("whole", tokens, False),
        ("whole", packed_tokens, True),
        ("with breaks", packed_tokens, False),
        ("layers", packed_tokens, False),
    ],
)
def test_a_compiled_model_trains(device, monkeypatch, how, batch, dense):
    stock, ours = pair("gemma2", device, **DECODERS["gemma2"])
    torch.compiler.reset()
    for module in ours.model.layers if how == "layers" else [ours]:
        module.compile(fullgraph=how != "with breaks", backend="aot_eager")
    masks, forward = [], Attention._forward

    def recording(self, inputs, lse):
        masks.append(inputs.mask)
        return forward(self, inputs, lse)

    monkeypatch.setattr(Attention, "_forward", recording)
    assert_same_training(ours, stock, batch(device))
    assert [mask is not None and mask.size(2) > 1 for mask in masks] == [dense] * 2


def test_compiled_layers_take_any_packing_without_compiling_again():
    stock, ours = pair("llama", **GROUPED)
    torch.compiler.reset()
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    for cuts in [(9, 12, 7), (5, 21, 2)]:
        assert_same_training(ours, stock, packed_tokens(cuts=cuts))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_training(ours, stock, packed_tokens(cuts=(4, 3, 2)))


def test_a_loaded_model_can_switch_to_ours_and_back(calls):
    model = pair("llama", **GROUPED)[0]
    batch = tokens()
    before = model(**batch).logits
    model.set_attn_implementation("opbuild")
    assert_same_where_real(model(**batch).logits, before, batch)
    model.set_attn_implementation("eager")
    assert torch.equal(model(**batch).logits, before)
    assert len(calls) == 2


def test_without_transformers_the_error_says_what_to_install():
    code = (
        "import sys, opbuild; sys.modules['transformers'] = None; opbuild.register_transformers()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "transformers>=5"' in result.stderr.splitlines()[-1]


def test_a_sharded_model_trains_as_eager_does():
    code = """if True:
        import torch, opbuild
        from opbuild import deepcompile
        from tests.models.test_transformers import DECODERS, packed_tokens, pair, tokens
        opbuild.register_transformers()
        stock, ours = pair("gemma2", **DECODERS["gemma2"] | {"num_hidden_layers": 1})
        ours = deepcompile.fully_shard(ours.train(), backend="eager")
        for batch in (tokens() | {"use_cache": False}, packed_tokens()):
            for model in (stock, ours):
                model(**batch).logits[:, -2:].sin().sum().backward()
        for got, wanted in zip(ours.parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close(got.grad.full_tensor(), wanted.grad, atol=1e-3, rtol=1e-3)
    """
    environment = os.environ | {"OPBUILD_ACCELERATOR": "cpu"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)
