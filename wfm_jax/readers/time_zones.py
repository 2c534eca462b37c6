"""Time zone names in the forms that `Recording.zone` accepts."""

import zoneinfo


def is_time_zone(name: str) -> bool:
    """Return whether `name` is in the IANA time zone database."""
    try:
        zoneinfo.ZoneInfo(name)
    except KeyError, ValueError, OSError, ImportError, TypeError:
        return False
    return True


def format_utc_offset(offset_minutes: int) -> str:
    """Return the name of the zone that is `offset_minutes` ahead of UTC, such as `UTC+02:00`."""
    sign = "-" if offset_minutes < 0 else "+"
    hours, minutes = divmod(abs(offset_minutes), 60)
    return f"UTC{sign}{hours:02}:{minutes:02}"
