"""The upkeep of a run that has stacks, and a request for more."""

import time

from raykeeper.archive.compaction import compact_run, is_gathered
from raykeeper.archive.stack_requests import ask_for_stacks
from raykeeper.history.archive import Archive
from raykeeper.history.stacks import stacks_of
from raykeeper.upkeep.prune import carry_out, plan_pruning
from raykeeper.upkeep.retention import DAY, RetentionPolicy
from raykeeper.upkeep.verify import verify
from tests.doubles.archives import add_node, run_key
from tests.doubles.recording import exported
from tests.doubles.sessions import tree
from tests.doubles.stacks import record_stacks, snapshot, stack_at


def prune(store):
    return list(carry_out(store, plan_pruning(store, RetentionPolicy(older_than=30 * DAY))))


def test_neither_is_damage_or_a_log_and_compaction_keeps_the_stacks(store, session, record, find):
    record_stacks(session, record, snapshot(stack_at(1)), snapshot(stack_at(2)))
    run = find().view.key
    ask_for_stacks(store, run, "asked")
    assert not is_gathered(store.entries(run.catalog))

    assert compact_run(store, run, time.time()).damage == []

    assert is_gathered(store.entries(run.catalog))
    assert verify(Archive(store)).damage == []
    assert exported(store)[0] == tree(session.logs)
    assert [group.frames for group in stacks_of(find()).groups] == [stack_at(2)]


def test_a_request_is_no_sign_of_life_and_brings_no_pruned_run_back(store):
    old = run_key(1)
    add_node(store, old, ended=time.time() - 40 * DAY)
    ask_for_stacks(store, old, "asked")
    assert [run.state for run in Archive(store).runs()] == ["ended"]
    assert [fate.expires for fate in prune(store)] == [True]

    ask_for_stacks(store, old, "asked")

    assert (Archive(store).runs(), verify(Archive(store)).runs, prune(store)) == ([], 0, [])
    assert [entry.key for entry in store.entries(old.catalog)] == [old.tombstone]


def test_a_request_alone_is_no_run(store, cli):
    add_node(store, run_key(1))
    ask_for_stacks(store, run_key(2), "asked")

    cli("compact")

    assert [run.id for run in Archive(store).runs()] == [Archive(store).find().id] == [run_key(1).run]
    assert (verify(Archive(store)).damage, prune(store)) == ([], [])
