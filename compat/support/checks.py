"""Small helpers for assertions."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from support.driver import ClientError, Row


@contextmanager
def fails_with(*codes: int | None, saying: str = "") -> Iterator[None]:
    """Expects an error from the client with one of the codes, or any if none is given."""
    try:
        yield
    except ClientError as error:
        assert (not codes or error.code in codes) and saying in error.message, f"expected {codes} {saying!r}: {error}"
    else:
        raise AssertionError(f"expected an error with a code in {codes}")


def ops(changes: Iterable[Row]) -> list[tuple[str, Row]]:
    return [(change["op"], change["row"]) for change in changes]


def by_id(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["id"])
