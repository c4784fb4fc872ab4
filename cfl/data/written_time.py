"""One date and time in words or digits. dateutil does the parsing, but only of forms it cannot misread."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from dateutil import parser

DAY_AND_MONTH = (
    r"^(?P<before>(?:[A-Za-z]{2,9}\.?|\d{1,2}:[\d:]+ ?(?:[AaPp][Mm])?),? )?"  # a weekday or a time
    r"(?P<a>\d{1,2})(?:[./-] ?| )(?P<b>\d{1,2})(?:[./-] ?| )(?P<year>\d{4}|\d{2})(?P<end>$|[ ,T_])"
)
NUMERIC_DATE = re.compile(DAY_AND_MONTH, re.ASCII)
YEAR_FIRST = re.compile(r"(\d{4})[./-] ?(\d{1,2})[./-] ?(\d{1,2})(?!\d)")
CLOCK = re.compile(r"[ ,T]+(\d{1,2}):(\d\d)(?::(\d\d)(?:\.\d+)?)? ?(?:([AP])M)?", re.IGNORECASE)
MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
MAIL_OR_TWITTER = re.compile(
    r"(\w{3}, )?\d\d? \w{3} \d{4} \d\d:\d\d:\d\d [+-]\d{4}|\w{3} \w{3} \d\d \d\d:\d\d:\d\d [+-]\d{4} \d{4}"
)
# The zone names of RFC 5322, and some that have one meaning only, in hours from UTC.
ZONES = {"UT": 0, "UTC": 0, "GMT": 0, "Z": 0, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7}
ZONES |= {"MDT": -6, "PST": -8, "PDT": -7, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9}


def parse(text: str, day_first: bool) -> datetime:
    """One written time. Raises ValueError unless it has a year and a month that are beyond doubt."""
    if len(text) > 100:
        raise ValueError(text)
    try:
        return datetime.fromisoformat(text.replace(" UTC", "Z"))
    except ValueError:
        pass
    if MAIL_OR_TWITTER.fullmatch(text):
        moment = parsedate_to_datetime(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)  # -0000
    if match := NUMERIC_DATE.match(text):
        a, b, year = int(match["a"]), int(match["b"]), int(match["year"])
        year += 0 if len(match["year"]) == 4 else 2000 if year < 69 else 1900
        date = datetime(year, b, a) if day_first else datetime(year, a, b)
        text = f"{date:%Y-%m-%d} {match['before'] or ''} {text[match.end() :]}"
    if match := YEAR_FIRST.match(text):
        date = datetime(*map(int, match.groups()))  # type: ignore[arg-type]
        if not (rest := text[match.end() :].rstrip()):
            return date
        if (clock := CLOCK.fullmatch(rest)) and not (clock[4] and int(clock[1]) > 12):
            hour = int(clock[1]) % 12 + 12 * (clock[4] in "Pp") if clock[4] else int(clock[1])
            return date.replace(hour=hour, minute=int(clock[2]), second=int(clock[3] or 0))
        if not re.search(r"\d:\d|\d ?[AaPp]\.?[Mm]", rest):
            raise ValueError(text)
    elif not MONTH_NAME.search(text) and not re.fullmatch(r"\d{4}[-/]\d\d", text):
        raise ValueError(text)
    # dateutil would read GMT+0100 with the POSIX sign, and trips on a zone's name after its offset.
    text = re.sub(r"(GMT|UTC) ?(?=[+-]\d)|\(.*\)$|\[.*\]$|(?<=[+-]\d{4}) [A-Z]{3,5}$", " ", text)
    return parser.parse(text, default=datetime(1, 1, 1), tzinfos=_zone)  # without a year it is too early


def _zone(name: str | None, offset: int | None) -> int | None:
    if offset is None and name is not None:
        if name not in ZONES:
            raise ValueError(name)
        return ZONES[name] * 3600
    return offset
