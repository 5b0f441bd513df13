"""The torch.ops.dc ops and the handle, used directly."""

import multiprocessing

import pytest
import torch

from opbuild import _torch, deepcompile
from opbuild.errors import InputError, UnsupportedError
from opbuild.ops.deepcompile import front

dc = torch.ops.dc


@pytest.fixture
def handle():
    return deepcompile.get_deepcompile_handle()


@pytest.fixture
def registered(handle, device):
    model, shard = handle.create_model(), torch.nn.Parameter(torch.arange(6.0, device=device))
    handle.register_param(model, shard, (2, 3))
    yield model, shard
    handle.destroy_model(model)


def use(shard):
    weight = dc.wait_allgather(dc.allgather_param(shard, (2, 3), shard.dtype), shard)
    dc.release_param(weight, shard)
    return weight


def test_a_persistent_weight_is_gathered_once_until_it_is_stale(handle, registered):
    model, shard = registered
    assert torch.equal(use(shard), shard.view(2, 3))
    handle.set_persistent(shard)
    use(shard), use(shard)
    assert handle.counters(model).gathers == 2
    assert not handle.start_forward(model)
    shard.data[0] = 9
    assert handle.start_forward(model)
    handle.reset(model)
    assert use(shard)[0, 0] == 9


def test_a_gradient_is_copied_before_its_buffer_can_be_reused(handle, registered):
    model, shard = registered
    grad = torch.ones(3, 2, device=shard.device).t()
    handle.start_backward(True, model)
    dc.reduce_grad(grad, shard)
    grad.fill_(7)
    handle.end_backward(model)
    assert shard.grad.tolist() == [1] * 6


def test_wrong_tensors_are_refused(handle, registered):
    model, shard = registered
    with pytest.raises(InputError, match="not a registered shard"):
        use(shard.clone())
    with pytest.raises(InputError, match="registered as"):
        dc.allgather_param(shard, (3, 2), shard.dtype)
    with pytest.raises(InputError, match="does not fit"):
        dc.reduce_grad(torch.ones(3), shard)
    with pytest.raises(InputError, match="flat with 4 elements"):
        handle.register_param(model, shard, (2, 2))
    with pytest.raises(InputError, match="not a ticket"):
        dc.reload_tensor(shard)
    with pytest.raises(InputError, match="No model has the id"):
        handle.counters(-1)


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_ticket_gives_its_tensor_back_in_the_layout_asked_for(handle, device, offloaded):
    handle.set_offload(int(offloaded))
    tensor = torch.randn(64, 96, 128, device=device).permute(2, 0, 1)
    expected = tensor.clone()
    storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    ticket = dc.wait_offload(dc.offload_tensor(tensor))
    del tensor
    assert storage.expired() == offloaded
    for order in ([1, 2, 0], [0, 1, 2]):
        back = dc.wait_reload(dc.reload_tensor(ticket), order)
        assert torch.equal(back, expected) and back.permute(order).is_contiguous()


def test_offloading_to_a_missing_folder_says_what_to_do(handle, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    with pytest.raises(InputError, match="Point TMPDIR at"):
        handle.host_buffer(torch.ones(4))


@pytest.mark.gpu
def test_offloads_are_pinned_and_wait_for_the_device_not_the_host(handle):
    tensor = torch.zeros(1 << 24, device="cuda")
    assert handle.host_buffer(tensor).is_pinned()
    handle.set_offload(1)
    for _ in range(2):  # the first round allocates, which may synchronise
        torch.cuda.synchronize()
        ticket = back = None
        torch.cuda._sleep(1 << 30)
        ticket = dc.wait_offload(dc.offload_tensor(tensor.add_(1)))
        back = dc.wait_reload(dc.reload_tensor(ticket), [0])
        still_running = not torch.cuda.current_stream().query()
    assert still_running and back.eq(2).all()


def test_a_torch_that_lacks_a_private_name_is_unsupported(monkeypatch):
    monkeypatch.delitem(vars(_torch), "will_execute_node", raising=False)
    monkeypatch.delattr(torch._C, "_will_engine_execute_node")
    assert deepcompile.is_deepcompile_supported() is False
    model = torch.nn.Linear(2, 3)
    with pytest.raises(UnsupportedError, match=r"Sharded training needs .*_will_engine_execute"):
        deepcompile.shard(model)
    assert model.weight.shape == (3, 2)


def test_a_child_that_was_forked_during_a_load_can_load(handle):
    with front._lock:
        child = multiprocessing.get_context("fork").Process(target=front.load_handle, args=(int,))
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
