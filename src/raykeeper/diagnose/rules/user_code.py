"""Exceptions that the user's own code raised, and libraries that do not fit together."""

from __future__ import annotations

import re
from itertools import takewhile

from raykeeper.diagnose.text.advice import for_an_exception
from raykeeper.diagnose.text.passage import Passage
from raykeeper.diagnose.text.signs import Cause, Sign, SignDepth, SignHit, hit_of, look_for, raised_in
from raykeeper.diagnose.text.tracebacks import PrintedException, innermost
from raykeeper.raycompat.stacks import PYTHON

_MISSING_FROM = re.compile(
    r"(?:cannot import name '\w{1,200}' from|module(?= '[\w.]{1,200}' has no attribute)"
    r"|No module named(?= '\w{1,100}\.)) '(?P<package>\w{1,100})"
)
_MISSING_ATTRIBUTE = re.compile(
    r"(?:type object '\w{1,100}'|'(?!NoneType)_?[A-Z]\w{0,100}' object) has no attribute"
)
_WRONG_CALL = re.compile(
    r"got an unexpected keyword argument|missing \d{1,2} required (?:positional|keyword-only)"
    r"|takes (?:from \d{1,2} to )?\d{1,2} positional arguments? but"
)


def _libraries(raised: PrintedException) -> list[str]:
    """Those on the stack below the user's last frame, the innermost first."""
    below = takewhile(lambda frame: frame.library, reversed(raised.frames))
    return list(dict.fromkeys(frame.library for frame in below if frame.library != PYTHON))


def _lacks_a_name(passage: Passage) -> SignHit | None:
    """One library looks in another, which is installed, for something that is not there."""
    raised = innermost(passage)
    missing = _MISSING_FROM.match(raised.message) if raised else None
    if raised is None or missing is None:
        return None
    users = [library for library in _libraries(raised) if library != missing["package"]]
    # Ray imports the user's own modules as it unpickles, and those are not installed libraries.
    if not users or (users[0] == "ray" and (raised.type == "ModuleNotFoundError" or _unpickles(raised))):
        return None
    if raised.library == missing["package"] and raised.frames[-1].function != "__getattr__":
        return None
    fix = f"Install versions of {users[0]} and {missing['package']} that were released for each other."
    return hit_of(passage, raised, fix)


def _unpickles(raised: PrintedException) -> bool:
    return any("serialization" in frame.file or "function_manager" in frame.file for frame in raised.frames)


def _has_another_interface(passage: Passage) -> SignHit | None:
    """Between two libraries, an object lacks an attribute or a function takes other arguments."""
    raised = innermost(passage)
    if raised is None or raised.type not in ("AttributeError", "TypeError"):
        return None
    libraries = [library for library in _libraries(raised) if library != "ray"]
    is_a_call = bool(_WRONG_CALL.search(raised.message))
    if not libraries or not (is_a_call or _MISSING_ATTRIBUTE.match(raised.message)):
        return None
    # What a library passes on with * may be the user's own arguments.
    source = passage.lines[max(0, raised.line - 2) : raised.line]
    if is_a_call and any("*" in line.text for line in source):
        return None
    if len(libraries) < 2 and not is_a_call:
        return None
    names = " and ".join(reversed(libraries[:2])) if libraries[1:] else f"{libraries[0]} and what it calls"
    return hit_of(passage, raised, f"Check that the versions of {names} were released for each other.")


SKEW = Cause(
    "library-version-skew",
    "Two installed libraries do not fit together.",
    "Install versions that were released for each other, the same on every node. `pip check` lists the "
    "conflicts that packages declare.",
    SignDepth.LIBRARY + 2,
    [
        Sign(_lacks_a_name, says="{described}"),
        Sign(
            r"\.so[.\d]{0,12}: undefined symbol|version `(?:glibcxx|cxxabi|glibc)_[\d.]{1,10}' not found"
            r"|operator torchvision::nms does not exist|were compiled with different cuda",
            says="A compiled module was built for another version of a library that it uses.",
            unless_warned=True,
        ),
        Sign(
            r"numpy\.(?:dtype|ndarray) size changed, may indicate binary|multiarray failed to import"
            r"|_array_api not found|no module named 'numpy\._core",
            says="A package was built for another major version of NumPy.",
            unless_warned=True,
        ),
        Sign(
            "descriptors cannot (?:not )?be created directly|detected (?:incompatible|mismatched) protobuf"
            "|the generated code in .{1,100}? depends on grpcio",
            says="Generated code does not fit the installed protobuf or grpcio.",
            unless_warned=True,
        ),
        Sign(
            "is required for a normal functioning of this module, but found"
            "|is already used by a transformers config|transformers does not recognize this architecture"
            r"|vllm version [\w.+]{1,40} not supported|is installed with version [\w.+]{1,40}, which is less"
            "|does not match flashinfer version|is not a valid sentinel",
            unless_warned=True,
        ),
        Sign(_has_another_interface, "possible", "{described}", depth=SignDepth.EXCEPTION - 2),
    ],
    to_settle="Compare `pip list` on that node with the versions that each library's release asks for.",
)


def _hit(passage: Passage, raised: PrintedException) -> SignHit:
    return hit_of(passage, raised, for_an_exception(raised))


def _own_error(passage: Passage) -> PrintedException | None:
    raised = innermost(passage)
    return None if raised is None or raised.is_echo else raised


def raised_in_a_task(passage: Passage) -> SignHit | None:
    raised = _own_error(passage)
    return _hit(passage, raised) if raised and (raised.remote or raised.link == "quoted") else None


def raised_in_a_constructor(passage: Passage) -> SignHit | None:
    raised = innermost(passage)
    if raised is None or not raised.remote:
        return None
    is_a_replicas = raised.remote.endswith((".initialize_and_get_metadata", ".is_initialized"))
    if is_a_replicas or look_for("(?:error|exception) raised in (?:its )?creation task", passage):
        return _hit(passage, raised)
    return None


def raised_in_the_driver(passage: Passage) -> SignHit | None:
    raised = _own_error(passage)
    return _hit(passage, raised) if raised and raised.where and not raised.by_ray else None


def raised_somewhere(passage: Passage) -> SignHit | None:
    raised = innermost(passage)
    is_autoscalers = raised and raised.type == "Error" and "No available node types" in raised.message
    return _hit(passage, raised) if raised and not is_autoscalers else None


CAUSES = (
    Cause(
        "user-exception",
        "Your code, or a library that it called, raised an exception.",
        "Read the whole traceback: its last error, and the last frame in your own code.",
        SignDepth.EXCEPTION,
        [
            Sign(raised_in_a_task, says="{described}"),
            Sign(
                r"raytaskerror\((?!ray|actor(?:died|unavailable)|workercrashed)(?P<type>[\w.]{1,100})\)",
                says="A task raised {type}.",
                depth=SignDepth.SYMPTOM + 6,
            ),
            # What is left of a traceback that was cut short.
            Sign(
                r"(?:raytaskerror|unhandled error (?:from worker|\(suppress .{1,60}?\))): ray::"
                "|raytaskerror traceback",
                "possible",
                depth=SignDepth.HINT + 2,
            ),
            Sign(raised_in_the_driver, says="{described}", depth=SignDepth.WARNING - 1),
            Sign(raised_somewhere, "possible", says="{described}", depth=SignDepth.HINT + 1),
        ],
    ),
    Cause(
        "actor-init-error",
        "An actor's constructor raised an exception.",
        "Read the constructor's traceback in the actor's .err log, or the replica's under logs/serve. "
        "`max_restarts` does not retry a constructor.",
        SignDepth.EXCEPTION - 1,
        [
            Sign(raised_in_a_constructor, says="{described}"),
            Sign("(?:error|exception) raised in (?:its )?creation task"),
            Sign(
                r"the deployment (?:failed to start(?: deployment actors)?|constructor failed) \d{1,3} times",
                depth=SignDepth.SYMPTOM,
            ),
            Sign(r"exception in replica.{0,200}?will be stopped", "possible", depth=SignDepth.SYMPTOM),
            Sign("there was an exception in the initialization method"),
        ],
    ),
    Cause(
        "import-error",
        "A module that the code needs cannot be imported where it runs.",
        "Install it on every node, or ship it: `runtime_env={'working_dir': '.'}`, `py_modules` or `pip`. "
        "A driver's `sys.path` does not reach other machines.",
        SignDepth.LIBRARY + 3,
        [
            Sign(
                r"(?:modulenotfounderror|importerror|system error): no module named ['\"]?"
                r"(?P<module>[\w.]{1,200})['\"]",
                says="The module {module} cannot be imported where the code runs.",
                unless_warned=True,
            ),
            Sign(
                r"(?<!except)(?:modulenotfounderror|importerror):"
                r"|raytaskerror\((?:modulenotfound|import)error\)",
                unless_warned=True,
            ),
            Sign("failed to import on the worker|the actor with name .{1,200}? failed to be imported"),
            # Ray stands this in for an actor class that it could not load.
            Sign(
                r"in temporary_actor_method|_create_fake_actor_class\.<locals>", depth=SignDepth.EXCEPTION - 2
            ),
            Sign(
                r"no module named ['\"](?!vllm\.(?:_version|commit_id))",
                "possible",
                depth=SignDepth.HINT + 3,
                unless_warned=True,
            ),
        ],
    ),
    Cause(
        "pickle-error",
        "Something that Ray must send between processes cannot be pickled or unpickled.",
        "Make locks, connections and generators inside the task or actor rather than passing them. "
        "`ray.util.inspect_serializability(obj)` finds the culprit. Use the same library versions on all "
        "nodes.",
        SignDepth.LIBRARY + 4,
        [
            Sign(
                r"cannot pickle '(?P<type>[^']{1,200})'",
                says="An object of type {type} cannot be pickled, so Ray cannot send it.",
            ),
            Sign(r"could not serialize the (?:argument|function|actor|put value)|can't pickle|cannot pickle"),
            Sign(
                r"(?:un)?picklingerror|cannot be pickled|fail serialization:|was found to be non-serializable"
            ),
            Sign(r"can't get (?:local object|attribute) '|unsupported pickle protocol|failed to unpickle"),
            Sign(
                r"cannot be converted to a python object for pickling|no default __reduce__"
                r"|unserializableexception"
            ),
            Sign("should only be shared between processes through inheritance"),
            Sign("failed to (?:de)?serialize", "possible", depth=SignDepth.WARNING, unless_warned=True),
            Sign(
                raised_in("serialization.py", "cloudpickle/", "client_pickler.py"),
                says="Ray could not pickle or unpickle something: {error}",
                depth=SignDepth.EXCEPTION - 2,
            ),
            Sign(r"pickle\.loads\(|in _deserialize_pickle5_data", "possible", depth=SignDepth.SYMPTOM + 7),
        ],
    ),
    SKEW,
)
