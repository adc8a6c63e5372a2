"""Assertions for checks. Unlike `assert`, `python -O` keeps them."""


class Failure(AssertionError):
    """A check found something wrong."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def control(condition: object, otherwise: str) -> None:
    """Asserts a positive control: something that must work for a denial to mean anything."""
    expect(condition, f"the control failed, so nothing is proved: {otherwise}")


class NotTested(Exception):
    """A check cannot run here. The message says what it lacks."""
