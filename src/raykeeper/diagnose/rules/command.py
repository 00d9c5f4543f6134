"""How a command ends when no part of Ray is at fault."""

from __future__ import annotations

from raykeeper.diagnose.text.advice import for_an_exception
from raykeeper.diagnose.text.passage import Passage
from raykeeper.diagnose.text.signs import Cause, Sign, SignDepth, SignHit, hit_of
from raykeeper.diagnose.text.tracebacks import exceptions_in

_WHERE_TO_LOOK = {
    "TuneError": "Read error.txt in the directory of each trial that failed.",
    "ChildFailedError": "Read the output of the rank that it names as the root cause, above its summary.",
}


def _points_elsewhere(passage: Passage) -> SignHit | None:
    """A wrapper whose contents are missing, or an error of Ray's that no rule knows."""
    left = [one for one in exceptions_in(passage) if (one.is_wrapper or one.is_rays_type) and not one.aside]
    if not left:
        return None
    last = left[-1]
    fix = _WHERE_TO_LOOK.get(last.type.rpartition(".")[2], "") if last.is_wrapper else for_an_exception(last)
    return hit_of(passage, last, fix)


_NO_PROGRAM = "The shell found no program {program}."
_INSTALL_IT = (
    "Check its spelling, and that it is installed and on PATH where the command runs. A submitted job runs "
    "on the cluster, and has your files only if `--working-dir` sends them."
)

CAUSES = (
    Cause(
        "interrupted",
        "Ctrl-C, SIGTERM or SIGHUP ended the command.",
        "If nobody meant to stop it, find the sender: a time limit, a closed terminal or a deleted pod.",
        SignDepth.EXCEPTION + 1,
        [
            # People also press Ctrl-C because of what the rest of the text shows.
            Sign("^keyboardinterrupt", says="Ctrl-C ended the command.", depth=SignDepth.HINT + 1),
            Sign(
                r"stop signal received \(e\.g\. via sigint",
                says="Ctrl-C ended a Tune run.",
                depth=SignDepth.HINT,
            ),
            Sign(
                r"signalexception: process \d{1,9} got signal: (?:1|2|15)(?!\d)", depth=SignDepth.WARNING - 2
            ),
        ],
    ),
    Cause(
        "bad-usage",
        "The program refused its arguments.",
        "Correct the command line. The program's `--help` lists what it takes.",
        SignDepth.LIBRARY + 5,
        [
            # A parser that runs inside a worker reads Ray's arguments, and ends the worker.
            Sign(
                r": error:(?<!default_worker\.py:error:) (?:unrecognized arguments:|ambiguous option:"
                r"|the following arguments are required:|argument [\w/-]{1,80}:|one of the arguments)"
            ),
            Sign(
                r"for help\..{0,100}?(?:no such (?:option|command)|missing (?:option|argument)"
                r"|invalid value for|got unexpected extra argument)|error: no such option: -"
            ),
            Sign(
                r"could not (?:override '[^']{1,200}'\.|append to config\. an item)|error parsing override '"
                r"|see https://hydra\.cc/docs/[\w.]{1,10}/advanced/override_grammar",
                says="Hydra refused an override on the command line.",
                fix="Check the key against this version's config. A new key needs a leading `+`.",
            ),
            Sign(
                "arguments are not used by the hfargumentparser|fatal flags parsing error"
                "|could not consume arg:"
            ),
        ],
    ),
    Cause(
        "entrypoint-not-found",
        "The script or program to run does not exist.",
        "Check its path from the directory where it runs. A submitted job runs on the cluster, and has "
        "your files only if `--working-dir` sends them.",
        SignDepth.LIBRARY + 2,
        [
            Sign(
                r"can't open file '(?P<path>[^']{1,300})': \[errno 2\]",
                says="The script {path} does not exist where it was run.",
            ),
            # Ray's own installers run `python -m` too.
            Sign(
                r"python[\d.]{0,5}: (?:no module named \w|error while finding module specification)",
                depth=SignDepth.WARNING - 2,
            ),
            Sign(
                r"failed with exit code 127(?!\d)|executable file not found in \$path"
                r"|execve\(\): .{1,200}?no such file"
            ),
            # As `sh -c` says it. KubeRay's probes, not its commands, need wget.
            Sign(
                r"sh: (?:line )?1: (?!wget)(?P<program>[\w./-]{1,200}): (?:command )?not found",
                says=_NO_PROGRAM,
                fix=_INSTALL_IT,
                depth=SignDepth.PROCESS,
            ),
            # Start-up files print these too, and the shell goes on.
            Sign(
                r"sh: (?:(?:line )?\d{1,5}: )?(?P<program>[\w.-]{1,200}): (?:command )?not found$",
                says=_NO_PROGRAM,
                fix=_INSTALL_IT,
                depth=SignDepth.SYMPTOM + 9,
            ),
            Sign(
                r"sh: (?:(?:line )?\d{1,5}: )?[^:]{1,200}: (?:(?:command )?not found"
                r"|no such file or directory)$",
                depth=SignDepth.SYMPTOM + 9,
            ),
        ],
    ),
    Cause(
        "cancelled",
        "The program asked for the result of work that `ray.cancel` or `ray.kill` had ended.",
        "Do not wait for that result, or catch `TaskCancelledError` or `ActorDiedError` where you do.",
        SignDepth.SYMPTOM - 4,
        [
            Sign(r"taskcancellederror(?:\)|:|$)"),
            Sign(
                r"it was killed by `?ray\.kill",
                depth=SignDepth.SYMPTOM - 1,
                says="`ray.kill` ended the actor.",
            ),
            Sign(
                "dead because all references to the actor were removed",
                says="Ray ended the actor because no handle to it was left.",
                fix="Keep the actor's handle for as long as you need its results.",
            ),
            Sign(
                "taskplacementgroupremoved|actorplacementgroupremoved"
                "|(?:because|since) (?:its|the) placement group was removed",
                says="The work's placement group was removed.",
                fix="Find what removed it. A placement group also goes when its creator exits, unless it is "
                "detached.",
            ),
        ],
    ),
    Cause(
        "hang",
        "Work is outstanding and nothing moves.",
        "See where each process waits, with `raykeeper stacks`. Look for actors that call each "
        "other, and for a rank that skipped a collective.",
        SignDepth.SYMPTOM + 3,
        [
            Sign(
                "ranks have not joined the collective operation|has not been called by all .{1,12}? workers",
                says="Some of Ray Train's workers wait for others that have not made the same call.",
                fix="Every rank must call `ray.train.report` the same number of times. See where the missing "
                "ranks are with `raykeeper stacks`.",
            ),
            Sign(
                "gettimeouterror: get timed out",
                "possible",
                "`ray.get` gave up waiting. This text does not show whether the work is stuck, waiting or "
                "only slow.",
                depth=SignDepth.SYMPTOM + 9,
            ),
        ],
    ),
    Cause(
        "unknown",
        "It failed, and the cause is not known.",
        "Read the end of the program's own output, then the .err logs of its workers, and `dmesg -T` on "
        "its nodes.",
        SignDepth.HINT + 5,
        [
            Sign(_points_elsewhere, "possible", "{described} This text does not show the cause."),
        ],
    ),
)
