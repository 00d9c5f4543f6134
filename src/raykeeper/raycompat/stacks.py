"""What a Ray process's title and stacks say: whose code a thread is in, and what it waits for."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from raykeeper.records.stacks import CodeFrame, Stack

PYTHON = "Python's standard library"
IDLE = "IDLE"
_PLUMBING = (PYTHON, "ray", "raykeeper")
_INSTALLED = re.compile(r"(?:site|dist)-packages/(?!.{0,500}-packages/)(?P<name>\w{1,100})")
# Ray unpacks a `working_dir` and `py_modules` here. What follows is the path that the user knows.
_UPLOADED = re.compile(r"^.{0,500}/runtime_resources/(?:working_dir|py_modules)_files/[^/]{1,200}/")
_STANDARD = re.compile(r"^<frozen |(?:^|/)lib(?:64)?/python\d\.\d{1,2}t?/|/Lib/")
# These are often run from a checkout. A folder of the user's may have the same name, but not the same parts.
_CHECKED_OUT = re.compile(
    r"(?:^|/)(?P<name>"
    r"raykeeper(?=/raycompat/shim/)|"
    r"ray(?=/(?:_private|_common|_raylet|includes|\w{1,20}/_internal|serve/_private|train/v2"
    r"|util/(?:tracing|collective|client|queue|actor_pool)|dashboard/modules|autoscaler/|actor\.py$"
    r"|tune/(?:tuner?\.py|execution|impl|trainable)|serve/(?:api|handle)\.py|data/(?:dataset|iterator)\.py))"
    r"|(?<=python/)ray(?=/)"
    r"|torch(?=/(?:_\w|nn/|distributed/|utils/|autograd/|cuda/|optim/|multiprocessing/|serialization))"
    r"|vllm(?=/(?:v1|engine|entrypoints|executor|worker|model_executor|distributed|config|utils|platforms)\b)"
    r"|sglang(?=/srt/)|megatron(?=/core/)|deepspeed(?=/(?:runtime|comm|ops)/)"
    r"|verl(?=/(?:trainer|workers|single_controller|utils|models|experimental|protocol)\b)"
    r"|openrlhf(?=/(?:trainer|models|cli|utils)/)|transformers(?=/(?:models/|utils/|modeling_|generation/))"
    r"|pandas(?=/(?:core|_libs|io)/)|numpy(?=/(?:_core|core|lib|linalg)/)|pyarrow(?=/)|_pytest(?=/))"
)
_RAYS_OWN_DRIVER = re.compile(r"ray-dashboard|ray::\w*Agent|.*/ray/(?:dashboard|autoscaler|util/client)/")
_RANK = re.compile(r"/memfd:raykeeper-rank-(\d{1,9}) ")
_COLLECTIVE = re.compile(
    r"torch/distributed/(?:distributed_c10d|rendezvous|_functional_collectives)\.py|horovod/"
    r"|ray/util/collective/|ray/train/.*(?:collective|checkpoint/sync_actor)|deepspeed/comm/"
)
_TRAINS_REPORT = re.compile(r"ray/train/.*(?:train_fn_utils|session)\.py")
_TRANSFER = re.compile(r"(?:socket|ssl|selectors|socketserver|subprocess)\.py|(?:http|urllib3?|asyncio)/")
_CHILDREN = re.compile(r"multiprocessing/|subprocess\.py|concurrent/futures/|torch/utils/data/")
_POLLS = re.compile(r"multiprocessing/")  # It wakes by a timer, and not because data has come.
_SERVING = re.compile(r"ray/serve/(?:api|scripts)\.py")
_STORING = re.compile(r"ray/train/.*storage\.py|pyarrow/|fsspec/")
_AROUND_EVERY_METHOD = "ray/util/tracing/"  # Of an actor, whoever calls it.
_EVENT_LOOP = "AsyncIO Thread"
QUEUE_ACTOR = "_QueueActor"
# The calls with which Ray's libraries watch over work, whether or not that moves.
_HOUSEKEEPING = re.compile(
    r"\.(?:poll_status|check_health|ping|listen_for_change|get_next|__ray_ready__|record_\w+|get_node_\w+)$"
    r"|^(?:JobSupervisor|ServeController|ProxyActor|TrainStateActor|_StatsActor|\w*AutoscalingCoordinator\w*"
    r"|AutoscalingRequester|PlacementGroupCleaner|DatasetManager|ActorLocationTracker)\."
)

Wait = Literal["collective", "ray", "transfer", ""]


@functools.lru_cache(4096)
def owner_of(path: str) -> tuple[str, str]:
    """The library that a file is part of, and its path within that. Both are empty for the user's code."""
    if package := _INSTALLED.search(path) or _CHECKED_OUT.search(path):
        return package["name"], path[package.start("name") :]
    if standard := _STANDARD.search(path):
        return PYTHON, path if path.startswith("<") else path[standard.end() :]
    folder, _, name = path.rpartition("/")
    if folder.endswith("/bin") and "." not in name:  # A package's console script.
        return name, name
    if name.endswith((".pyx", ".pxi")) and not path.startswith("/"):
        return path.partition("/")[0] if folder else "a compiled module", path
    return "", ""


def as_the_user_knows(path: str) -> str:
    return _UPLOADED.sub("", path, 1)


def title_of(arguments: Sequence[str]) -> str:
    """A worker's task or actor. A driver's command line may hold secrets, and is never taken."""
    title = arguments[0].strip() if arguments else ""
    return title.removeprefix("ray::")[:200] if title.startswith("ray::") else ""


def is_rays_own_driver(arguments: Sequence[str]) -> bool:
    return any(map(_RAYS_OWN_DRIVER.match, arguments[:3]))


def rank_among(open_files: Iterable[str]) -> int | None:
    """As `raycompat/shim/torch_rank.py` shows it."""
    return next((int(found[1]) for found in map(_RANK.match, open_files) if found), None)


def is_housekeeping(task_name: str) -> bool:
    return _HOUSEKEEPING.search(task_name) is not None


def guilty_frame(stack: Stack) -> CodeFrame | None:
    """The innermost of the user's frames, or else of any library's but Ray's and Python's."""
    own = [frame for frame in stack if owner_of(frame.file)[0] not in _PLUMBING]
    return next((frame for frame in own if not owner_of(frame.file)[0]), own[0] if own else None)


def is_in_a_task(stack: Stack, thread: str) -> bool:
    """Whether Ray called the code that it is in, unlike that of a thread which the code has started."""
    if (guilty := guilty_frame(stack)) is None:
        return False
    callers = (owner_of(one.file) for one in stack[stack.index(guilty) :])
    return is_event_loop(thread) or any(
        owner == "ray" and not path.startswith(_AROUND_EVERY_METHOD) for owner, path in callers
    )


def is_event_loop(thread: str) -> bool:
    """Whether it is the one thread on which all methods of an async actor run."""
    return thread.startswith(_EVENT_LOOP)


def is_in_an_executor(stack: Stack) -> bool:
    return any(owner_of(frame.file)[1] == "concurrent/futures/thread.py" for frame in stack)


def is_a_loop_of_the_users(stack: Stack, thread: str) -> bool:
    """An event loop that the program runs on a thread. Its coroutines have no frames, and nor has uvloop."""
    return bool(stack) and not is_event_loop(thread) and all(owner_of(one.file)[0] == PYTHON for one in stack)


def python_waits_in(stack: Stack) -> set[str]:
    """The functions of Python's own that the user's innermost frame has called, as `Queue.join`."""
    return {frame.function for frame in _inside(stack) if owner_of(frame.file)[0] == PYTHON}


def is_in_backward(stack: Stack) -> bool:
    """There `DistributedDataParallel` waits for the other ranks' gradients."""
    return any(owner_of(frame.file)[1].startswith("torch/autograd/") for frame in stack[:1])


def is_at_rays_queue(stack: Stack) -> bool:
    return any(owner_of(frame.file)[1] == "ray/util/queue.py" for frame in stack)


def may_wait_for_a_child(stack: Stack) -> bool:
    return any(_CHILDREN.match(owner_of(frame.file)[1]) for frame in _inside(stack))


def _inside(stack: Stack) -> list[CodeFrame]:
    """The frames that the user's innermost has called, or all if there is none."""
    guilty = guilty_frame(stack)
    is_users = guilty is not None and not owner_of(guilty.file)[0]
    return list(itertools.takewhile(lambda frame: not is_users or frame != guilty, stack))


def is_in_a_library(stack: Stack) -> bool:
    """Whether the user's code has called something other than Python's own modules."""
    inner = next((one for one in stack if owner_of(one.file)[0] != PYTHON), None)
    return inner is not None and bool(owner_of(inner.file)[0])


def wait_in(stack: Stack) -> tuple[Wait, str]:
    """What the innermost call waits for, as far as its frames tell, and the name of that call."""
    inner = _inside(stack)
    paths = [(owner_of(frame.file)[1], frame.function.rpartition(".")[2]) for frame in inner]
    calls = [
        function
        for path, function in paths
        if _COLLECTIVE.match(path) or (function == "report" and _TRAINS_REPORT.match(path))
    ]
    if calls and any(_STORING.match(path) for path, _ in paths):
        return "", ""  # A `report` that is saving its checkpoint waits for no rank.
    if calls:
        return "collective", calls[-1]
    libraries = (owner for frame in inner if (owner := owner_of(frame.file)[0]) not in (PYTHON, "raykeeper"))
    if next(libraries, "") == "ray" and not any(_SERVING.match(path) for path, _ in paths):
        names = {function for _, function in paths}
        return "ray", "ray.get" if "get_objects" in names else "ray.wait" if "wait" in names else "Ray"
    is_transfer = any(_TRANSFER.match(path) for path, _ in paths)
    return ("transfer" if is_transfer and not any(_POLLS.match(path) for path, _ in paths) else ""), ""
