"""Keeping names as text in CSV files."""

import re

# What a spreadsheet would run as a formula, or turn into a date, a truth value or another number.
_NOT_TEXT = re.compile(
    r"""\s*[=+\-@].*
    | [\t\r'].*
    | \s*(true|false)\s*
    | (?!(0|[1-9][0-9]{0,10})\Z) \s* [$€£(]? [.,]? \d [\d\s.,:/%)-]*+ (e[+-]?\d+|[ap]m)? \s*
    | (\d+[ /-]?)? (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6} [ /-]?\d+
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet wouldn't keep as it is."""
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name
