//! Partition names: the values of the partition columns, spelled as Fluss does and joined by `$`.

use super::text::{self, quote};
use super::{
    DataType, Error, Expiry, HISTORICAL, Result, Table, TableOptions, TablePath, TypeKind, Value, bail, error,
};

impl Table {
    /// The partition of a row, whose cells `cell` gives by position. Empty if unpartitioned.
    pub fn partition_name<'a>(&self, cell: impl Fn(usize) -> &'a Value) -> Result<String> {
        let part = |column: &usize| {
            let field = &self.columns()[*column];
            let part = field.data_type.conform(cell(*column)).and_then(|value| spell(&value));
            part.map_err(|e| e.context(format_args!("partition column {}", quote(&field.name))))
        };
        Ok(self.partition_key.iter().map(part).collect::<Result<Vec<_>>>()?.join("$"))
    }

    /// Refuses a name that no row of this table could have.
    pub fn check_partition_name(&self, name: &str) -> Result<()> {
        self.partition_values(name)?;
        self.check_period(name)
    }

    /// With auto-partitioning, refuses a name that is not a real time.
    pub fn check_period(&self, name: &str) -> Result<()> {
        self.options.auto_partition.iter().try_for_each(|rule| rule.period(name).map(drop))
    }

    /// One for each partition column.
    pub fn partition_values(&self, name: &str) -> Result<Vec<Value>> {
        if !self.is_partitioned() {
            bail!(InvalidPartition, "table {} is not partitioned", self.path);
        }
        let parts: Vec<_> = name.split('$').collect();
        if parts.len() != self.partition_key.len() {
            let columns = self.descriptor.partition_key.join("$");
            bail!(InvalidPartition, "partition name {} does not have the form {columns}", quote(name));
        }
        let value = |(part, column): (&str, &usize)| {
            check_part(part)?;
            let data_type = &self.columns()[*column].data_type;
            let value = read(part, data_type).filter(|value| spell(value).as_deref() == Ok(part));
            value.ok_or_else(|| {
                error!(InvalidPartition, "{} is not how a {} partition is named", quote(part), data_type.kind)
            })
        };
        parts.into_iter().zip(&self.partition_key).map(value).collect()
    }

    /// Why an expired partition cannot be created.
    pub fn expired(&self, name: &str) -> Error {
        let advice = match self.options.historical {
            true => "it takes writes without being created".into(),
            false if self.options.lake => {
                format!("its rows are only in the lake, and reaching them needs {}=true", TableOptions::HISTORICAL)
            }
            false => format!("writing to it needs {}=true", TableOptions::HISTORICAL),
        };
        error!(InvalidPartition, "partition {name} of {} has expired; {advice}", self.path)
    }

    /// For a name that nothing serves. Fails if the lake may have its rows, since "none" could then be wrong.
    pub fn check_not_left_to_lake(&self, expiry: &Expiry, name: &str) -> Result<()> {
        // A lake that was switched off keeps what it had.
        let has_lake = self.options.lake || expiry.lake_snapshot > 0;
        if !has_lake || !self.is_expired(expiry, name) {
            return Ok(());
        }
        let path = &self.path;
        if self.options.historical {
            bail!(Unavailable, "partition {name} of {path} is in the lake, and {HISTORICAL} does not serve it yet");
        }
        let (fate, alternative) = match self.options.auto_partition {
            Some(_) => ("has expired or been dropped", format!(", or set {}=true", TableOptions::HISTORICAL)),
            None => ("has been dropped", String::new()),
        };
        bail!(
            InvalidPartition,
            "partition {name} of {path} {fate}, and its rows are only in the lake, whose path \
             `tabletd lake status {path}` shows; read them with a Paimon reader{alternative}"
        )
    }

    /// Whether a name that the table does not have is one that it will never have.
    pub fn is_expired(&self, expiry: &Expiry, name: &str) -> bool {
        self.is_past_horizon(expiry, name) || expiry.retired.contains_key(name)
    }

    pub fn is_past_horizon(&self, expiry: &Expiry, name: &str) -> bool {
        let period = self.options.auto_partition.as_ref().and_then(|rule| rule.period(name).ok());
        period.is_some_and(|period| period < expiry.horizon)
    }
}

fn read(part: &str, data_type: &DataType) -> Option<Value> {
    let clock = |text: &str| text.trim_end_matches('_').replace('-', ":").replace('_', ".");
    let text = match data_type.kind {
        TypeKind::Bytes | TypeKind::Binary(_) => {
            let bytes = (0..part.len()).step_by(2).map(|at| u8::from_str_radix(part.get(at..at + 2)?, 16).ok());
            return bytes.collect::<Option<_>>().map(Value::Bytes).filter(|value| data_type.conform(value).is_ok());
        }
        TypeKind::Float | TypeKind::Double => part.replace('_', "."),
        TypeKind::Time(_) => clock(part),
        TypeKind::Timestamp(_) => format!("{}T{}", part.get(..10)?, clock(part.get(11..)?)),
        TypeKind::TimestampLtz(_) => format!("{}T{}Z", part.get(..10)?, clock(part.get(11..)?)),
        _ => part.into(),
    };
    text::parse(&text, data_type).ok()
}

fn spell(value: &Value) -> Result<String> {
    let time = |millis, nanos| {
        text::date_time(millis, nanos).ok_or_else(|| error!(InvalidPartition, "the time is out of range"))
    };
    let part = match value {
        Value::Bytes(bytes) => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
        Value::Float(_) | Value::Double(_) => {
            text::format(value, &TypeKind::Double).replace('.', "_").replace("inf", "Inf")
        }
        Value::Time(millis) => time((*millis).into(), 0)?.strftime("%H-%M-%S_%3f").to_string(),
        Value::Timestamp { millis, nanos } => {
            let fraction = if *nanos > 0 {
                "%9f"
            } else if millis % 1000 != 0 {
                "%3f"
            } else {
                ""
            };
            time(*millis, *nanos)?.strftime(&format!("%Y-%m-%d-%H-%M-%S_{fraction}")).to_string()
        }
        other => text::format(other, &TypeKind::String),
    };
    check_part(&part)?;
    Ok(part)
}

fn check_part(part: &str) -> Result<()> {
    TablePath::check_name("partition", part).map_err(|e| e.with_code(super::ErrorCode::InvalidPartition))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_accepted_only_as_a_row_would_spell_it() {
        for (data_type, right, wrong) in [
            ("INT", "-7", "07"),
            ("DOUBLE", "1_5", "1_50"),
            ("BYTES", "00ff", "0FF"),
            ("DATE", "2026-01-23", "20260123"),
            ("TIME(3)", "10-13-47_120", "10-13-47"),
            ("TIMESTAMP(3)", "2026-01-23-10-13-47_", "2026-01-23"),
            ("TIMESTAMP_LTZ(9)", "2026-01-23-10-13-47_000000001", "2026-01-23-10-13-47_0"),
        ] {
            let mut table = Table::example(&format!("id INT, p {data_type}"), &["id", "p"], &[]).unwrap();
            table.partition_key = vec![1];
            let values = table.partition_values(right).unwrap();
            assert_eq!(table.partition_name(|_| &values[0]).unwrap(), right);
            assert!(table.check_partition_name(wrong).is_err(), "{wrong}");
        }
    }
}
