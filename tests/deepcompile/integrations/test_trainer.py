"""`deepcompile.Trainer` and `accelerate.prepare` against the stock ones under DDP, on two ranks."""

import functools
import os
import runpy
import shutil

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from opbuild import deepcompile as dc
from opbuild.errors import InputError, UnsupportedError
from tests import ROOT, tools
from tests.deepcompile.integrations.test_pretrained import lora_round_trip, round_trip
from tests.deepcompile.integrations.tiny import (
    assert_holds,
    once,
    sharded,
    tied_llama,
    trained_lora,
    views,
)
from tests.deepcompile.models import adam, llama, seeded, tokens
from tests.deepcompile.ranks import Ranks

ROWS = [{"input_ids": row, "labels": row} for row in tokens(0, batch=24)]


def _as_torchrun(_):
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Ranks of their own, because accelerate takes the whole world and keeps global state."""
    dc.get_deepcompile_handle()
    started = {}

    def run(function, backend="gloo", **arguments):
        if backend not in started or not started[backend].alive():
            world = 2 if backend == "gloo" else 1
            started[backend] = Ranks(tmp_path_factory.mktemp("ranks"), world, backend)
            started[backend].run(_as_torchrun)
        assert "died" not in started[backend].run(function, **arguments)

    yield run
    for ranks in started.values():
        ranks.close()


backends = pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])


def on_cpu():
    return dist.get_backend() == "gloo"


def trainer_for(model, folder, kind=None, **changes):
    import transformers

    options = {
        "max_steps": 4,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.2,
        "disable_tqdm": True,
        "use_cpu": on_cpu(),
    }
    args = transformers.Seq2SeqTrainingArguments(str(folder), **{**options, **changes})
    return (kind or dc.Trainer)(model, args, train_dataset=ROWS, eval_dataset=ROWS[:5])


def _trains_and_resumes(_, folder, view, build):
    import transformers

    stock = trainer_for(seeded(build), folder / "stock", transformers.Trainer)
    stock.train()
    ours = trainer_for(sharded(view, seeded(build)), folder / "ours")
    ours.train()
    assert_holds(ours.model, stock.model, atol=1e-5)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], abs=1e-5)
    torch.testing.assert_close(*(t.predict(ROWS[:5]).predictions for t in (ours, stock)))

    once(None, (folder / "ours/checkpoint-4/trainer_state.json").unlink)  # as if it was killed
    for source in (True, str(folder / "stock/checkpoint-2")):
        resumed = trainer_for(sharded(view, seeded(build)), folder / "ours")
        resumed.train(resume_from_checkpoint=source)
        assert_holds(resumed.model, stock.model, atol=1e-5)


@backends
@pytest.mark.parametrize(("view", "build"), [("fully_shard", tied_llama), ("shard", trained_lora)])
def test_trainer_ends_as_the_stock_one_and_resumes_from_either(
    launch, tmp_path, backend, view, build
):
    launch(_trains_and_resumes, backend, folder=tmp_path, view=view, build=build)


def _keeps_the_best_and_generates(_, folder):
    import transformers

    options = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "greater_is_better": True,  # so that the best is not the last
        "save_only_model": True,
        "predict_with_generate": True,
        "generation_max_length": 9,
    }
    plain, model = (seeded(llama, pad_token_id=0) for _ in range(2))
    stock = trainer_for(plain, folder / "a", transformers.Seq2SeqTrainer, **options)
    sharded("fully_shard", model)
    ours = trainer_for(model, folder / "b", dc.Seq2SeqTrainer, **options)
    for trainer in (stock, ours):
        trainer.train()
        assert trainer.state.best_global_step == 2
    assert_holds(ours.model, stock.model, atol=1e-5)
    generated = [trainer.predict(ROWS[:5]).predictions.tolist() for trainer in (ours, stock)]
    assert generated[0] == generated[1] and len(generated[0][0]) >= 9


@backends
def test_trainer_keeps_the_best_model_and_generates(launch, tmp_path, backend):
    launch(_keeps_the_best_and_generates, backend, folder=tmp_path)


def _refuses(_, folder, view):
    import transformers

    model = sharded(view, seeded(llama))
    with pytest.raises(UnsupportedError, match=r"Use opbuild.deepcompile.Trainer"):
        trainer_for(model, folder, transformers.Trainer).train()
    assert_holds(model, seeded(llama))
    with pytest.raises(UnsupportedError, match="does not take auto_find_batch_size"):
        trainer_for(model, folder, auto_find_batch_size=True)
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(InputError, match="sharded over 1 ranks on cpu"):
        trainer_for(sharded(view, llama(), alone), folder)
    unsharded = trainer_for(llama(), folder)
    for trainer in (unsharded, dc.Trainer(args=unsharded.args, model_init=lambda: llama())):
        assert all(isinstance(param, DTensor) for param in trainer.model.parameters())


@views
def test_what_would_go_wrong_is_refused_before_the_first_step(launch, tmp_path, view):
    launch(_refuses, folder=tmp_path, view=view)


def _under_accelerate(_, folder, view):
    from accelerate import Accelerator
    from safetensors.torch import load_file

    def prepared(model):
        accelerator = Accelerator(cpu=on_cpu(), gradient_accumulation_steps=2)
        return accelerator, *accelerator.prepare(model, adam(model.parameters()))

    def train(accelerator, model, optimizer, seeds):
        for seed in seeds:
            batch = tokens(2 * seed + accelerator.process_index).to(accelerator.device)
            with accelerator.accumulate(model):
                accelerator.backward(model(input_ids=batch, labels=batch, use_cache=False).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
                optimizer.zero_grad()

    train(*prepared(plain := seeded(llama)), range(4))
    train(*(first := prepared(sharded(view, seeded(llama)))), range(2))
    first[0].save_state(folder / "state")
    dist.barrier()
    accelerator, model, optimizer = prepared(sharded(view, llama()))
    accelerator.load_state(folder / "state")
    train(accelerator, model, optimizer, range(2, 4))
    accelerator.save_model(model, folder / "model")
    dist.barrier()
    saved = load_file(folder / "model/model.safetensors")
    torch.testing.assert_close(saved, dict(plain.cpu().state_dict()), atol=1e-5, rtol=0)


@backends
@views
def test_accelerate_trains_saves_and_resumes_a_sharded_model(launch, tmp_path, backend, view):
    launch(_under_accelerate, backend, folder=tmp_path, view=view)


def _round_trips(_, folder, view):
    for family in ("tied", "Mixtral", "Qwen3Moe", "pixart"):
        round_trip(None, folder / family, family, view)
    lora_round_trip(None, folder / "lora", view)


@pytest.mark.gpu
@views
def test_folders_go_in_and_out_on_a_gpu(launch, tmp_path, view):
    launch(_round_trips, "nccl", folder=tmp_path, view=view)


def _finetunes_distilgpt2(_, folder, flags):
    import transformers

    example = runpy.run_path(str(ROOT / "examples/finetune_gpt2.py"))
    sizes = "--backend eager --length 8 --batch-size 1 --micro-batches 2"
    paths = [str(folder / "text.txt"), "--output", str(folder / "run")]
    stop, end = (
        example["parse_options"]([*paths, *f"{sizes} {flags} --steps {n}".split()]) for n in (1, 2)
    )
    example["finetune"](stop)
    example["finetune"](end)

    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    model = example["with_adapters"](load(end.model), end)
    if end.lora:  # the same random start
        transformers.set_seed(0)
        model.load_state_dict(dc.full_state_dict(example["sharded_model"](end)))
    args = example["training_arguments"](end)
    args.save_strategy = "no"
    transformers.Trainer(
        model,
        args,
        train_dataset=example["Windows"](
            end, transformers.AutoTokenizer.from_pretrained(end.model)
        ),
        optimizers=(example["adamw"](model, end), None),
    ).train()
    if dist.get_rank() == 0:
        tuned, start = load(folder / "run/model").state_dict(), load(end.model).state_dict()
        expected = (model.merge_and_unload() if end.lora else model).state_dict()
        torch.testing.assert_close(tuned, expected, atol=1e-5, rtol=0)
        assert max((tuned[name] - start[name]).abs().max() for name in start) > 5e-5
        shutil.rmtree(folder / "run")  # gigabytes


@pytest.fixture(scope="module")
def distilgpt2():
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except errors.LocalEntryNotFoundError:
        tools.require(None, "distilbert/distilgpt2, from the Hugging Face hub")


@pytest.mark.usefixtures("distilgpt2")
@pytest.mark.parametrize("flags", ["", "--lora 4 --lr 1e-3"], ids=["whole", "lora"])
def test_the_example_stops_resumes_and_ends_as_the_stock_trainer_under_ddp(launch, tmp_path, flags):
    (tmp_path / "text.txt").write_text(
        "The quick brown fox jumps over the lazy dog, and then naps. " * 3
    )
    launch(_finetunes_distilgpt2, folder=tmp_path, flags=flags)
