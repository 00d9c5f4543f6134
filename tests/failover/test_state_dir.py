"""What is removed from a peer's state dir, and when its log is rewritten."""

import pytest

from raykeeper.failover.redis import controller


@pytest.mark.parametrize(
    ("log", "state", "rewriting", "is_due"),
    [(50, 1, 0, False), (70, 1, 0, True), (70, 1, 1, False), (4000, 2000, 0, False), (2000, 500, 0, True)],
)
def test_a_log_far_larger_than_the_state_is_rewritten(log, state, rewriting, is_due):
    info = {"aof_current_size": log << 20, "used_memory_dataset": state << 20}
    info["aof_rewrite_in_progress"] = rewriting
    assert controller.is_rewrite_due({name: str(value) for name, value in info.items()}) == is_due


def test_only_what_redis_never_reads_again_is_removed(tmp_path):
    kept = {"appendonly.aof", "appendonlydir", "redis.conf", "sentinel.conf"}
    for name in (*kept, "dump.rdb", "temp-1798718400.77.rdb", "temp-rewriteaof-bg-77.aof"):
        (tmp_path / name).touch()
    controller.remove_drafts(tmp_path)
    controller.remove_snapshot(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == kept
