import pytest

from opbuild import deepcompile
from tests.deepcompile.ranks import Ranks


@pytest.fixture(scope="package")
def _shared_ranks():
    deepcompile.get_deepcompile_handle()  # built once, before the ranks ask for it
    started = []
    yield started
    for ranks in started:
        ranks.close()


@pytest.fixture
def ranks(_shared_ranks, tmp_path_factory):
    if not _shared_ranks or not _shared_ranks[-1].alive():
        _shared_ranks.append(Ranks(tmp_path_factory.mktemp("ranks"), 3))
    return _shared_ranks[-1]
