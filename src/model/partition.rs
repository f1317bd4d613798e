//! Partition names: the values of the partition columns, spelled as Fluss does and joined by `$`.

use super::text::{self, quote};
use super::{DataType, Result, Table, TablePath, TypeKind, Value, bail, error};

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
        if !self.is_partitioned() {
            bail!(InvalidPartition, "table {} is not partitioned", self.path);
        }
        let parts: Vec<_> = name.split('$').collect();
        if parts.len() != self.partition_key.len() {
            let columns = self.descriptor.partition_key.join("$");
            bail!(InvalidPartition, "partition name {} does not have the form {columns}", quote(name));
        }
        for (part, column) in parts.iter().zip(&self.partition_key) {
            check_part(part)?;
            let data_type = &self.columns()[*column].data_type;
            if has_standard_spelling(data_type)
                && text::parse(part, data_type).and_then(|v| spell(&v)).as_deref() != Ok(part)
            {
                bail!(InvalidPartition, "{} is not how a {} partition is named", quote(part), data_type.kind);
            }
        }
        Ok(())
    }
}

fn has_standard_spelling(data_type: &DataType) -> bool {
    data_type.is_integer() || matches!(data_type.kind, TypeKind::Boolean | TypeKind::Date | TypeKind::Char(_))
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
        Value::Time(millis) => time((*millis).into(), 0)?.format("%H-%M-%S_%3f").to_string(),
        Value::Timestamp { millis, nanos } => {
            let fraction = if *nanos > 0 {
                "%9f"
            } else if millis % 1000 != 0 {
                "%3f"
            } else {
                ""
            };
            time(*millis, *nanos)?.format(&format!("%Y-%m-%d-%H-%M-%S_{fraction}")).to_string()
        }
        other => text::format(other, &TypeKind::String),
    };
    check_part(&part)?;
    Ok(part)
}

fn check_part(part: &str) -> Result<()> {
    TablePath::check_name("partition", part).map_err(|e| e.with_code(super::ErrorCode::InvalidPartition))
}
