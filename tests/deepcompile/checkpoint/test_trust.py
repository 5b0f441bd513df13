"""A checkpoint gives back what was saved, or says why not and changes nothing."""

import functools
import random
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from opbuild import deepcompile as dc
from opbuild.errors import InputError, OpBuildError
from tests.deepcompile.models import adam, mesh_of, pair, rank_and_world, seeded
from tests.deepcompile.ranks import Ranks, on_ranks

FORMAT1 = Path(__file__).parents[1] / "format1"

shard = functools.partial(dc.shard, backend="eager")


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 4))


def either(view, model, group, **options):
    if view == "fully_shard":
        options["mesh"] = mesh_of(group)
    return pair(model, group, **options)


def step(model, *optimizers, seed=0):
    """With made-up gradients, which spares the compiler."""
    generator = torch.Generator().manual_seed(seed)
    engine = getattr(model, "_deepcompile_engine", None)
    for number, param in enumerate(model.parameters()):
        ours = engine and engine.params[number]
        whole = torch.randn(ours.shape if ours else param.shape, generator=generator).to(
            param.dtype
        )
        param.grad = ours.wrap(ours.cut(whole).to(param.device)) if ours else whole
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def assert_holds(model, expected, **tolerances):
    tolerances = tolerances or {"atol": 0, "rtol": 0}
    torch.testing.assert_close(dict(dc.full_state_dict(model)), dict(expected), **tolerances)


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def test_damage_to_any_file_is_found_before_the_model_is_touched(tmp_path):
    saved, model = shard(mlp()), shard(mlp())
    step(saved, optimizer := adam(saved.parameters()))
    dc.save_checkpoint(tmp_path, saved, optimizer)
    before, draw = dc.full_state_dict(model), random.Random(0)
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert [file.name for file in files] == ["latest.json", ".metadata", "__0_0.distcp"]
    for file in files:
        data = file.read_bytes()
        flips = [flipped(data, draw.randrange(8 * len(data))) for _ in range(20)]
        for damaged in (*flips, data[: len(data) // 2], data + b"x", None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            optimizer = adam(model.parameters())
            with pytest.raises(InputError, match=r"damaged|no complete checkpoint|of format"):
                dc.load_checkpoint(tmp_path, model, optimizer)
            assert not optimizer.state
        file.write_bytes(data)
    assert_holds(model, before)


@on_ranks(2)
def test_damage_that_one_rank_finds_stops_them_all(group, tmp_path):
    dc.save_checkpoint(tmp_path, shard(mlp(), group=group))
    model, plain = pair(seeded(mlp), group)
    for name in ("__0_0.distcp", "__1_0.distcp"):
        file = tmp_path / "opbuild-save-1" / name
        data = file.read_bytes()
        dist.barrier(group)
        if rank_and_world(group)[0] == 0:
            file.write_bytes(flipped(data, 4 * len(data)))
        with pytest.raises(InputError, match=f"{name} is damaged"):
            dc.load_checkpoint(tmp_path, model)
        if rank_and_world(group)[0] == 0:
            file.write_bytes(data)
        assert_holds(model, plain.state_dict())


def test_a_damaged_weight_of_format_1_is_found_too(tmp_path):
    shutil.copytree(FORMAT1, tmp_path, dirs_exist_ok=True)
    model = shard(nn.Linear(3, 5))
    dc.load_checkpoint(tmp_path, model)
    row = dc.full_state_dict(model)["weight"][4].numpy().tobytes()
    file = tmp_path / "opbuild-save-1/__1_0.distcp"
    file.write_bytes(flipped(file.read_bytes(), 8 * file.read_bytes().index(row)))
    model, plain = pair(nn.Linear(3, 5))
    with pytest.raises(InputError, match=r"__1_0.distcp is damaged"):
        dc.load_checkpoint(tmp_path, model)
    assert_holds(model, {name: value.cpu() for name, value in plain.state_dict().items()})


class Stateful(nn.Linear):
    def __init__(self, state):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        ({"a": 1, "b": {"c": [torch.ones(2), {}]}}, {}),
        ({1: 2}, {1: 0, 3: 4}),
        ({}, {"stale": 1}),
        (torch.arange(5), torch.zeros(0)),
        (torch.ones(1), None),
    ],
)
def test_extra_state_comes_back_whole(tmp_path, saved, fresh):
    dc.save_checkpoint(tmp_path, shard(Stateful(saved)))
    dc.load_checkpoint(tmp_path, model := shard(Stateful(fresh)))
    assert repr(model.state) == repr(saved)


@on_ranks(3)
def test_buffers_come_from_one_rank(group, tmp_path):
    model = shard(nn.Sequential(*[nn.BatchNorm1d(3) for _ in range(3)]), group=group)
    for buffer in model.buffers():
        buffer.fill_(7 + rank_and_world(group)[0])
    dc.save_checkpoint(tmp_path, model)
    dc.load_checkpoint(tmp_path, model)
    assert {value for buffer in model.buffers() for value in buffer.view(-1).tolist()} == {7}


def test_floats_are_cast_with_their_optimizer_state_and_other_dtypes_are_refused(device, tmp_path):
    saved = shard(seeded(mlp))
    step(saved, optimizer := adam(saved.parameters()))
    dc.save_checkpoint(tmp_path / "run", saved, optimizer)
    model = shard(mlp().bfloat16())
    dc.load_checkpoint(tmp_path / "run", model, optimizer := adam(model.parameters()))
    assert_holds(model, {k: v.bfloat16() for k, v in dc.full_state_dict(saved).items()})
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.bfloat16}
    step(model, optimizer)

    floats, integers = mlp(), mlp()
    floats.register_buffer("table", torch.tensor([0.5]))
    integers.register_buffer("table", torch.tensor([3]))
    dc.save_checkpoint(tmp_path / "floats", shard(floats))
    with pytest.raises(InputError, match=r"table: torch.float32 there, torch.int64 here"):
        dc.load_checkpoint(tmp_path / "floats", shard(integers))


@on_ranks(2)
def test_a_failed_save_names_its_cause_and_leaves_nothing(group, tmp_path):
    model = shard(nn.Linear(256, 256), group=group)
    dc.save_checkpoint(tmp_path, model, extra="good")
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank_and_world(group)[0] == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OpBuildError, match="File too large"):
            dc.save_checkpoint(tmp_path, model, extra="bad")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert dc.load_checkpoint(tmp_path, model) == "good"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["latest.json", "opbuild-save-1"]


def test_a_killed_save_is_cleared_before_the_next_needs_its_room(tmp_path, monkeypatch):
    model = shard(mlp())
    dc.save_checkpoint(tmp_path, model)

    def killed(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("opbuild.deepcompile.checkpoint.folder.draft", killed)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            dc.save_checkpoint(tmp_path, model)
    assert sorted(path.name[-1] for path in tmp_path.glob("opbuild-save-*")) == ["1", "4"]


@on_ranks(2)
def test_a_folder_that_ranks_do_not_share_is_not_published(group, tmp_path):
    own = tmp_path / str(rank_and_world(group)[0])
    with pytest.raises(OpBuildError, match="rank 0 does not see it"):
        dc.save_checkpoint(own, shard(mlp(), group=group))
    assert not (own / "latest.json").exists()


def test_a_url_goes_through_fsspec_and_never_becomes_a_folder(tmp_path, monkeypatch):
    import fsspec

    monkeypatch.chdir(tmp_path)
    saved, model, url = shard(mlp()), shard(mlp()), f"memory://{tmp_path.name}/run"
    for number in range(2):
        dc.save_checkpoint(url, saved, extra=number)
    assert dc.load_checkpoint(url, model) == 1
    assert_holds(model, dc.full_state_dict(saved))
    assert len(fsspec.filesystem("memory").ls(url)) == 2
    for wrong, message in {
        "nosuch://bucket/run": "fsspec cannot open",
        Path(url): "went through pathlib",
        url + "*": "as a pattern",
    }.items():
        with pytest.raises(InputError, match=message):
            dc.save_checkpoint(wrong, saved)
    assert list(tmp_path.iterdir()) == []
    for local in ("run[1]", "a::b", "~", f"file://{tmp_path}/by-url"):
        dc.save_checkpoint(local, saved, extra=local)
        assert dc.load_checkpoint(local, model) == local
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a::b", "by-url", "run[1]", "~"]


def with_scalar():
    model = seeded(mlp)
    model.scale = nn.Parameter(torch.tensor(2.0))
    return model


def optimizers_of(kind, model):
    if kind == "Muon":
        matrices = [p for p in model.parameters() if p.dim() == 2]
        others = [p for p in model.parameters() if p.dim() != 2]
        return [torch.optim.Muon(matrices, lr=0.1), adam(others)]
    return [getattr(torch.optim, kind)(model.parameters(), lr=0.1)]


def _one_leg(group, path, kind, view, leg, budget):
    model, plain = either(view, with_scalar(), group, memory_budget=budget)
    ours, theirs = optimizers_of(kind, model), optimizers_of(kind, plain)
    if leg:
        assert dc.load_checkpoint(path, model, ours) == leg - 1
    step(model, *ours, seed=leg)
    for seed in range(leg + 1):
        step(plain, *theirs, seed=seed)
    # Muon orthogonalises in bf16, where the order of a sum shows.
    assert_holds(model, plain.state_dict(), atol=5e-3 if kind == "Muon" else 1e-5, rtol=0)
    dc.save_checkpoint(path, model, ours, extra=leg)


@pytest.mark.parametrize("kind", ["AdamW", "Adafactor", "Muon"])
def test_optimizers_resume_at_other_world_sizes_and_in_the_other_view(ranks, tmp_path, kind):
    middle = "shard" if kind == "AdamW" else "fully_shard"
    for leg, (world, view) in enumerate([(3, "fully_shard"), (2, middle), (3, "fully_shard")]):
        budget = "1GiB" if kind == "AdamW" else None
        ranks.run(_one_leg, world, path=tmp_path, kind=kind, view=view, leg=leg, budget=budget)


def _on_a_mesh(group, path, shape, leg):
    from torch.distributed.device_mesh import init_device_mesh

    model, plain = pair(with_scalar(), mesh=init_device_mesh("cpu", shape))
    for frozen in (model, plain):
        frozen[0].requires_grad_(False)
    ours, theirs = (adam([p for p in m.parameters() if p.requires_grad]) for m in (model, plain))
    if leg:
        dc.load_checkpoint(path, model, ours)
    step(model, ours, seed=leg)
    for seed in range(leg + 1):
        step(plain, theirs, seed=seed)
    assert_holds(model, plain.state_dict(), atol=1e-6, rtol=0)
    dc.save_checkpoint(path, model, ours, trainable_only=True)


def test_a_checkpoint_passes_between_meshes_with_replicas(tmp_path):
    with Ranks(tmp_path, 4) as ranks:
        for leg, shape in enumerate([(2, 2), (4,), (2, 2)]):
            assert ranks.run(_on_a_mesh, path=tmp_path / "run", shape=shape, leg=leg) == [None] * 4


def _with_state_of_its_own(group, path, saves):
    model = shard(mlp(), group=group)
    optimizer, first = torch.optim.SGD(model.parameters()), next(model.parameters())
    rank, world = rank_and_world(group)
    if saves:
        optimizer.state[first]["scales"] = torch.full((2,), rank)
        dc.save_checkpoint(path, model, optimizer)
    elif world == 2:
        dc.load_checkpoint(path, model, optimizer)
        assert optimizer.state[first]["scales"].tolist() == [rank, rank]
    else:
        with pytest.raises(InputError, match="Resume with 2 ranks"):
            dc.load_checkpoint(path, model, optimizer)


def test_optimizer_state_that_differs_by_rank_returns_to_its_rank(ranks, tmp_path):
    for world, saves in [(2, True), (2, False), (3, False)]:
        ranks.run(_with_state_of_its_own, world, path=tmp_path, saves=saves)


def _with_frozen_base(group, path, view, saves):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(99, 99).requires_grad_(False), nn.Linear(99, 1))
        return either(view, model, group)

    model, plain = build(0)
    nn.init.ones_(plain[1].weight)
    if saves:
        model.load_state_dict(plain.state_dict())
        dc.save_checkpoint(path, model, trainable_only=True)
        return
    dc.load_checkpoint(path, model)
    assert_holds(model, plain.state_dict())
    with pytest.raises(InputError, match=r"frozen ones are not as they were.*0.weight"):
        dc.load_checkpoint(path, build(1)[0])


def test_frozen_weights_can_be_left_out_and_must_then_be_the_same(ranks, tmp_path):
    ranks.run(_with_frozen_base, 3, path=tmp_path, view="fully_shard", saves=True)
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*.distcp")) < 99 * 99 * 4 / 2
    ranks.run(_with_frozen_base, 2, path=tmp_path, view="shard", saves=False)
