"""What happens when torch drops a private name that opbuild uses."""

import importlib.util

import pytest
import torch

from opbuild import _torch
from opbuild.errors import UnsupportedError


def fresh_copy(monkeypatch, *gone):
    """The module as it would load under a torch without these names in torch._C."""
    copy = importlib.util.module_from_spec(_torch.__spec__)
    with monkeypatch.context() as patch:
        for name in gone:
            patch.delattr(torch._C, name)
        _torch.__spec__.loader.exec_module(copy)
    return copy


def test_this_torch_has_every_name():
    assert all(getattr(_torch, name) for names in _torch._REQUIRED.values() for name in names)
    assert not _torch.is_observed()
    storage = torch.UntypedStorage(4)
    assert _torch.storage_owners(storage) == 1


def test_settings_are_read_in_public_when_their_getters_are_gone(monkeypatch):
    getters = [f"_get_{name}" for name in (*_torch._SWITCHES, "fp32_precision_getter")]
    copy = fresh_copy(monkeypatch, *getters)
    before = [read() for read in copy.BACKEND_SETTINGS]
    assert None not in before
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", not torch.backends.cudnn.benchmark)
    assert [read() for read in copy.BACKEND_SETTINGS] != before


def test_autocast_is_seen_and_suspended_without_its_private_names(monkeypatch):
    copy = fresh_copy(monkeypatch, "_is_any_autocast_enabled", "_DisableAutocast")
    x = torch.ones(2, 2)
    assert not copy.any_autocast()
    with torch.autocast("cpu"):
        assert copy.any_autocast()
        with copy.without_autocast():
            assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize("name", ["_len_torch_dispatch_stack", "_is_tracing"])
def test_a_call_counts_as_observed_when_torch_cannot_say(monkeypatch, name):
    assert fresh_copy(monkeypatch, name).is_observed()


def test_a_name_with_no_stand_in_names_its_feature(monkeypatch):
    copy = fresh_copy(monkeypatch)
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    with pytest.raises(UnsupportedError, match=r"Sharded training needs torch\._C\._current_graph"):
        copy.current_graph_task_id()
