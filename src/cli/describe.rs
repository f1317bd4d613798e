//! What `table describe` prints.

use serde_json::json;

use super::Output;
use crate::model::{AutoPartition, DeleteBehavior, Field, Table, TableDescriptor};

const FOR_EVER: &str = "for ever";

/// How long the table keeps each kind of data, in words.
struct Retention {
    rows: String,
    changes: String,
    /// `None` if it is not partitioned.
    partitions: Option<String>,
}

impl Retention {
    fn of(table: &Table) -> Self {
        let log_ttl = table.options.log_ttl.map(|ttl| humantime::format_duration(ttl).to_string());
        let periods = table.options.auto_partition.as_ref().and_then(AutoPartition::retention_in_words);
        let changes = match (log_ttl, &periods) {
            (Some(ttl), Some(_)) => format!("{ttl}, or until their partition expires"),
            (Some(ttl), None) => ttl,
            (None, Some(_)) => "until their partition expires".into(),
            (None, None) => FOR_EVER.into(),
        };
        let rows = match &periods {
            _ if table.is_log() && table.options.lake => format!("{changes}; in the lake, {FOR_EVER}"),
            _ if table.is_log() => changes.clone(),
            Some(_) if table.options.lake => format!("{FOR_EVER}, in the lake once their partition expires"),
            Some(_) => "until their partition expires".into(),
            None => FOR_EVER.into(),
        };
        let partitions = table.is_partitioned().then(|| periods.unwrap_or_else(|| FOR_EVER.into()));
        Self { rows, changes, partitions }
    }
}

/// `None` for a log table.
fn deletes(table: &Table) -> Option<&'static str> {
    let fate = match table.options.delete_behavior {
        DeleteBehavior::Allow => "applied",
        DeleteBehavior::Ignore => "ignored",
        DeleteBehavior::Disable => "refused",
        DeleteBehavior::Unchosen => "refused, but ignored from Fluss's clients",
    };
    (!table.is_log()).then_some(fate)
}

pub fn print(table: &Table, lake_path: Option<String>, output: &mut Output) {
    let TableDescriptor { schema, partition_key, bucket_key, bucket_count, comment, .. } = &table.descriptor;
    let mut options = table.descriptor.options.clone();
    for (key, default) in table.options.retention_defaults() {
        options.entry(key.into()).or_insert(default);
    }
    let Retention { rows, changes, partitions } = Retention::of(table);
    let column = |c: &Field| json!({"name": c.name, "type": c.data_type.kind.to_string(), "nullable": c.data_type.nullable, "comment": c.comment});
    let columns: Vec<_> = schema.columns.iter().map(column).collect();
    if output.json {
        return output.line(json!({
            "name": table.path.to_string(), "id": table.id, "columns": columns, "key": schema.primary_key,
            "partition_by": partition_key, "bucket_key": bucket_key, "buckets": bucket_count, "options": options,
            "comment": comment, "lake_path": lake_path, "auto_increment": schema.auto_increment,
            "retention": {"rows": rows, "changes": changes, "partitions": partitions}, "deletes": deletes(table),
        }));
    }
    output.line(format_args!("{}\n", table.path));
    output.records(columns);
    output.line("");
    let facts = [
        ("id", table.id.to_string()),
        ("key", schema.primary_key.join(", ")),
        ("partition by", partition_key.join(", ")),
        ("bucket key", bucket_key.join(", ")),
        ("buckets", format!("{bucket_count}{}", if table.has_been_resized() { " in each new partition" } else { "" })),
        ("comment", comment.clone()),
        ("auto-increment", schema.auto_increment.clone().unwrap_or_default()),
        ("lake", lake_path.unwrap_or_default()),
        ("rows kept", rows),
        ("changes kept", changes),
        ("partitions kept", partitions.unwrap_or_default()),
        ("deletes", deletes(table).unwrap_or_default().into()),
    ];
    let facts = facts
        .iter()
        .map(|(name, value)| (*name, value))
        .chain(options.iter().map(|(name, value)| (name.as_str(), value)));
    output.records(
        facts.filter(|(_, value)| !value.is_empty()).map(|(name, value)| json!({"property": name, "value": value})),
    );
}
