"""Pages of a list, by key rather than by offset, so that changes meanwhile skip nothing.

page = Page.of(request.page_size, request.page_token, "users", project_id)
rows = select(...).where(id > page.after).order_by(id).limit(page.fetch)
rows, next_page_token = page.cut(rows, key=lambda row: row.id)
"""

import base64
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sandmesh_common.errors import Reason, ServiceError

T = TypeVar("T")

DEFAULT_PAGE_SIZE = 100
# A page is built in memory and sent as one message. A larger size is cut to this, not refused.
MAX_PAGE_SIZE = 500
# No key is near this long, so a longer token is not ours.
MAX_PAGE_TOKEN_LENGTH = 1024
_TOKEN_VERSION = "1"


@dataclass(frozen=True)
class Page:
    """One requested page of a list: its size, and the key that it starts after."""

    size: int
    # The last key of the page before; empty for the first page.
    after: str
    _prefix: str
    descending: bool = False

    @classmethod
    def of(
        cls, page_size: int, page_token: str, *query: object, descending: bool = False
    ) -> "Page":
        """Parses a request's page size and token.

        `query` is the list's name and filters. A token works only with the same ones.
        """
        if page_size < 0:
            raise ServiceError(
                Reason.INVALID_FIELD, "page_size must not be negative", field="page_size"
            )
        digest = hashlib.sha256(repr(query).encode()).hexdigest()[:12]
        prefix = f"{_TOKEN_VERSION}.{digest}{'-' * descending}."
        after = _decode(page_token, prefix) if page_token else ""
        return cls(min(page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE), after, prefix, descending)

    @property
    def fetch(self) -> int:
        """How many rows to ask for: one more shows whether another page follows."""
        return self.size + 1

    def follows(self, key: Any) -> Any:
        """Whether a key, or in SQL a column, comes after the page before."""
        return key < self.after if self.descending and self.after else key > self.after

    def order(self, column: Any) -> Any:
        """The SQL that sorts by `column` in this page's direction."""
        return column.desc() if self.descending else column

    def token_after(self, key: str) -> str:
        return base64.urlsafe_b64encode((self._prefix + key).encode()).decode().rstrip("=")

    def cut(self, rows: Sequence[T], *, key: Callable[[T], str]) -> tuple[Sequence[T], str]:
        """This page's rows, and the next page's token, which is empty on the last page."""
        if len(rows) <= self.size:
            return rows, ""
        return rows[: self.size], self.token_after(key(rows[self.size - 1]))


def bad_page_token() -> ServiceError:
    return ServiceError(
        Reason.INVALID_FIELD,
        "page_token is not a next_page_token of this list with these filters",
        field="page_token",
    )


def _decode(token: str, prefix: str) -> str:
    if len(token) > MAX_PAGE_TOKEN_LENGTH:
        raise bad_page_token()
    try:
        text = base64.b64decode(token + "=" * (-len(token) % 4), b"-_", validate=True).decode()
    except ValueError:
        raise bad_page_token() from None
    if not text.startswith(prefix) or "\0" in text:
        raise bad_page_token()
    return text.removeprefix(prefix)
