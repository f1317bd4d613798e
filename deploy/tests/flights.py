"""A file of flights to load, and the answers that it should give."""

import csv
import gzip
import os
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Answers:
    rows: int = 0
    # By carrier and flight.
    last_distance: dict[tuple[str, int], int] = field(default_factory=dict)
    distance_by_carrier: Counter[str] = field(default_factory=Counter)


def find_or_make(folder: Path) -> Path:
    """The gzipped CSV that FLIGHTS names, such as nycflights13's, or else a made-up one."""
    if named := os.environ.get("FLIGHTS"):
        return Path(named)
    chance, path = random.Random(2013), folder / "flights.csv.gz"
    with gzip.open(path, "wt", newline="") as file:
        out = csv.writer(file)
        out.writerow(["month", "dep_delay", "carrier", "flight", "origin", "distance"])
        for number in range(60_000):
            delay = "NA" if chance.random() < 0.02 else chance.randrange(-20, 300)
            carrier, origin = chance.choice(["AA", "B6", "DL", "UA", "9E"]), chance.choice(["EWR", "JFK", "LGA"])
            out.writerow(
                [1 + number // 5000, delay, carrier, chance.randrange(1200), origin, chance.randrange(80, 5000)]
            )
    return path


def answers(path: Path) -> Answers:
    found = Answers()
    with gzip.open(path, "rt", newline="") as file:
        for row in csv.DictReader(file):
            found.rows += 1
            found.last_distance[row["carrier"], int(row["flight"])] = int(row["distance"])
            found.distance_by_carrier[row["carrier"]] += int(row["distance"])
    return found
