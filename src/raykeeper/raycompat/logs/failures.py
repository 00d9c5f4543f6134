"""Where and how Ray reports a failure, and which of its reports are none."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from raykeeper.raycompat.state.schemas import Row
from raykeeper.raycompat.state.tasks import TaskRecord

# Errors, fatal checks, signals and their stacks' banners, in C++ and Python logs.
NOTABLE_LINE = re.compile(
    rb" [EC] \d+ \d+\] |\tERROR |\tCRITICAL |eceived SIGTERM|\*\*\* SIG|Raylet is terminated|Error: "
    rb"|WrongClusterID|marked as dead|what\(\):|Drain raylet RPC has received"
    rb'|"levelname": ?"(?:[EC]|ERROR|CRITICAL)"'
)
NODE_DEATH_LINE = re.compile(rb"death reason = |Node is dead because the health check failed")
# Serve, Train and Data pin actors to the head with this request. No node has it while a head restarts.
FOR_THE_HEAD = r"\{'?node:__internal_head__'?:\s?0\.\d{1,6}\}(?:\*\d{1,9})?"
UNPLACEABLE = re.compile(
    rb"No available node types can fulfill(?! resource requests? (?:%(head)b, )?%(head)b\.)"
    rb"|infeasible resource requests"
    # Ray says this of work that asks for nothing too, while no node has joined yet.
    rb"|cannot be scheduled right now(?!\. It requires (?:\{\}|%(head)b))" % {b"head": FOR_THE_HEAD.encode()}
)
SCHEDULING_LOGS = ("monitor.log", "raylet.out", "gcs_server.out")
WORKER_ERRORS = ("WORKER_DIED", "ACTOR_DIED", "ACTOR_UNAVAILABLE", "OUT_OF_MEMORY")
DEATHS = (*WORKER_ERRORS, "NODE_DIED", "LOCAL_RAYLET_DIED")

ENTRYPOINT_EXIT = re.compile(rb"entrypoint command exited with code -?\d")
DRAIN_REQUEST = "Drain raylet RPC has received"
STRUCK_OFF = "The machine stopped answering, and"  # How a new head of ours begins its reason for a death.
NO_MAJORITY = "No majority:"  # How a head of ours says that it reaches too few peers.
TRIALS_FAILED = "Trials did not complete: ["  # Tune logs it as `fit` returns.
CLIENT_SERVER = "ray.util.client.server"
GOT_SIGTERM = "The process receives a SIGTERM"
CONNECTED = re.compile(r"Connected to Ray cluster|Started a local Ray instance")
SUPERVISOR = "JobSupervisor"  # The actor that runs a submission's entrypoint, in a job of Ray's own.
_ID = re.compile(r"(?<![0-9a-f])(?:[0-9a-f]{56}|[0-9a-f]{32})(?![0-9a-f])")
_RANK_OF_A_PID = re.compile(r"\(ip=(?P<ip>[^,]{1,253}), pid=(?P<pid>\d{1,9})\) world_rank=(?P<rank>\d{1,6})")
_HOUSEKEEPING = re.compile(r"(?:_\w{1,100}|ServeController|ActorLocationTracker)\.")
_ONE_REQUEST = re.compile(r"(?:resource requests?|It requires) \{([^{}]*)\}(?:\*\d+)?(?:\.| for)")
_RESOURCE = re.compile(r"([\w:./-]{1,200}?)'?: (\d+(?:\.\d+)?(?:e[+-]?\d+)?)")
_EXIT_CODE = re.compile(r"entrypoint command exited with code (-?\d{1,3})")
_FRAME = re.compile(r'File "[^"\n]{1,500}", line \d{1,9}')
_DRAIN = re.compile(
    r"(?:AUTOSCALER_DRAIN_\w+, death message =|Drain reason message:) (.{1,300}?)(?: node_id=.*)?$"
)
_NODE_ID = re.compile(r'node_id(?:=|":")([0-9a-f]{40,56})')
_WORKER_ID = re.compile(r"Worker ID: ([0-9a-f]{40,56})")
_CHOSEN_PID = re.compile(r"\bpid=(\d{1,9})")
_GUESSES = re.compile(
    r" ?(?:Some common causes include|There are some potential root causes|This can happen when a).*",
    re.DOTALL,
)
_PREAMBLE = re.compile(r"by an unexpected system error\. To troubleshoot.{0,600}?(?=Worker PID)", re.DOTALL)
_INTENDED = re.compile(
    r"killed by `?ray\.kill|ray\.kill\(\)|exit_actor\(\)|went out of scope"
    r"|all references to the actor were removed"
    r"|[Jj]ob (?:finishes|has finished)|as driver exits"
    r"|INTENDED_(?:USER|SYSTEM)_EXIT|placement group was removed"
    r"|Task: [\w()]{1,80} was cancelled|This task or its dependency was cancelled|`ray\.cancel`"
    r"|worker reached max_calls|[Mm]ax_calls? has reached"
)
_TITLES = {"RAY_WORKER_FAILURE": "worker died"}

ATTEMPT_LINE = re.compile(rb"Task attempt [0-9a-f]{48} failed with error |: Task failed: ")
ENVIRONMENT_LINE = re.compile(rb"Failed to create runtime env for job ")
NO_ENVIRONMENT = "RUNTIME_ENV_SETUP_FAILED"
_ENVIRONMENT = re.compile(r"Failed to create runtime env for job ([0-9a-f]{8})")
_RECORD = re.compile(r"\[\d{4}-\d\d-\d\d |\[state-dump\]")
_ATTEMPT = re.compile(r"Task attempt (?P<task>[0-9a-f]{48}) failed with error (?P<type>[A-Z_]{1,80})")
_GAVE_UP = re.compile(r"task_id=(?P<task>[0-9a-f]{48}), task_name=(?P<name>.{0,300}?), job_id=")
_ATTEMPTS_NODE = re.compile(r"node ID: ([0-9a-f]{56})")
_NO_ACTOR = "f" * 24


def is_memory_kill(event: Row) -> bool:
    return event.get("source_type") == "RAYLET" and event.get("label") == "Out of Memory"


def chosen_pid(memory_kill: str) -> int | None:
    found = _CHOSEN_PID.search(memory_kill)
    return int(found[1]) if found else None


def dead_worker(event: Row) -> str | None:
    found = _WORKER_ID.search(event["message"]) if event.get("label") == "RAY_WORKER_FAILURE" else None
    return found[1] if found else None


def removed_node(event: Row) -> str | None:
    return event["custom_fields"].get("node_id") if event.get("label") == "RAY_NODE_REMOVED" else None


def node_in(line: str) -> str | None:
    found = _NODE_ID.search(line)
    return found[1] if found else None


def ids_in(text: str) -> list[str]:
    """Those of nodes, workers and actors, in their order."""
    return _ID.findall(text)


def is_a_train_worker(title: str) -> bool:
    return title.startswith("RayTrainWorker")


def ranks_in(text: str) -> dict[tuple[str, int], str]:
    """Ray Train's rank of each address and pid, from the list that it prints as it starts a group."""
    return {(found["ip"], int(found["pid"])): found["rank"] for found in _RANK_OF_A_PID.finditer(text)}


def is_end_of_a_death_notice(flat: str) -> bool:
    """Ray keeps only the end of a task's error, and ends its notice of a death with long guesses.

    `flat` is in lower case, without spaces.
    """
    return "raystop--force" in flat or "actorneverran" in flat or "actorisdeadbecause" in flat


def is_a_trial(task: str) -> bool:
    """Whether it is one of the calls in which Tune runs a trial's code."""
    return is_a_trials_step(task) or task.endswith((".__init__", ".restore", ".save"))


def is_a_trials_step(task: str) -> bool:
    """Each one that finishes has reported a result."""
    return task.endswith((".train", ".train_buffered"))


def new_head_in(verdict: str) -> str | None:
    """The peer whose election marked a node dead."""
    match = re.search(rf"{STRUCK_OFF} (\S+) became the head", verdict)
    return match[1] if match else None


def drain_message(line: str) -> str:
    """What whoever drained a node gave as the reason."""
    found = _DRAIN.search(line)
    return found[1].strip() if found else ""


def is_a_drain_by_hand(death: str) -> bool:
    """Whether a node went as idle on somebody's word other than the autoscaler's."""
    reason = drain_message(death)
    return "AUTOSCALER_DRAIN_IDLE" in death and bool(reason) and "idle for" not in reason


def is_infeasible(complaint: str) -> bool:
    """Whether no node could ever run it, as opposed to none being free."""
    return "cannot be scheduled right now" not in complaint


def could_be_about(complaint: str, wanted: Collection[str]) -> bool:
    """Whether a request that cannot be placed may be that of tasks which wait for these resources."""
    asked = _RESOURCE.findall(complaint.partition("{")[2].partition("}")[0])
    is_in_a_group = any("_group_" in name for name in wanted)
    return is_in_a_group or (bool(wanted) and all(name in wanted for name, _ in asked))


def would_fit(complaint: str, resources: Mapping[str, object]) -> bool:
    """Whether a node has all that a complaint asks for. False of several requests, or a placement group."""
    request = _ONE_REQUEST.search(complaint)
    asked = _RESOURCE.findall(request[1]) if request else []
    return bool(asked) and all(
        isinstance(has := resources.get(name), int | float) and has >= float(amount) for name, amount in asked
    )


def kind_of_error(message: str) -> tuple[str, ...]:
    """What tasks that failed alike have in common: the last frame, and the type of error after it."""
    frames = list(_FRAME.finditer(message))
    after = message[frames[-1].end() :].splitlines()[1:] if frames else []
    error = next((line for line in after if line[:1].strip()), "")
    return (frames[-1][0], error.partition(":")[0]) if frames else ()


def is_a_drivers_work(task: TaskRecord) -> bool:
    """Whether a driver submitted it, other than for the housekeeping of Ray's libraries."""
    is_a_drivers = (task.parent_task_id or "").startswith("f" * 40)
    return is_a_drivers and not _HOUSEKEEPING.match(task.func_or_class_name or "")


def is_failure(worker: Row) -> bool:
    return worker["exit_type"] in ("SYSTEM_ERROR", "NODE_OUT_OF_MEMORY", "USER_ERROR")


def is_rays_verdict(state_message: str | None) -> bool:
    return (state_message or "").startswith(
        ("Expected termination", "Unexpected termination", "Terminated due to")
    )


def is_intended(message: str) -> bool:
    """Whether an end was asked for. A traceback is the user's own text, whatever it mentions."""
    return "Traceback" not in message and _INTENDED.search(message) is not None


def without_boilerplate(message: str) -> str:
    """Leave out the guesses that Ray makes about every death."""
    return _PREAMBLE.sub("… ", _GUESSES.sub("", message))


def exit_code_in(supervisors_line: str) -> int | None:
    found = _EXIT_CODE.search(supervisors_line)
    return int(found[1]) if found else None


def is_an_exit(job_message: str) -> bool:
    """Whether all that Ray says of a failed job is that its entrypoint exited."""
    return job_message.startswith(("Job entrypoint command failed", "Job failed due to an application error"))


def own_words(job_message: str) -> str:
    """Ray appends the end of the job's output to its message."""
    return job_message.partition("last available logs")[0]


def node_died(state_message: str) -> bool:
    return state_message.startswith("Unexpected termination")


def node_left(state_message: str) -> bool:
    """Whether it was stopped, drained or scaled away."""
    return is_rays_verdict(state_message) and not node_died(state_message)


def event_title(event: Row) -> str | None:
    """None for the removal of a node, which the table of nodes tells better."""
    label = str(event.get("label") or event.get("severity"))
    if label == "RAY_NODE_REMOVED":
        return None
    return _TITLES.get(label) or label.removeprefix("RAY_").replace("_", " ").lower()


class FailedAttempt(NamedTuple):
    """One failed attempt of a task, as a log tells of it."""

    line: int  # Its position among those given.
    task: str
    error_type: str
    message: str
    node: str | None
    actor: str | None
    name: str | None  # Ray names a task only as it gives up on it.


def attempts_in(lines: Sequence[str]) -> Iterator[FailedAttempt]:
    names = {found["task"]: found["name"] for line in lines if (found := _GAVE_UP.search(line))}
    for position, line in enumerate(lines):
        if found := _ATTEMPT.search(line):
            task, node = found["task"], _ATTEMPTS_NODE.search(line)
            message = line.partition('error_message: "')[2].removesuffix('"').replace("\\n", "\n")
            actor = None if task[16:].startswith(_NO_ACTOR) else task[16:]
            yield FailedAttempt(
                position, task, found["type"], message, node[1] if node else None, actor, names.get(task)
            )


def failed_environments_in(lines: Sequence[str]) -> dict[str, tuple[int, int]]:
    """For each job, the range of lines that holds the raylet's last error about a runtime_env."""
    starts = {found[1]: at for at, line in enumerate(lines) if (found := _ENVIRONMENT.search(line))}
    return {
        job: (
            start,
            next((at for at in range(start + 1, len(lines)) if _RECORD.match(lines[at])), len(lines)),
        )
        for job, start in starts.items()
    }
