"""attn_implementation="opbuild" gives the stock model's results."""

import copy
import logging
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import opbuild
from opbuild.errors import UnsupportedError
from opbuild.ops.attention import Attention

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
    """The arguments of every call that reached our op."""
    seen, attention = [], Attention.attention

    def recording(self, *args):
        seen.append(args)
        return attention(self, *args)

    monkeypatch.setattr(Attention, "attention", recording)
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
    assert {(q.size(1), k.size(1)) for q, k, *_ in calls} == {(4, 2)}


def test_an_unpadded_prompt_needs_no_mask(calls):
    pair("llama", **GROUPED)[1](**tokens(padded=False))
    assert [(mask, causal) for *_, mask, causal, _ in calls] == [(None, True)] * 2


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


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("gemma2", {}, "soft-capped scores"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "attention sinks"),
    ],
)
def test_what_no_mask_can_express_is_refused(kind, settings, named):
    ours = pair(kind, **GROUPED, **settings)[1]
    with pytest.raises(UnsupportedError, match=f'{named}.*"eager"'):
        ours(**tokens())


def test_attention_weights_are_refused():
    with pytest.raises(UnsupportedError, match="attention weights"):
        pair("llama", **GROUPED)[1](**tokens(), output_attentions=True)


def test_dropout_is_refused_in_training_only():
    stock, ours = pair("llama", **GROUPED, attention_dropout=0.5)
    batch = tokens()
    assert_same_where_real(ours(**batch).logits, stock(**batch).logits, batch)
    with pytest.raises(UnsupportedError, match=r"dropout 0\.5.*eval"):
        ours.train()(**batch)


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
