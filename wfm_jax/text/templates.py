"""Sentence templates, and the rendering of facts with them.

The templates are data: they determine the vocabulary and the captions of stored runs.

Times count from the start of the segment, which for a dated day is midnight. They are HH:MM, from
00:00 to 24:00. A longer segment has `07:10 on day 3`, and one under an hour has MM:SS.

No template starts with a number, or puts one next to a name or another number: tokens have no
spaces, so the two would be decoded as one.
"""

import functools
import re
import unicodedata

from wfm_jax.readers.intervals import SECONDS_PER_DAY
from wfm_jax.text.facts import Fact

EMPTY_CAPTION = "nothing to report."
"""The caption of a segment that has no fact."""
FIELD_WORDS = "on day recording"
"""The words that template fields can insert, besides names and units."""

_MINUTES_PER_DAY = 1440
_SECONDS_PER_HOUR = 3600

_TEMPLATE_LISTS = {
    "mean": """mean {name} was {value} | {name} averaged {value} | average {name}: {value}
        | the mean of {name} is {value} | {name} had a mean of {value}
        | on average, {name} was {value} | {name} was {value} on average
        | for the {period}, mean {name} was {value} | {name} came to an average of {value}
        | overall, {name} averaged {value}""",
    "max": """maximum {name} was {value} | {name} reached {value} at most | highest {name}: {value}
        | the maximum of {name} is {value} | {name} had a high of {value}
        | {name} topped out at {value} | {name} went as high as {value}
        | at its highest, {name} was {value} | {name} never exceeded {value}
        | the top {name} reading was {value}""",
    "min": """minimum {name} was {value} | {name} was always at least {value}
        | lowest {name}: {value} | the minimum of {name} is {value} | {name} had a low of {value}
        | {name} bottomed out at {value} | {name} went as low as {value}
        | at its lowest, {name} was {value} | {name} never went below {value}
        | the smallest {name} reading was {value}""",
    "sd": """the sd of {name} was {value} | {name} had an sd of {value} | {name} sd: {value}
        | {name} varied with sd {value} | standard deviation of {name}: {value}
        | {name} had a standard deviation of {value} | the spread of {name} was {value}
        | {name} showed a spread of {value} | {name} typically deviated by {value}
        | for {name}, the sd is {value}""",
    "rising": """{name} rose from {start} to {end} | {name} climbed between {start} and {end}
        | {name} increased from {start} until {end} | rising {name} from {start} to {end}
        | from {start} to {end}, {name} rose | {name} went up from {start} to {end}
        | {name} trended up between {start} and {end} | {name} grew from {start} until {end}
        | between {start} and {end}, {name} increased | upward {name} from {start} to {end}""",
    "falling": """{name} fell from {start} to {end} | {name} declined between {start} and {end}
        | {name} decreased from {start} until {end} | falling {name} from {start} to {end}
        | from {start} to {end}, {name} fell | {name} went down from {start} to {end}
        | {name} trended down between {start} and {end} | {name} sank from {start} until {end}
        | between {start} and {end}, {name} decreased | downward {name} from {start} to {end}""",
    "stable": """{name} was stable from {start} to {end} | {name} held between {start} and {end}
        | {name} stayed level from {start} until {end} | steady {name} from {start} to {end}
        | from {start} to {end}, {name} was flat | {name} barely changed from {start} to {end}
        | {name} was steady between {start} and {end} | flat {name} from {start} until {end}
        | between {start} and {end}, {name} held | stable {name} from {start} to {end}""",
    "spike": """{name} spiked at {start} | a spike in {name} at {start} | {name} jumped near {start}
        | at {start}, {name} spiked | {name} surged around {start} | {name} shot up at {start}
        | a brief {name} peak at {start} | around {start}, {name} jumped
        | {name} peaked sharply near {start} | a surge of {name} around {start}""",
    "drop": """{name} dropped at {start} | a drop in {name} at {start} | {name} dipped near {start}
        | at {start}, {name} dropped | {name} plunged around {start} | {name} dived at {start}
        | a brief {name} dip at {start} | around {start}, {name} dipped
        | {name} dropped sharply near {start} | a plunge in {name} around {start}""",
    "event": """{name} from {start} to {end} | {name} between {start} and {end}
        | {name} lasted from {start} until {end} | from {start} to {end}, {name}
        | {name} was logged from {start} to {end} | {name} began at {start}, ended at {end}
        | a spell of {name} from {start} to {end} | between {start} and {end}, {name}
        | {name} starting at {start}, ending at {end} | recorded {name} from {start} until {end}
        | a {period} with {name} | {name} was logged | the {period} included {name}
        | there was {name} | some {name} took place | this person recorded {name}""",
}
TEMPLATES = {
    kind: tuple(f"{template.strip()}." for template in template_list.split("|"))
    for kind, template_list in _TEMPLATE_LISTS.items()
}
"""The sentence templates of each kind of fact."""
_PROMPT_TEMPLATES = tuple(template for template in TEMPLATES["event"] if "{start}" not in template)


def normalize_text(text: str) -> str:
    """Return `text` in NFKC form and lower case, with words separated by single spaces."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(folded.casefold().replace("_", " ").split())


@functools.lru_cache(maxsize=4096)
def format_name(name: str) -> str:
    """Spell a channel or label `name` as captions do. A numeric name gains the prefix `#`."""
    text = normalize_text(name)
    return f"#{text}" if re.fullmatch(r"[-0-9.,: ]*", text) else text


def format_unit(unit: str) -> str:
    """Spell `unit` as a single word, or as the empty string if there is no unit."""
    return format_name(unit).replace(" ", "-") if unit else ""


def _format_value(value: float) -> str:
    """Round `value` to one decimal if its magnitude is below 100, and to an integer otherwise."""
    decimals = 1 if abs(value) < 100 else 0
    return f"{value:z.{decimals}f}".removesuffix(".0")


def get_time_resolution(segment_seconds: float) -> int:
    """Return the seconds that the last digit of a time counts, for this `segment_seconds`."""
    return 60 if segment_seconds >= _SECONDS_PER_HOUR else 1


def _format_time(time_s: float, segment_seconds: float) -> str:
    """Format `time_s`, an offset into a segment, as the module docstring describes."""
    ticks = round(time_s / get_time_resolution(segment_seconds))
    day_suffix = ""
    if segment_seconds > SECONDS_PER_DAY:
        last_day = int((segment_seconds - 1) // SECONDS_PER_DAY)
        day = min(ticks // _MINUTES_PER_DAY, last_day)
        ticks -= _MINUTES_PER_DAY * day
        day_suffix = f" on day {day + 1}"
    return f"{ticks // 60:02d}:{ticks % 60:02d}{day_suffix}"


def render_fact(
    fact: Fact, template: str, unit: str = "", segment_seconds: float = SECONDS_PER_DAY
) -> str:
    """Return the sentence that `template` makes of `fact`.

    `unit` follows a value, and `segment_seconds` determines the format of times.
    """
    fields = {
        "name": format_name(fact.topic),
        "period": "day" if segment_seconds == SECONDS_PER_DAY else "recording",
    }
    if "{value}" in template:
        fields["value"] = f"{_format_value(fact.value)} {format_unit(unit)}".rstrip()
    if "{start}" in template:
        fields["start"] = _format_time(fact.start_s, segment_seconds)
        fields["end"] = _format_time(fact.end_s, segment_seconds)
    return template.format_map(fields)


def make_event_prompts(label: str, segment_seconds: float = SECONDS_PER_DAY) -> list[str]:
    """Return zero-shot prompts: the sentences that state, without times, that `label` occurred.

    `segment_seconds` determines whether they call the segment a day or a recording.
    """
    fact = Fact("event", label)
    return [render_fact(fact, template, "", segment_seconds) for template in _PROMPT_TEMPLATES]
