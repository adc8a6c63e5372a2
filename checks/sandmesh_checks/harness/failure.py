"""How a check says that something is not as it must be. Unlike `assert`, `python -O` keeps it."""


class Failure(AssertionError):
    pass


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def control(condition: object, otherwise: str) -> None:
    """What must work for a denial to mean anything."""
    expect(condition, f"the control failed, so nothing is proved: {otherwise}")


class NotTested(Exception):
    """A check cannot run here. The message says what it lacks."""
