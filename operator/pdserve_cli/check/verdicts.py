"""What one test of a deployment has shown."""

from enum import StrEnum
from typing import NamedTuple


class Verdict(StrEnum):
    PROVED = "proved"
    NOT_PROVED = "NOT PROVED"  # nothing went wrong, but the test cannot tell
    FAILED = "FAILED"


class Outcome(NamedTuple):
    verdict: Verdict
    text: str


def proved(text: str) -> Outcome:
    return Outcome(Verdict.PROVED, text)


def not_proved(text: str) -> Outcome:
    return Outcome(Verdict.NOT_PROVED, text)


def failed(text: str) -> Outcome:
    return Outcome(Verdict.FAILED, text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")
