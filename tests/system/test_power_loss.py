"""A task's log outlives the machine that it ran on."""

import pytest

from tests.testbed.power_loss import lose_power


@pytest.mark.parametrize("store", ["directory", "minio"])
def test_another_machine_reads_the_log_of_a_worker_that_lost_power(network, store):
    loss = lose_power(network, store)

    assert [line.number for line in loss.archived] == list(range(len(loss.archived)))
    assert loss.archived == loss.written[: len(loss.archived)]
    assert loss.awaited in loss.archived

    assert loss.followed
    first = loss.followed[0].number
    assert loss.followed == loss.written[first : first + len(loss.followed)]
