"""transformers' trainers, for a sharded model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from opbuild.deepcompile.checkpoint.save_load import load_checkpoint, save_checkpoint
from opbuild.deepcompile.integrations.libraries import PEFT_MODEL, is_a
from opbuild.deepcompile.integrations.pretrained import load_pretrained
from opbuild.deepcompile.integrations.saving import whole_on_first_rank
from opbuild.deepcompile.optim.clipping import clip_grad_norm_
from opbuild.deepcompile.sharding.engine import Engine
from opbuild.deepcompile.sharding.front import fully_shard
from opbuild.deepcompile.sharding.lending import engine_in
from opbuild.deepcompile.sharding.registry import engine_of, param_of
from opbuild.errors import InputError, UnsupportedError

# The stock Trainer sees "optimizer" in this name, and fails instead of resuming without one.
_STATE = "model_and_optimizer"

_REFUSED = {
    "deepspeed": "The model is sharded already.",
    "fsdp": "The model is sharded already.",
    "parallelism_config": "Give fully_shard() a mesh.",
    "fp16": "GradScaler would see only this rank's overflows. Use bf16.",
    "fp16_full_eval": "It would cast the shards. Use fully_shard(compute_dtype=torch.bfloat16).",
    "bf16_full_eval": "It would cast the shards. Use fully_shard(compute_dtype=torch.bfloat16).",
    "auto_find_batch_size": "One rank cannot retry alone. Use fully_shard(memory_budget=...).",
    "save_on_each_node": "A checkpoint needs one folder that all hosts share.",
    "enable_jit_checkpoint": "Ranks get the signal at different steps. Use save_steps.",
}


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, with the same arguments, for a model of `fully_shard` or `shard`.

    A model that is not sharded yet gets `fully_shard`'s defaults, and bf16 compute if `args.bf16`.
    Every rank must call `train`, `evaluate`, `predict` and `save_model`.
    """

    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shard(self.model)

    def create_accelerator_and_postprocess(self) -> None:
        for name, advice in _REFUSED.items():
            if getattr(self.args, name, None):
                raise UnsupportedError(f"deepcompile.Trainer does not take {name}.\n  {advice}")
        self.args._n_gpu = min(self.args.n_gpu, 1)  # or one process would use DataParallel
        super().create_accelerator_and_postprocess()

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._shard(super().call_model_init(trial))

    def _shard(self, model: nn.Module) -> nn.Module:
        args = self.args
        if engine_in(model) is None:
            fully_shard(model, compute_dtype=torch.bfloat16 if args.bf16 else None)
        engine = engine_of(model)
        world, device = engine.peers.world, engine.settings.device
        if (args.world_size, args.device.type) != (world, device.type):
            raise InputError(
                f"The model is sharded over {world} ranks on {device.type}, and TrainingArguments "
                f"has {args.world_size} on {args.device.type}.\n"
                "  Shard it over all ranks. To train on CPUs, pass use_cpu=True, and on a host "
                "with a GPU also set OPBUILD_ACCELERATOR=cpu."
            )
        return model

    @property
    def _engine(self) -> Engine:
        return engine_of(self.model)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Sharding places it, a part at a time."""

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return clip_grad_norm_(self.model, self.args.max_grad_norm)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            peers = self._engine.peers
            last = peers.on_first_rank("find a checkpoint", lambda: last_checkpoint(self.args))
            resume_from_checkpoint = last or True
        return super().train(resume_from_checkpoint, *args, **kwargs)

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        stock = super().save_model
        with whole_on_first_rank(self._engine, self.model):
            self._engine.peers.on_first_rank(
                "save the model",
                lambda: stock(output_dir, _internal_call=True),
                "Check that the folder can be written and has room.",
            )
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._engine.peers.agree("the end of a checkpoint")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        scheduler: Any = self.lr_scheduler
        save_checkpoint(
            Path(output_dir, _STATE),
            self.model,
            self.optimizer,
            extra=scheduler.state_dict(),
            trainable_only=is_a(self.model, PEFT_MODEL),
        )
        if self.args.should_save:
            torch.save(scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    # Resuming

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # train() reads the weights later, together with the optimizer.
        if not (self.is_in_train and self._has(resume_from_checkpoint, _STATE)):
            self._load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_weights(str(self.state.best_model_checkpoint))

    def _load_weights(self, checkpoint: str) -> None:
        if self._has(checkpoint, _STATE):
            load_checkpoint(Path(checkpoint, _STATE), self.model)
        else:
            load_pretrained(self.model, checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        optimizer: Any = self.optimizer
        scheduler: Any = self.lr_scheduler
        if self._has(checkpoint, _STATE):
            scheduler.load_state_dict(
                load_checkpoint(Path(checkpoint, _STATE), self.model, optimizer)
            )
        elif self._has(checkpoint, OPTIMIZER_NAME):  # the stock Trainer's
            whole = torch.load(
                Path(checkpoint, OPTIMIZER_NAME), "cpu", weights_only=True, mmap=True
            )
            optimizer.load_state_dict(_cut(whole, optimizer))
            scheduler.load_state_dict(
                torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            )

    def _has(self, checkpoint: str, name: str) -> bool:
        return self._engine.peers.on_first_rank("read a checkpoint", Path(checkpoint, name).exists)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """transformers' `Seq2SeqTrainer`, which evaluates with `generate`, for a sharded model."""


def last_checkpoint(args: transformers.TrainingArguments) -> str | None:
    """The stock Trainer takes the highest number, even if its save was killed."""
    states = Path(str(args.output_dir)).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
    steps = {state.parent.name.rpartition("-")[2]: state.parent for state in states}
    last = max(filter(str.isdecimal, steps), key=int, default=None)
    return last and os.fspath(steps[last])


def _cut(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """An unsharded optimizer's state dict, as this rank's."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    params = [param_of(shard) for group in optimizer.param_groups for shard in group["params"]]
    for number, param in zip(numbers, params, strict=False):  # torch reports other counts
        for key, value in (state := saved["state"].get(number, {})).items():
            if key == "step" or not isinstance(value, Tensor):
                continue
            if value.shape == param.shape:
                state[key] = param.wrap(param.cut(value).to(param.shard.device))
            elif value.dim() and (param.split.world > 1 or param.split.mesh is not None):
                raise UnsupportedError(
                    f"The checkpoint's {OPTIMIZER_NAME} has '{key}' of shape {tuple(value.shape)} "
                    f"for '{param.name}' of shape {param.shape}, which cannot be cut.\n"
                    f"  To resume with a new optimizer, move {OPTIMIZER_NAME} away."
                )
    return saved
