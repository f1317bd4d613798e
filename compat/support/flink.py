"""Flink SQL, run by the driver in `compat/java/flink`."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from support.driver import Driver
from support.waiting import PATIENCE, wait_for

# Planning a statement and starting Flink's own cluster for it take seconds of CPU.
SLOW = 2 * PATIENCE

Fields = tuple[Any, ...]


class Flink(Driver):
    """A result row is a tuple of its fields. A change has its kind, such as `+I`, before them."""

    # Statements that begin each session.
    before: Sequence[str] = ()

    def _submit(self, op: str, **fields: Any) -> Any:
        return self.call(op, SLOW, before={str(place): sql for place, sql in enumerate(self.before)}, **fields)

    def run(self, sql: str, batch: bool = True, **settings: str) -> list[Fields]:
        return [tuple(row[1:]) for row in self._submit("run", sql=sql, batch=batch, settings=settings)]

    def start(self, sql: str, **settings: str) -> int:
        return int(self._submit("start", sql=sql, settings=settings))

    def follow(self, job: int, count: int) -> list[Fields]:
        changes: list[Fields] = []

        def has_enough() -> bool:
            changes.extend(map(tuple, self.call("poll", job=job)))
            return len(changes) >= count

        try:
            wait_for(f"{count} changes", has_enough, SLOW)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; got {len(changes)}, the last being {changes[-3:]}") from None
        return changes

    def wait_for(self, job: int, what: str, probe: Callable[[], Any]) -> Any:
        """Fails at once if the job does."""
        return wait_for(what, lambda: self.call("poll", job=job) is not None and probe(), SLOW)


def values(rows: Iterable[Iterable[object]]) -> str:
    return "VALUES " + ", ".join(f"({', '.join(map(repr, row))})" for row in rows)


def inserted(rows: Iterable[Fields]) -> Counter[Fields]:
    return Counter(("+I", *row) for row in rows)
