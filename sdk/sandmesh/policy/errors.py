"""The error for an invalid rule, secret or policy file."""

# Enough to recognise a rule, and short enough that the cause stays in view.
_MAX_QUOTED_CHARACTERS = 200


class RuleError(ValueError):
    """A rule, secret or policy file is wrong. `field` says where, such as `allow[2]`."""

    def __init__(self, cause: str, *, field: str = "", rule: str | None = None) -> None:
        where = [field] if field else []
        if rule is not None:
            where.append(quote(rule))
        super().__init__(f"{' '.join(where)}: {cause}" if where else cause)
        self.cause = cause
        self.field = field
        self.rule = rule


def quote(text: str) -> str:
    """Quotes a user's text for an error message, shortened and safe to print."""
    if len(text) > _MAX_QUOTED_CHARACTERS:
        text = text[:_MAX_QUOTED_CHARACTERS] + "..."
    return repr(text)
