"""Hugging Face folders in and out, and models that start on the meta device."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from opbuild import deepcompile as dc
from opbuild.errors import InputError, UnsupportedError
from tests.deepcompile.integrations.tiny import (
    BUILDERS,
    assert_holds,
    on_meta,
    once,
    sharded,
    tied_llama,
    trained_lora,
    views,
    with_lora,
)
from tests.deepcompile.models import llama, rank_and_world, seeded
from tests.deepcompile.ranks import on_ranks


def round_trip(group, folder, family, view):
    plain = seeded(BUILDERS[family])
    once(group, lambda: plain.save_pretrained(folder / "in", max_shard_size="2KB"))
    model = sharded(view, on_meta(BUILDERS[family]), group)
    assert dc.load_pretrained(model, folder / "in") == ([], [])
    assert_holds(model, plain)
    for ours, theirs in zip(model.buffers(), plain.buffers(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs)

    dc.save_pretrained(model, folder / "out")
    assert_holds(model, type(plain).from_pretrained(folder / "out"))
    keys = [
        {key for file in (folder / side).glob("*.safetensors") for key in load_file(file)}
        for side in ("in", "out")
    ]
    assert keys[0] == keys[1]
    assert family in ("tied", "pixart") or any(".experts.10." in key for key in keys[0])


@views
@pytest.mark.parametrize("family", BUILDERS)
@on_ranks(2)
def test_a_folder_goes_into_a_meta_model_and_comes_out_the_same(group, tmp_path, family, view):
    round_trip(group, tmp_path, family, view)


def test_a_base_models_files_fill_a_model_with_a_new_head(tmp_path, caplog):
    from transformers import LlamaForSequenceClassification

    plain = llama().model.bfloat16()
    plain.config.save_pretrained(tmp_path)
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.fp16.bin")
    model = sharded("shard", on_meta(LlamaForSequenceClassification, llama().config))
    assert dc.load_pretrained(model, tmp_path, variant="fp16").missing_keys == ["score.weight"]
    assert "score.weight keep their values" in caplog.text
    assert_holds(model.model, plain.float())


def test_the_generation_config_comes_along(tmp_path):
    plain = llama()
    plain.generation_config.eos_token_id = [5, 6]
    plain.save_pretrained(tmp_path / "in")
    dc.load_pretrained(model := sharded("shard", on_meta(llama)), tmp_path / "in")
    dc.save_pretrained(model, tmp_path / "out")
    assert type(plain).from_pretrained(tmp_path / "out").generation_config.eos_token_id == [5, 6]


def test_files_that_do_not_fit_change_nothing(tmp_path):
    def changed(name, family, change):
        BUILDERS[family]().save_pretrained(tmp_path / name)
        tensors = {
            k: v.clone() for k, v in load_file(tmp_path / name / "model.safetensors").items()
        }
        save_file(change(tensors), tmp_path / name / "model.safetensors")

    def without(part):
        return lambda tensors: {key: value for key, value in tensors.items() if part not in key}

    changed("no_expert", "Mixtral", without("experts.4."))
    changed("no_norm", "tied", without("model.norm"))
    changed("untied", "tied", lambda t: {**t, "lm_head.weight": t["model.embed_tokens.weight"] + 1})
    changed("wide", "tied", lambda t: {**t, "model.norm.weight": torch.ones(99)})
    for name in ("short", "quantized"):
        changed(name, "tied", dict)
    with (tmp_path / "short/model.safetensors").open("r+b") as file:
        file.truncate(5000)
    (tmp_path / "quantized/config.json").write_text(json.dumps({"quantization_config": {"a": 1}}))
    trained_lora().save_pretrained(tmp_path / "adapter")
    (tmp_path / "empty").mkdir()

    for name, message in {
        "no_expert": r"gate_up_proj: \(10, ",
        "no_norm": "lacks model.norm.weight",
        "untied": "tie_word_embeddings=False",
        "wide": r"model.norm.weight: \(99,\)",
        "short": "cannot be read",
        "quantized": "is quantized",
        "adapter": "holds an adapter",
        "empty": "Found no weights",
        "absent": "neither a folder nor a model",
    }.items():
        build = BUILDERS["Mixtral" if name == "no_expert" else "tied"]
        model = sharded("shard", seeded(build))
        with pytest.raises((InputError, UnsupportedError), match=message):
            dc.load_pretrained(model, tmp_path / name)
        assert_holds(model, seeded(build))
    loaded = dc.load_pretrained(model, tmp_path / "no_norm", strict=False)
    assert loaded.missing_keys == ["model.norm.weight"]
    with pytest.raises(InputError, match=r"Call fully_shard\(model\) first"):
        dc.load_pretrained(on_meta(llama), tmp_path / "wide")


def lora_round_trip(group, folder, view):
    import peft

    options = {"modules_to_save": ["norm"]}
    base, trained = seeded(tied_llama), trained_lora(**options)
    torch.nn.init.normal_(base.model.norm.weight)
    once(
        group,
        lambda: (base.save_pretrained(folder / "base"), trained.save_pretrained(folder / "in")),
    )

    model = sharded(view, with_lora(on_meta(tied_llama), **options), group)
    dc.load_pretrained(model, folder / "base")
    state = dc.full_state_dict(model)
    assert {bool(v.any()) for k, v in state.items() if "lora_B" in k} == {False}
    assert {bool(v.abs().max() > 0.1) for k, v in state.items() if "lora_A" in k} == {True}
    copy = state["base_model.model.model.norm.modules_to_save.default.weight"]
    assert copy.equal(base.model.norm.weight)

    assert dc.load_pretrained(model, folder / "in") == ([], [])
    dc.save_pretrained(model, folder / "out")
    files = [load_file(folder / side / "adapter_model.safetensors") for side in ("in", "out")]
    torch.testing.assert_close(*files, atol=0, rtol=0)
    assert not (folder / "out/model.safetensors").exists()

    stock = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "out").merge_and_unload()
    dc.save_pretrained(model.merge_and_unload(), folder / "merged")
    merged = type(base).from_pretrained(folder / "merged")
    assert merged.config.tie_word_embeddings
    torch.testing.assert_close(merged.state_dict(), stock.state_dict(), atol=1e-6, rtol=0)


@views
@on_ranks(2)
def test_lora_on_a_meta_model_starts_at_zero_saves_alone_and_merges(group, tmp_path, view):
    lora_round_trip(group, tmp_path, view)


def test_adapters_that_cannot_start_or_do_not_fit_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="only plain LoRA"):
        sharded("shard", on_meta(lambda: with_lora(llama(), use_dora=True)))
    model = sharded("shard", trained_lora())
    for options, message in [
        ({"lora_alpha": 5}, "lora_alpha=5"),
        ({"target_modules": ["q_proj"]}, "holds another adapter"),
        ({"r": 2}, "size mismatch"),
    ]:
        with_lora(tied_llama(), **options).save_pretrained(tmp_path)
        with pytest.raises(RuntimeError, match=message):
            dc.load_pretrained(model, tmp_path)
        assert_holds(model, trained_lora())


@views
@on_ranks(3)
def test_weights_may_be_real_on_rank_0_alone(group, view):
    rank = rank_and_world(group)[0]
    plain = trained_lora(use_dora=True)
    model = on_meta(lambda: with_lora(tied_llama(), use_dora=True)) if rank else plain
    assert_holds(sharded(view, model, group), plain := trained_lora(use_dora=True))
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))
    with pytest.raises(InputError, match="meta device on rank 0, and has values on rank 2"):
        sharded(view, llama() if rank == 2 else on_meta(llama), group)


def test_sharding_imports_none_of_the_libraries():
    code = (
        "import sys; from opbuild.deepcompile import *; "
        "print({'transformers', 'accelerate', 'peft', 'diffusers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
