//! The rules for what is newly asked of a table, applied before the request enters the Raft log. They may grow
//! stricter, unlike those of [`Table::new`] and [`Table::altered`], which also judge what is stored and replayed.

use super::options::Options;
use super::text::quote;
use super::{
    AutoPartition, DeleteBehavior, Edits, ErrorCode, Field, FormatLevel, MergeEngine, Result, Table, TableChange,
    TableDescriptor, TableOptions, TypeKind, bail, limits, time_zone,
};

/// Fluss passes the custom properties with this prefix on to the lake.
const PAIMON_PREFIX: &str = "paimon.";

/// How every lake is written.
const PAIMON_OPTIONS: [(&str, &str); 4] = [
    ("paimon.changelog-producer", "none"),
    ("paimon.deletion-vectors.enabled", "false"),
    ("paimon.file.format", "parquet"),
    ("paimon.merge-engine", "deduplicate"),
];

impl TableDescriptor {
    /// The new table as it is to be stored.
    pub fn admitted(mut self, replication_factor: u32, level: FormatLevel) -> Result<Self> {
        check_paimon_options(&self.custom_properties)?;
        check_comments(&self.schema.columns)?;
        check_level(&self.options, self.schema.primary_key.is_empty(), level)?;
        if let Some(zone) = self.options.get_mut(AutoPartition::TIME_ZONE)
            && let Some(respelled) = time_zone::respelled(zone.trim())
        {
            if time_zone::named(&respelled).is_none() {
                level.require(FormatLevel::SECOND, "a time zone that is an offset, not a name,")?;
            }
            *zone = respelled;
        }
        if TableOptions::name_a_merge_engine(&self.options) {
            mark_chosen_ignore(&mut self.options);
        }
        Ok(self.with_defaults(replication_factor))
    }

    /// Roughly what it takes to hold or send.
    pub fn size_bytes(&self) -> usize {
        let pairs = self.options.iter().chain(&self.custom_properties).map(|(key, value)| key.len() + value.len() + 8);
        let columns = sum_over(&self.schema.columns, &|field| field.name.len() + field.comment.len() + 32);
        self.comment.len() + pairs.sum::<usize>() + columns
    }
}

impl TableChange {
    /// The change as it is to be logged.
    pub fn admitted(mut self, table: &Table, level: FormatLevel) -> Result<Self> {
        check_paimon_options(&self.custom_properties.set).map_err(|e| e.with_code(ErrorCode::InvalidAlter))?;
        if !self.add_columns.is_empty() {
            check_comments(table.columns().iter().chain(&self.add_columns))?;
        }
        if self.bucket_count.is_some() {
            level.require(FormatLevel::SECOND, "altering the bucket count")?;
        }
        let Edits { set, reset } = &self.options;
        check_level(set, table.is_log(), level)?;
        let was_fixed = [TableOptions::DELETE_BEHAVIOR, AutoPartition::ENABLED];
        for key in set.keys().chain(reset).map(String::as_str) {
            if was_fixed.contains(&key) || TableOptions::OF_SECOND_LEVEL.contains(&key) {
                level.require(FormatLevel::SECOND, &format!("altering {key}"))?;
            }
        }
        if table.options.merge_engine != MergeEngine::LastRow {
            mark_chosen_ignore(&mut self.options.set);
        }
        Ok(self)
    }
}

fn check_level(options: &Options, is_log: bool, level: FormatLevel) -> Result<()> {
    let is_newer = |(key, value): &(&String, &String)| {
        let value = value.trim().to_lowercase();
        match key.as_str() {
            TableOptions::LAKE => is_log && value == "true",
            TableOptions::KV_FORMAT => value != "compacted",
            TableOptions::LOG_FORMAT => value != "arrow",
            key if key.ends_with(".agg") => value.starts_with("rbm"),
            key => TableOptions::OF_SECOND_LEVEL.contains(&key),
        }
    };
    options.iter().filter(is_newer).try_for_each(|(key, _)| level.require(FormatLevel::SECOND, key))
}

/// A stored table is held only to the limit on its outermost comments, because release 0.1 counted no others.
fn check_comments<'a>(columns: impl IntoIterator<Item = &'a Field>) -> Result<()> {
    if sum_over(columns, &|field| field.comment.len()) > limits::PROPERTY_BYTES {
        bail!(TooLarge, "a table's comments, those inside types included, may take at most 1 MiB");
    }
    Ok(())
}

/// Of these fields and those inside their types.
fn sum_over<'a>(fields: impl IntoIterator<Item = &'a Field>, measure: &dyn Fn(&Field) -> usize) -> usize {
    fn within(kind: &TypeKind, measure: &dyn Fn(&Field) -> usize) -> usize {
        match kind {
            TypeKind::Array(element) => within(&element.kind, measure),
            TypeKind::Map(key, value) => within(&key.kind, measure) + within(&value.kind, measure),
            TypeKind::Row(fields) => sum_over(fields, measure),
            _ => 0,
        }
    }
    fields.into_iter().map(|field| measure(field) + within(&field.data_type.kind, measure)).sum()
}

fn mark_chosen_ignore(options: &mut Options) {
    if let Some(behavior) = options.get_mut(TableOptions::DELETE_BEHAVIOR)
        && behavior.trim().eq_ignore_ascii_case(DeleteBehavior::CHOSEN_IGNORE)
    {
        *behavior = DeleteBehavior::CHOSEN_IGNORE.into();
    }
}

fn check_paimon_options(properties: &Options) -> Result<()> {
    for (key, value) in properties.iter().filter(|(key, _)| key.starts_with(PAIMON_PREFIX)) {
        match PAIMON_OPTIONS.iter().find(|(known, _)| known == key) {
            Some((_, only)) if value.trim().eq_ignore_ascii_case(only) => {}
            Some((_, only)) => bail!(InvalidConfig, "{key}={} is not supported; only {only} is", quote(value)),
            None => bail!(InvalidConfig, "the lake option {} is not supported; leave it out", quote(key)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setting(key: &str, value: &str) -> Edits {
        Edits { set: [(key.into(), value.into())].into(), reset: Vec::new() }
    }

    #[test]
    fn a_table_that_was_stored_with_a_paimon_option_opens_and_can_be_altered() {
        let mut stored = Table::example("id INT", &["id"], &[]).unwrap();
        stored.descriptor.custom_properties.insert("paimon.file.format".into(), "orc".into());
        let table: Table = serde_json::from_value(serde_json::to_value(stored).unwrap()).unwrap();
        let alter = |change: TableChange| table.altered(change.admitted(&table, FormatLevel::FIRST)?, 0);

        let altered = alter(TableChange { options: setting(TableOptions::LAKE, "true"), ..Default::default() });
        assert_eq!(altered.unwrap().descriptor.custom_properties["paimon.file.format"], "orc");
        let custom_properties = Edits { reset: vec!["paimon.file.format".into()], ..Default::default() };
        let cleaned = alter(TableChange { custom_properties, ..Default::default() });
        assert!(cleaned.unwrap().descriptor.custom_properties.is_empty());

        let logged = TableChange { custom_properties: setting("paimon.bucket", "9"), ..Default::default() };
        assert!(alter(logged.clone()).is_err());
        assert!(table.altered(logged, 0).is_ok(), "a change that is in the Raft log must replay as it did");
    }
}
