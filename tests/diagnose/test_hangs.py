"""What is made of a job's stacks and open tasks, with no cluster."""

from dataclasses import replace

import pytest

from raykeeper.diagnose.ends.exits import finding
from raykeeper.diagnose.hangs.model import Claim, OpenTask, Standstill, party_of
from raykeeper.diagnose.hangs.verdict import judge, with_hangs
from raykeeper.history.stacks import ProcessStacks
from raykeeper.records.stacks import CodeFrame, ProcessSample, StackSnapshot, ThreadSample

_NOW = 10_000.0
_SITE = "/venv/lib/python3.11/site-packages"
_CALLER = CodeFrame(f"{_SITE}/ray/_private/worker.py", 1, "main_loop")
_GET = (CodeFrame(f"{_SITE}/ray/_private/worker.py", 9, "Worker.get_objects"),)
_QUEUE = (CodeFrame("/usr/lib/python3.11/queue.py", 171, "Queue.get"),)
_SOCKET = (CodeFrame("/usr/lib/python3.11/socket.py", 706, "readinto"),)
_POOL = (CodeFrame("/usr/lib/python3.11/multiprocessing/pool.py", 765, "ApplyResult.wait"),)
_BACKWARD = (CodeFrame(f"{_SITE}/torch/autograd/graph.py", 8, "_engine_run_backward"),)
_ASLEEP, _SPINNING = {"asleep": 70.0}, {"cpu": 1.0}
_LOCKED = {"inner": _QUEUE, "on_lock": True, **_ASLEEP}


def _collective(name="all_reduce"):
    return (CodeFrame(f"{_SITE}/torch/distributed/distributed_c10d.py", 5, name),)


def _party(title, line=None, inner=(), *, rank=None, silent=70.0, children=None, **thread):
    stack = (*inner, CodeFrame("/work/train.py", line, "f"), _CALLER) if line else (_CALLER,)
    threads = (ThreadSample(0, is_main=True, **{"still": 70.0, **thread}),)
    sample = ProcessSample(1, title == "driver", title, rank, threads, silent=silent, children=children)
    snapshot = StackSnapshot(_NOW, "stall", (sample,), (stack,))
    return party_of(ProcessStacks(sample, snapshot, "node", "host", f"{title}{rank or ''}", "01", rank), 60)


def _job(*parties, **known):
    defaults = {"last_progress": _NOW - 70, "capacity": {"node": {"CPU": 2}}, "nodes": ["node"]}
    return Standstill("run", ["01"], _NOW, 60, [_party("driver", 1, _GET), *parties], **defaults | known)


def _verdict(job):
    found = judge(job)
    return found and (found.cause, found.certainty, int(found.where.rpartition(":")[2]))


@pytest.mark.parametrize(
    ("waiter", "odd", "expected"),
    [
        (_ASLEEP, {"line": 7, **_LOCKED}, ("hang", "likely", 7)),
        (_SPINNING, {"line": 7, **_LOCKED}, ("hang", "likely", 7)),
        (_ASLEEP, {}, ("hang", "likely", 9)),  # It has returned.
        (_ASLEEP, {"line": 7, "inner": _collective("barrier"), **_ASLEEP}, ("hang", "likely", 7)),
        (_ASLEEP, {"line": 7, "inner": _BACKWARD, **_ASLEEP}, ("hang", "likely", 7)),
        (_ASLEEP, {"line": 7, **_ASLEEP}, ("hang", "possible", 7)),
        (_SPINNING, {"line": 7, **_SPINNING}, ("hang", "possible", 7)),
        (_ASLEEP, {"line": 7, "still": 0.0}, None),  # It evaluates.
        (_ASLEEP, {"line": 7, "inner": _SOCKET}, None),  # It downloads.
        ({}, {"line": 7}, None),  # Both go round a loop, and are met at their slowest lines.
    ],
)
def test_a_rank_that_is_elsewhere(waiter, odd, expected):
    waiters = [_party("Rank", 9, _collective(), rank=rank, **waiter) for rank in (0, 2, 3)]
    assert _verdict(_job(*waiters, _party("Rank", rank=1, **odd))) == expected


def test_a_rank_that_has_returned_from_an_asynchronous_collective():
    found = judge(_job(_party("Rank", 9, rank=0, on_lock=True, **_ASLEEP), _party("Rank", rank=1)))
    assert found.summary.startswith("Rank 1 (Rank) has returned from its work, while rank 0")


def test_an_actor_that_a_busy_driver_may_yet_feed_is_never_timed_out():
    sink, task = _party("Sink.drain", 7, **_LOCKED), OpenTask("t", "Sink.drain", "running", 0, actor="a")
    job = _job(tasks=[replace(task, worker="Sink.drain")])
    assert judge(replace(job, parties=[*job.parties, sink])).stuck_since
    assert judge(replace(job, parties=[_party("driver", 1, **_SPINNING), sink])).stuck_since is None


def test_another_jobs_tasks_do_not_hide_what_idle_actors_hold():
    holdings = [
        Claim("actor", "Env", [{"lic": 1}], "01", "node"),
        Claim("task", "t", [{"CPU": 2}], "02", "node"),
    ]
    request, capacity = Claim("actor", "Env", [{"CPU": 1, "lic": 1}], "01"), {"node": {"CPU": 2, "lic": 1}}
    found = judge(_job(requests=[request], holdings=holdings, capacity=capacity, is_fixed=True))
    assert (found.certainty, "the actor Env holds 1 lic" in found.summary) == ("certain", True)


def test_ranks_that_spin_on_a_result_of_nccls_wait_too():
    waiters = [_party("Rank", 9, rank=rank, **_SPINNING) for rank in (0, 2, 3)]
    found = judge(_job(*waiters, _party("Rank", 7, rank=1, **_LOCKED)))
    assert (found.subject, found.certainty) == ("rank 1 (Rank)", "likely")
    assert "ranks 0, 2-3 wait at /work/train.py:9" in found.summary


@pytest.mark.parametrize(
    ("workers", "known", "expected"),
    [
        ([_LOCKED], {}, ("hang", "likely", 7)),
        ([_ASLEEP], {}, ("hang", "possible", 7)),
        ([_LOCKED | {"inner": _POOL, "children": 70.0}], {}, ("hang", "likely", 7)),
        ([_LOCKED | {"inner": _POOL, "children": 0.0}], {}, ("hang", "possible", 7)),
        ([_LOCKED | {"children": 0.0}], {}, ("hang", "likely", 7)),  # A helper such as wandb's.
        ([_SPINNING], {}, ("hang", "possible", 7)),
        ([{"silent": 3.0}], {}, None),
        ([{"inner": _SOCKET}], {}, None),
        ([_LOCKED, {"still": 0.0}], {}, None),
        ([_LOCKED, _SPINNING], {}, ("hang", "possible", 7)),
        ([_LOCKED], {"last_progress": _NOW - 5}, None),
        ([{}], {"last_progress": None}, None),  # It may be one short task after another.
        ([], {}, None),
    ],
)
def test_one_long_call(workers, known, expected):
    assert _verdict(_job(*(_party("work", 7, **one) for one in workers), **known)) == expected


def test_a_computation_or_a_loop_is_never_timed_out():
    assert judge(_job(_party("work", 7), _party("other", 8, **_ASLEEP))).stuck_since is None
    assert judge(_job(_party("work", 7, _POOL, children=0.0, **_ASLEEP))).stuck_since is None
    assert judge(_job(_party("work", 7, **_SPINNING))).stuck_since is None
    assert judge(_job(_party("work", 7, **_ASLEEP))).stuck_since == _NOW - 70


def _threaded(title, *threads):
    """Each thread is its stack and its fields. The first is the main one."""
    samples = tuple(
        ThreadSample(at, is_main=not at, **{"still": 70.0, **fields})
        for at, (_, fields) in enumerate(threads)
    )
    sample = ProcessSample(1, title == "driver", title, None, samples, silent=70.0)
    snapshot = StackSnapshot(_NOW, "stall", (sample,), tuple(stack for stack, _ in threads))
    return party_of(ProcessStacks(sample, snapshot, "node", "host", title, "01", None), 60)


def _in(function, file, *lines):
    inner = (CodeFrame(f"/usr/lib/python3.11/{file}", 1, function),) if function else ()
    return (*inner, *(CodeFrame("/work/train.py", line, "f") for line in lines))


_STUCK = {"on_lock": True, **_ASLEEP}
_RESULT = _in("Future.result", "concurrent/futures/_base.py", 7)


@pytest.mark.parametrize("helper", [_in("Thread.run", "threading.py"), _in("", "", 20)])
def test_a_wait_for_a_thread_that_wakes_is_never_timed_out(helper):
    found = judge(_job(_threaded("work", ((*_RESULT, _CALLER), _STUCK), (helper, {}))))
    assert (found.certainty, found.stuck_since) == ("possible", None)


@pytest.mark.parametrize(
    ("threads", "expected"),
    [
        ([(_in("Queue.join", "queue.py", 7), _STUCK), (_in("Queue.get", "queue.py", 3), _STUCK)], 7),
        ([(_RESULT, _STUCK), (_in("", "", 11), _STUCK), (_in("", "", 8, 13), _STUCK)], 8),
        ([(_in("Event.wait", "threading.py", 7), _STUCK)], None),  # It keeps its actors alive.
        ([(_in("Thread.join", "threading.py", 7), _STUCK), (_in("Queue.get", "queue.py", 3), _STUCK)], None),
        ([(_RESULT, _STUCK), (_in("", "", 11), {})], None),
    ],
)
def test_a_driver_that_waits_for_itself(threads, expected):
    job = replace(_job(), parties=[_threaded("driver", *threads)])
    assert _verdict(job) == (expected and ("hang", "likely", expected))


def test_a_rank_that_raised_is_why_the_others_wait_at_the_rendezvous():
    waiter = _party("Trainer.fit", 9, _collective("init_process_group"))
    job = _job(waiter, _party("Trainer"), has_ended=True, has_failed=True)
    common = {"jobs": ("01",), "time": _NOW - 75}
    raised = replace(finding("user-exception", "likely", "", ""), workers=("Trainer",), **common)
    killed = replace(finding("worker-killed", "certain", "", ""), outcome="fatal", jobs=("01",), time=_NOW)
    ranked = with_hangs([killed, replace(raised, outcome="recovered")], [job], lambda _: True)
    assert [(one.cause, one.outcome) for one in ranked] == [
        (cause, "fatal") for cause in ("user-exception", "hang", "worker-killed")
    ]


def _task(name, state, parent=None):
    return OpenTask(name, name, state, _NOW - 70, "01", parent, name[0], name if state == "running" else None)


_CYCLE = [
    _task("A.step", "running"),
    _task("B.pull", "running", "A.step"),
    _task("A.get", "queued", "B.pull"),
]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], ("hang", "certain", 8)),
        ([_task("C.other", "running", "B.pull")], ("hang", "likely", 8)),
        ([_task("A.thread", "running")], None),  # When that ends, A is free.
    ],
)
def test_a_cycle(more, expected):
    others = [_party(task.name, 3, still=0.0) for task in more]
    job = _job(_party("A.step", 5, _GET), _party("B.pull", 8, _GET), *others, tasks=[*_CYCLE, *more])
    assert _verdict(job) == expected


@pytest.mark.parametrize(
    ("wanted", "holder", "expected", "words"),
    [
        ({"GPU": 1}, None, "certain", "which no node has"),
        ({"CPU": 3}, None, "certain", "no node has more than 2 CPU"),
        ({"CPU": 1}, ("actor", "01"), "certain", "the actor Env holds 2 CPU"),
        ({"CPU": 1}, ("placement group", "02"), "possible", "the placement group Env holds 2 CPU"),
        ({"CPU": 1}, ("task", "02"), None, ""),  # A queue.
        ({"CPU": 1}, None, None, ""),  # Its environment is being installed.
    ],
)
def test_work_that_waits_for_resources(wanted, holder, expected, words):
    holdings = [Claim(holder[0], "Env", [{"CPU": 2}], holder[1], "node")] if holder else []
    found = judge(_job(requests=[Claim("task", "infer", [wanted], "01")], holdings=holdings, is_fixed=True))
    assert (found and found.certainty) == expected
    assert not found or (found.cause == "unschedulable" and words in found.summary)


def _unread(worker, **sample):
    sample = ProcessSample(1, worker == "driver", error="Denied.", **sample)
    snapshot = StackSnapshot(_NOW, "stall", (sample,))
    return party_of(ProcessStacks(sample, snapshot, "node", "host", worker, "01", None), 60)


@pytest.mark.parametrize(
    ("quiet", "tasks", "expected"),
    [(70.0, [], "likely"), (5.0, [], None), (70.0, [_task("Env.step", "running")], None)],
)
def test_held_resources_are_named_when_yama_hides_the_driver(quiet, tasks, expected):
    job = _job(
        requests=[Claim("task", "infer", [{"CPU": 1}], "01")],
        holdings=[Claim("actor", "Env", [{"CPU": 2}], "01", "node")],
        unread=[_unread("driver", quiet=quiet), _unread("Env.step")],
        tasks=tasks,
        is_fixed=True,
    )
    found = judge(replace(job, parties=[]))
    assert (found and found.certainty) == expected
    assert not found or ("Env holds 2 CPU" in found.summary and "could not be read" in found.summary)


@pytest.mark.parametrize(
    ("call", "other", "expected"),
    [
        (_LOCKED, {"cause": "slurm-time-limit"}, ["hang", "slurm-time-limit"]),
        (_ASLEEP, {"cause": "slurm-time-limit"}, ["slurm-time-limit", "hang"]),
        (_LOCKED, {"cause": "user-exception"}, ["user-exception"]),
        (_LOCKED, {"cause": "kernel-oom", "outcome": "unknown", "time": _NOW - 75}, ["kernel-oom", "hang"]),
    ],
)
def test_a_hang_goes_before_its_end_and_after_its_beginning(call, other, expected):
    fields = {"outcome": "fatal", "time": _NOW, "jobs": ("01",), **other}
    known = replace(finding("unknown", "certain", "", ""), **fields)
    job = _job(_party("work", 7, **call), has_ended=True, has_failed=True)
    assert [found.cause for found in with_hangs([known], [job], lambda _: True)] == expected
