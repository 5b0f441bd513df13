from tests.jit.chaos import Chaos


def test_kills_edits_and_pruning_never_yield_a_wrong_value_or_a_hang(tmp_path):
    counts = Chaos(tmp_path, seed=0).run(loads=64)
    assert counts["loads"] == 64
    assert min(counts[event] for event in ("kills", "edits", "prunes", "compiles")) >= 2
