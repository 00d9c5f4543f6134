"""Changes to the script of Ray's front end. One that does not fit a version of Ray leaves it as it is."""

from __future__ import annotations

import re

# Of a job: the tabs of its log, which the front end otherwise has only for a submission.
LOG_TABS = "raykeeper_logs"
_ONLY_LIVE_NODES = re.compile(rb'(filter\(\(?(?:\w+=>|function\(\w+\)\{return))"ALIVE"===\w+\.raylet\.state')
_JOBS_TABS = re.compile(rb'("&fileName="\.concat\((\w+)\.job_id\).{0,60}?\{tabs:)(?=\["SUBMISSION"===)')
_FRESHNESS = re.compile(rb'if\(!\w+\)return"No data loaded";')
_ZONES = re.compile(rb'=\[(?=\{(?:\w+:"[^"]{0,60}",){0,3}value:"Etc/GMT\+12")')
_BROWSERS_ZONE = (
    b'{value:Intl.DateTimeFormat().resolvedOptions().timeZone,group:"System",country:"Browser Time",'
    b'utc:(new Date).toTimeString().replace(/.*(GMT...)(..).*/,"$1:$2")},'
)
_GRAFANA_TITLE = b'"Set up Prometheus and Grafana for better Ray Dashboard experience"'
_GRAFANA_ADVICE = re.compile(
    rb'"Time-series charts are hidden because[^"]*"(.{1,80}?href:)"https://docs\.ray\.io[^"]*"'
    rb'(.{1,80}?)"these instructions"(.{1,20}?)"to set them up[^"]*"'
)


def point_to_usage(script: bytes, *, has_pages: bool) -> bytes:
    """Ray tells whoever has no Grafana to set it up. Under `serve`, the run's page is one folder up."""
    script = script.replace(_GRAFANA_TITLE, b'"raykeeper has recorded what this cluster used"')
    if has_pages:
        words = rb'"CPU, memory, disk, network and GPUs over time are on"\1"../?show=usage"\2"its page"\3""'
        return _GRAFANA_ADVICE.sub(words, script)
    return script.replace(
        b'"Time-series charts are hidden because either Prometheus or Grafana server is not detected.'
        b' Follow"',
        b'"See it with `raykeeper usage`, or on the pages of `raykeeper serve`. For Grafana here, follow"',
    )


def offer_dead_nodes(script: bytes) -> bytes:
    """The Logs tab offers only live nodes, although the archive has the logs of the others."""
    return _ONLY_LIVE_NODES.sub(rb"\1!0", script)


def for_a_gateway(script: bytes) -> bytes:
    return point_to_usage(offer_dead_nodes(script), has_pages=False)


def for_an_archive(script: bytes) -> bytes:
    script = _JOBS_TABS.sub(rb"\1\2.%b||" % LOG_TABS.encode(), offer_dead_nodes(script))
    script = point_to_usage(script, has_pages=True)
    # It would say "Updated just now" of a run that ended long ago.
    script = _FRESHNESS.sub(rb'return"From the archive";\g<0>', script)
    # The box for the time zone is blank for any that is not in Ray's short list, such as UTC.
    return _ZONES.sub(lambda _: b"=[" + _BROWSERS_ZONE, script)
