"""Keep a name from being run or changed by the spreadsheet that opens a CSV file."""

import re

from pipeline.util.text import printable

_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?"
)
_NOT_READ_AS_TEXT = re.compile(
    rf"""
      \s* [-=+@\t\r'\#] .*                    # a formula, an error such as #N/A, or our own mark
    | \W* \d [\W\det]* ([ap]m?)?              # a number, a date or a time: 001, 1E5, 3-4, 2pm
    | (?=.*\d) [\W\d]* ({_MONTH}) [\W\d]*     # a date such as SEPT2
    | true | false | n/?a | <na> | nan | none | null | inf(inity)?
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_SHOWN_UNCHANGED = re.compile(r"0|[1-9][0-9]{0,10}")  # Excel shows more digits with an exponent.


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet or pandas would take for something else.

    Quotes would not help, since both look at what is inside them. Control characters are escaped.
    """
    is_at_risk = _NOT_READ_AS_TEXT.fullmatch(name) and not _SHOWN_UNCHANGED.fullmatch(name)
    return printable(f"'{name}" if is_at_risk else name)
