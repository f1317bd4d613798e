"""Turns the column syntax of `tabletd table create` into the driver protocol's columns."""

import re
from typing import Any

RENAMED = {
    "INT": "INTEGER",
    "TIME": "TIME_WITHOUT_TIME_ZONE",
    "TIMESTAMP": "TIMESTAMP_WITHOUT_TIME_ZONE",
    "TIMESTAMP_LTZ": "TIMESTAMP_WITH_LOCAL_TIME_ZONE",
}
PARAMETERS = {
    "CHAR": {"length": 1},
    "BINARY": {"length": 1},
    "DECIMAL": {"precision": 10, "scale": 0},
    "TIME": {"precision": 0},
    "TIMESTAMP": {"precision": 6},
    "TIMESTAMP_LTZ": {"precision": 6},
}


def split(text: str) -> list[str]:
    """At the commas outside brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "<(") - (character in ">)")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def parse_type(text: str) -> dict[str, Any]:
    match = re.fullmatch(r"(\w+)(?:[<(](.*)[>)])?( NOT NULL)?", text, re.DOTALL)
    assert match, f"{text!r} is not a type"
    name, inner = match[1], split(match[2]) if match[2] else []
    parsed: dict[str, Any] = {"type": RENAMED.get(name, name)} | ({"nullable": False} if match[3] else {})
    if name == "ARRAY":
        return parsed | {"element_type": parse_type(inner[0])}
    if name == "MAP":
        return parsed | {"key_type": parse_type(inner[0]) | {"nullable": False}, "value_type": parse_type(inner[1])}
    if name == "ROW":
        return parsed | {"fields": [{"name": c["name"], "field_type": c["data_type"]} for c in parse_columns(match[2])]}
    defaults = PARAMETERS.get(name, {})
    return parsed | defaults | dict(zip(defaults, map(int, inner), strict=False))


def parse_columns(text: str) -> list[dict[str, Any]]:
    pairs = (column.split(maxsplit=1) for column in split(text))
    return [{"name": name, "data_type": parse_type(type_text)} for name, type_text in pairs]
