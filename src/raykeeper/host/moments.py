"""Times as people type them: an age, a time of day, or a date."""

from __future__ import annotations

import re
from datetime import datetime

# Capital M is left out, as it could mean months.
SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}


def parse_moment(text: str, now: float) -> float:
    """Seconds since the epoch. Raises `ValueError`."""
    text = text.strip()
    if (age := re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([a-z])", text)) and age[2] in SECONDS_IN:
        return now - float(age[1]) * SECONDS_IN[age[2]]
    if re.fullmatch(r"@\d{1,11}(\.\d+)?|\d{10}(\.\d+)?", text):
        return float(text.lstrip("@"))
    if clock := re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d))?", text):
        hour, minute, second = (int(part or 0) for part in clock.groups())
        days = (datetime.fromtimestamp(now - back * 86400) for back in (0, 1))
        today, yesterday = (
            day.replace(hour=hour, minute=minute, second=second, microsecond=0) for day in days
        )
        return (today if today.timestamp() <= now else yesterday).timestamp()
    # Ray's logs put a comma before the milliseconds, and Python 3.10 does not know Z.
    return datetime.fromisoformat(text.replace(",", ".").replace("Z", "+00:00")).timestamp()
