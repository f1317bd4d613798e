"""Background clients on a table of sums, in which a lost or doubled write shows. Each has its own driver."""

import threading
import time
from collections import Counter

from support.driver import ClientError, Driver, Row
from support.waiting import PATIENCE, wait_for

COLUMNS = "id INT, total BIGINT"
KEYS = [{"id": number * 1000} for number in range(12)]


class Worker(threading.Thread):
    """Repeats `step`, and measures how it fares. An error from the client is counted, and the step tried again."""

    def __init__(self, driver: Driver, table: str) -> None:
        super().__init__(name=f"the {driver.name} {type(self).__name__.lower()}", daemon=True)
        self.driver, self.table = driver, table
        self.steps, self.longest_gap = 0, 0.0
        self.errors: list[ClientError] = []
        self.failure: Exception | None = None
        self.stopping = threading.Event()

    def step(self) -> bool:
        """Whether it got anywhere."""
        raise NotImplementedError

    def run(self) -> None:
        deadline, last_progress = time.monotonic() + 10 * PATIENCE, time.monotonic()
        while not self.stopping.wait(0.02) and time.monotonic() < deadline:
            try:
                if self.step():
                    self.longest_gap = max(self.longest_gap, time.monotonic() - last_progress)
                    self.steps, last_progress = self.steps + 1, time.monotonic()
            except ClientError as error:
                self.errors.append(error)
            except Exception as failure:  # noqa: BLE001 (raised again by `check`)
                self.failure = failure
                return

    def check(self) -> None:
        if self.failure:
            raise AssertionError(f"{self.name} failed: {self.failure!r}") from self.failure

    def wait_progress(self) -> None:
        """Until a step that began after this call has succeeded."""
        goal = self.steps + 2

        def has_advanced() -> bool:
            self.check()
            return self.steps >= goal

        try:
            wait_for(f"{self.name} to advance", has_advanced)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; its last errors: {self.errors[-2:]}") from None

    def stop(self) -> None:
        self.stopping.set()
        self.join(2 * PATIENCE)
        assert not self.is_alive(), f"{self.name} does not stop"
        self.check()

    def summary(self) -> str:
        kinds = dict(Counter(f"{error.code} {error.message[:90]}" for error in self.errors).most_common(3))
        return (
            f"{self.name}: {self.steps} steps, longest gap {self.longest_gap:.1f} s, {len(self.errors)} errors {kinds}"
        )


class Writer(Worker):
    """Adds 1 to every key in each step."""

    sent = acknowledged = 0

    def step(self) -> bool:
        self.sent += 1
        self.driver.upsert(self.table, [key | {"total": 1} for key in KEYS])
        self.acknowledged += 1
        return True


class Looker(Worker):
    """Looks up every key, and checks that it sees all acknowledged writes and nothing unsent."""

    def __init__(self, driver: Driver, writer: Writer) -> None:
        super().__init__(driver, writer.table)
        self.writer = writer

    def step(self) -> bool:
        least = self.writer.acknowledged
        totals = [row["total"] if row else 0 for row in self.driver.lookup(self.table, KEYS)]
        assert all(least <= total <= self.writer.sent for total in totals), f"{totals} after {least} writes"
        return True


class Follower(Worker):
    """Follows the changelog with one scanner throughout."""

    def __init__(self, driver: Driver, table: str) -> None:
        super().__init__(driver, table)
        self.scanner = driver.subscribe(table)
        self.changes: list[Row] = []

    def step(self) -> bool:
        changes = self.driver.call("poll", scanner=self.scanner, timeout_ms=200)
        self.changes += changes
        return bool(changes)

    def check_history(self, total: int) -> None:
        """Waits for the end, and checks that every key rose to `total` one by one."""
        expected = [("+I", 1)] + [change for n in range(1, total) for change in (("-U", n), ("+U", n + 1))]
        wait_for(
            f"{self.name} to reach the end", lambda: self.failure or len(self.changes) >= len(expected) * len(KEYS)
        )
        self.stop()
        for key in KEYS:
            seen = [
                (change["op"], change["row"]["total"]) for change in self.changes if change["row"]["id"] == key["id"]
            ]
            assert seen == expected, f"{self.name} saw {seen} for {key}"
