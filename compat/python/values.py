"""Arrow types from Fluss's JSON for them, and Python values to and from their JSON spelling."""

import base64
import datetime as dt
import math
from decimal import Decimal
from typing import Any

import pyarrow as pa

PLAIN_TYPES = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "STRING": pa.string(),
    "BYTES": pa.binary(),
    "DATE": pa.date32(),
}
UNITS = {0: "s", 3: "ms", 6: "us", 9: "ns"}


def to_field(name: str, data_type: dict[str, Any]) -> pa.Field:
    return pa.field(name, to_arrow_type(data_type), data_type.get("nullable", True))


def to_arrow_type(data_type: dict[str, Any]) -> pa.DataType:
    match data_type:
        case {"type": name} if name in PLAIN_TYPES:
            return PLAIN_TYPES[name]
        case {"type": "BINARY", "length": length}:
            return pa.binary(length)
        case {"type": "DECIMAL", "precision": precision, "scale": scale}:
            return pa.decimal128(precision, scale)
        case {"type": "TIME_WITHOUT_TIME_ZONE", "precision": precision} if precision in UNITS:
            return (pa.time32 if precision <= 3 else pa.time64)(UNITS[precision])
        case {"type": "TIMESTAMP_WITHOUT_TIME_ZONE", "precision": precision} if precision in UNITS:
            return pa.timestamp(UNITS[precision])
        case {"type": "TIMESTAMP_WITH_LOCAL_TIME_ZONE", "precision": precision} if precision in UNITS:
            return pa.timestamp(UNITS[precision], "UTC")
        case {"type": "ARRAY", "element_type": element}:
            return pa.list_(to_field("item", element))
        case {"type": "MAP", "key_type": key, "value_type": value}:
            return pa.map_(to_arrow_type(key), to_field("value", value))
        case {"type": "ROW", "fields": fields}:
            return pa.struct([to_field(field["name"], field["field_type"]) for field in fields])
    raise ValueError(f"pyfluss cannot declare {data_type}")


def to_row(row: dict[str, Any], fields: Any) -> dict[str, Any]:
    return {field.name: to_value(row.get(field.name), field.type) for field in fields}


def to_value(spelled: Any, kind: pa.DataType) -> Any:
    if spelled is None:
        return None
    if pa.types.is_integer(kind):
        return int(spelled)
    if pa.types.is_floating(kind):
        return float(spelled)
    if pa.types.is_decimal(kind):
        return Decimal(spelled)
    if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return base64.b64decode(spelled)
    if pa.types.is_date(kind):
        return dt.date.fromisoformat(spelled)
    if pa.types.is_time(kind):
        return dt.time.fromisoformat(spelled)
    if pa.types.is_timestamp(kind):
        return dt.datetime.fromisoformat(spelled)
    if pa.types.is_map(kind):
        return {to_value(key, kind.key_type): to_value(item, kind.item_type) for key, item in spelled.items()}
    if pa.types.is_list(kind):
        return [to_value(item, kind.value_type) for item in spelled]
    if pa.types.is_struct(kind):
        return to_row(spelled, kind)
    return spelled


def from_row(row: dict[str, Any], fields: Any) -> dict[str, Any]:
    return {field.name: from_value(row[field.name], field.type) for field in fields}


def fraction(nanos: int) -> str:
    digits = f"{nanos:09}"
    kept = math.ceil(len(digits.rstrip("0")) / 3) * 3
    return f".{digits[:kept]}" if kept else ""


def from_value(value: Any, kind: pa.DataType) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return "NaN" if math.isnan(value) else str(value)
        case Decimal():
            return f"{value:.{kind.scale}f}"
        case bytes():
            return base64.b64encode(value).decode()
        case dt.datetime():
            utc = value.astimezone(dt.UTC) if value.tzinfo else value
            return utc.isoformat()[:19] + fraction(value.microsecond * 1000) + ("Z" if kind.tz else "")
        case dt.date():
            return value.isoformat()
        case dt.time():
            return value.isoformat("seconds") + fraction(value.microsecond * 1000)
        case dict() | list() if pa.types.is_map(kind):
            return {str(key): from_value(item, kind.item_type) for key, item in dict(value).items()}
        case list():
            return [from_value(item, kind.value_type) for item in value]
        case dict():
            return from_row(value, kind)
    return value
