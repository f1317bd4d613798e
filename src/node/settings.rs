//! Settings: defaults, then a TOML file, then `TABLETD_*` variables, then flags.

use std::collections::HashMap;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use config::{Config, File, FileFormat, Source, ValueKind};

use super::replicas::ServerSettings;
use crate::actors::coordinator::CoordinatorSettings;
use crate::cluster::Policy;
use crate::lake::LakeSettings;
use crate::model::text::quote;
use crate::model::{IoContext, Result, bail, error, nearest};
use crate::remote::S3Settings;
use crate::replica::SyncPolicy;
use crate::runtime::{DiskSettings, MemoryBudget};
use crate::service::ScrubSettings;

pub const AUTO_JOIN: &str = "controller.quorum.auto.join.enable";
pub const PLAINTEXT_FLUSS: &str = "tls.allow-plaintext-fluss";

const UPLOAD_INTERVAL_MIN: Duration = Duration::from_millis(100);

/// Every setting, with its default. `docs/configuration.md` explains them.
const DEFAULTS: &[(&str, &str)] = &[
    ("id", ""),
    ("dir", ""),
    ("remote", ""),
    ("listen", ""),
    ("http-listen", ""),
    ("fluss-listen", ""),
    ("advertise", ""),
    ("peer-advertise", ""),
    ("fluss-advertise", ""),
    ("insecure", "false"),
    ("users", ""),
    ("logins", "false"),
    ("node-secret", ""),
    ("tls.cert", ""),
    ("tls.key", ""),
    ("tls.ca", ""),
    ("tls.node-names", ""),
    (PLAINTEXT_FLUSS, "false"),
    ("log.format", "text"),
    ("coordinator", ""),
    ("rack", ""),
    ("bootstrap", "false"),
    ("join", ""),
    ("memory.budget", ""),
    ("disk.min-free", "256MiB"),
    ("disk.hang-timeout", "5s"),
    ("log.sync", "always"),
    ("log.segment-size", "64MiB"),
    ("log.upload-interval", "10s"),
    ("writer.expiry", "7d"),
    ("replica.lag-limit", "10s"),
    ("replica.offline-retry", "1m"),
    ("snapshot.interval", "10m"),
    ("snapshot.download-limit", "3"),
    ("tablet-server.replica-transition-thread-num", "2"),
    ("move.bandwidth", "100MiB"),
    ("move.limit", "4"),
    ("scrub.interval", "1d"),
    ("scrub.bandwidth", "8MiB"),
    ("historical.request-limit", "50"),
    ("historical.read-limit", "10"),
    ("lake.cache-size", "2GiB"),
    ("lake.snapshot-grace", "10m"),
    ("session.timeout", "3s"),
    ("session.read-lease", "320ms"),
    ("server.replace-after", "5m"),
    ("server.auto-rebalance", "true"),
    ("default.replication.factor", "3"),
    ("default.bucket.number", "1"),
    ("leader.auto-return", "true"),
    ("metadata.backup-interval", "1m"),
    ("trash.retention", "24h"),
    (AUTO_JOIN, "false"),
    ("controller.quorum.fetch.timeout", "2s"),
    ("controller.quorum.snapshot-entries", "2000"),
    ("s3.endpoint", ""),
    ("s3.region", ""),
    ("s3.virtual-host", "false"),
    ("s3.access-key", ""),
    ("s3.secret-key", ""),
    ("s3.instance-metadata", "false"),
    ("s3.client.endpoint", ""),
    ("s3.client.access-key", ""),
    ("s3.client.secret-key", ""),
];

/// Variables that are for clients and for logging.
const OTHER_VARIABLES: [&str; 6] =
    ["TABLETD_ENDPOINT", "TABLETD_LOG", "TABLETD_CONFIG", "TABLETD_USER", "TABLETD_PASSWORD", "TABLETD_CA"];

/// Their values are never shown.
const SECRETS: [&str; 5] =
    ["node-secret", "s3.access-key", "s3.secret-key", "s3.client.access-key", "s3.client.secret-key"];

#[derive(Clone)]
pub struct Settings {
    /// Each value, and where it came from.
    values: HashMap<&'static str, (String, &'static str)>,
    pub unknown_variables: Vec<String>,
}

fn variable(key: &str) -> String {
    format!("TABLETD_{}", key.to_uppercase().replace(['.', '-'], "_"))
}

/// The parser quotes the line that it stumbled on, which may hold a secret.
fn without_excerpt(cause: &config::ConfigError) -> String {
    Vec::from_iter(cause.to_string().lines().filter(|line| !line.contains(" |"))).join(": ")
}

/// Nested tables and dotted keys come to the same.
fn flatten(prefix: &str, table: config::Map<String, config::Value>, out: &mut Vec<(String, String)>) {
    for (key, value) in table {
        match value.kind {
            ValueKind::Table(inner) => flatten(&format!("{prefix}{key}."), inner, out),
            ValueKind::Array(items) => {
                out.push((format!("{prefix}{key}"), Vec::from_iter(items.iter().map(ToString::to_string)).join(",")))
            }
            scalar => out.push((format!("{prefix}{key}"), scalar.to_string())),
        }
    }
}

impl Settings {
    pub fn load(
        file: Option<&Path>,
        variables: impl Iterator<Item = (String, String)>,
        flags: &[(String, String)],
    ) -> Result<Self> {
        let values = DEFAULTS.iter().map(|(key, default)| (*key, (default.to_string(), "default"))).collect();
        let mut settings = Self { values, unknown_variables: Vec::new() };
        if let Some(path) = file {
            let (text, mut entries) = (std::fs::read_to_string(path).at(path)?, Vec::new());
            let source = File::from_str(text.trim_start_matches('\u{feff}'), FileFormat::Toml);
            let table = Config::builder().add_source(source).build().and_then(|config| config.collect());
            flatten(
                "",
                table.map_err(|cause| error!(InvalidConfig, "{}: {}", path.display(), without_excerpt(&cause)))?,
                &mut entries,
            );
            entries
                .iter()
                .try_for_each(|(key, value)| settings.take(key, value, "file"))
                .map_err(|e| e.context(path.display()))?;
        }
        for (name, value) in
            variables.filter(|(name, _)| name.starts_with("TABLETD_") && !OTHER_VARIABLES.contains(&name.as_str()))
        {
            match DEFAULTS.iter().find(|(key, _)| variable(key) == name) {
                Some((key, _)) => settings.take(key, &value, "variable")?,

                None => settings.unknown_variables.push(name),
            }
        }
        flags.iter().try_for_each(|(key, value)| settings.set(key, value))?;
        Ok(settings)
    }

    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.take(key, value, "flag")
    }

    fn take(&mut self, key: &str, value: &str, source: &'static str) -> Result<()> {
        let Some(slot) = self.values.get_mut(key.trim()) else {
            bail!(
                InvalidConfig,
                "there is no setting {}{}",
                quote(key),
                nearest(key, DEFAULTS.iter().map(|(key, _)| *key))
            );
        };
        *slot = (value.trim().into(), source);
        Ok(())
    }

    pub fn text(&self, key: &str) -> &str {
        &self.values[key].0
    }

    /// Each setting with its value and its source.
    pub fn describe(&self) -> impl Iterator<Item = (&'static str, &str, &'static str)> {
        DEFAULTS.iter().map(|(key, _)| {
            let (value, source) = &self.values[key];
            (*key, if SECRETS.contains(key) && !value.is_empty() { "(hidden)" } else { value }, *source)
        })
    }

    pub fn json_logs(&self) -> Result<bool> {
        self.read("log.format", "text or json", |text| ["text", "json"].contains(&text).then_some(text == "json"))
    }

    /// What Fluss's clients are given, to read snapshots with.
    pub fn client_s3(&self) -> Result<S3Settings> {
        let [access_key, secret_key] =
            ["s3.client.access-key", "s3.client.secret-key"].map(|key| self.text(key).to_owned());
        let own_keys = [self.text("s3.secret-key").into(), std::env::var("AWS_SECRET_ACCESS_KEY").unwrap_or_default()];
        if access_key.is_empty() != secret_key.is_empty() || (!secret_key.is_empty() && own_keys.contains(&secret_key))
        {
            bail!(
                InvalidConfig,
                "s3.client.access-key and s3.client.secret-key go together, and must not be the server's own keys"
            );
        }
        let endpoint = self.or("s3.client.endpoint", self.text("s3.endpoint")).into();
        Ok(S3Settings {
            endpoint,
            region: self.or("s3.region", "us-east-1").into(),
            access_key,
            secret_key,
            virtual_host: self.flag("s3.virtual-host")?,
            instance_metadata: false,
        })
    }

    pub fn or<'a>(&'a self, key: &str, default: &'a str) -> &'a str {
        Some(self.text(key)).filter(|text| !text.is_empty()).unwrap_or(default)
    }

    pub fn required(&self, key: &str) -> Result<&str> {
        Some(self.text(key)).filter(|text| !text.is_empty()).ok_or_else(|| error!(InvalidConfig, "--{key} is required"))
    }

    pub fn list(&self, key: &str) -> Vec<String> {
        self.text(key).split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
    }

    fn read<T>(&self, key: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        parse(self.text(key))
            .ok_or_else(|| error!(InvalidConfig, "{key}={} is not valid: expected {expected}", quote(self.text(key))))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        self.read(key, "true or false", |text| text.to_lowercase().parse().ok())
    }

    pub fn has_logins(&self) -> Result<bool> {
        Ok(self.flag("logins")? || !self.text("users").is_empty())
    }

    pub fn id(&self) -> Result<u32> {
        self.required("id")?;
        self.read("id", "a number from 0 to 2147483647", |text| text.parse::<i32>().ok()?.try_into().ok())
    }

    pub fn count<T: FromStr + From<u8> + PartialOrd>(&self, key: &str) -> Result<T> {
        self.read(key, "a number from 1 to 1000000", |text| {
            text.parse().ok().filter(|n| *n >= T::from(1) && text.parse().is_ok_and(|n: u32| n <= 1_000_000))
        })
    }

    pub fn duration(&self, key: &str) -> Result<Duration> {
        let sane = Duration::from_millis(1)..Duration::from_secs(100 * 365 * 86_400);
        self.read(key, "a duration above zero, like 500ms or 3s", |text| {
            humantime::parse_duration(text).ok().filter(|d| sane.contains(d))
        })
    }

    fn duration_or_never(&self, key: &str) -> Result<Option<Duration>> {
        let duration =
            self.read(key, "a duration like 5m, or 0 for never", |text| humantime::parse_duration(text).ok())?;
        Ok(Some(duration).filter(|duration| !duration.is_zero()))
    }

    fn size(&self, key: &str, least: u64) -> Result<u64> {
        let expected = format!("a size like 512MiB, at least {}", bytesize::ByteSize(least));
        self.read(key, &expected, |text| Some(text.parse::<bytesize::ByteSize>().ok()?.0).filter(|size| *size >= least))
    }

    pub fn s3(&self) -> Result<S3Settings> {
        let [endpoint, region, access_key, secret_key] =
            ["s3.endpoint", "s3.region", "s3.access-key", "s3.secret-key"].map(|key| self.text(key).into());
        Ok(S3Settings {
            endpoint,
            region,
            access_key,
            secret_key,
            virtual_host: self.flag("s3.virtual-host")?,
            instance_metadata: self.flag("s3.instance-metadata")?,
        })
    }

    pub fn memory_budget_bytes(&self) -> Result<usize> {
        match self.text("memory.budget") {
            "" => Ok(MemoryBudget::default_bytes()),
            _ => Ok(self.size("memory.budget", 64 << 20)? as usize),
        }
    }

    pub fn server(&self) -> Result<ServerSettings> {
        Ok(ServerSettings {
            memory_budget_bytes: self.memory_budget_bytes()?,
            disk: DiskSettings {
                min_free_bytes: self.size("disk.min-free", 1 << 20)?,
                hang_timeout: self.duration("disk.hang-timeout")?,
            },
            sync: self.read("log.sync", "always or interval", |text| match text {
                "always" => Some(SyncPolicy::Always),
                "interval" => Some(SyncPolicy::Interval),
                _ => None,
            })?,
            segment_bytes: self.size("log.segment-size", 1 << 10)?,
            upload_interval: self
                .duration_or_never("log.upload-interval")?
                .map(|interval| interval.max(UPLOAD_INTERVAL_MIN)),
            lag_limit: self.duration("replica.lag-limit")?,
            writer_expiry: self.duration("writer.expiry")?,
            snapshot_interval: self.duration("snapshot.interval")?,
            transitions_at_once: self.count("tablet-server.replica-transition-thread-num")?,
            downloads_at_once: self.count("snapshot.download-limit")?,
            move_bytes_per_second: self.size("move.bandwidth", 1 << 10)?,
            scrub: ScrubSettings {
                interval: self.duration_or_never("scrub.interval")?,
                bytes_per_second: self.size("scrub.bandwidth", 1 << 10)?,
            },
            transition_grace: Duration::from_secs(5),
            lake: LakeSettings {
                requests_at_once: self.count::<u16>("historical.request-limit")?.into(),
                reads_at_once: self.count::<u16>("historical.read-limit")?.into(),
                cache_disk_bytes: self.size("lake.cache-size", 1 << 20)?,
                snapshot_grace: self.duration("lake.snapshot-grace")?,
            },
        })
    }

    pub fn coordinator(&self) -> Result<CoordinatorSettings> {
        Ok(CoordinatorSettings {
            policy: Policy {
                session_timeout: self.duration("session.timeout")?,
                leaders_return: self.flag("leader.auto-return")?,
                moves_at_once: self.count("move.limit")?,
                offline_retry: self.duration("replica.offline-retry")?,
                replace_after: self.duration_or_never("server.replace-after")?,
                fills_new_servers: self.flag("server.auto-rebalance")?,
            },
            default_replicas: self.count("default.replication.factor")?,
            default_buckets: self.read("default.bucket.number", "a number from 1 to 4096", |text| {
                text.parse().ok().filter(|count| (1..=crate::model::limits::BUCKETS_PER_PARTITION).contains(count))
            })?,
            trash_retention: self.read("trash.retention", "a duration like 24h, or 0 to keep nothing", |text| {
                humantime::parse_duration(text).ok()
            })?,
            backup_interval: self.duration("metadata.backup-interval")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(file: &str, variables: &[(&str, &str)], flags: &[(&str, &str)]) -> Result<Settings> {
        let owned = |pairs: &[(&str, &str)]| {
            Vec::from_iter(pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())))
        };
        let path = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&path, file).unwrap();
        Settings::load(Some(path.path()), owned(variables).into_iter(), &owned(flags))
    }

    #[test]
    fn later_sources_win() {
        let file = "\u{feff}rack = 'file'\r\njoin = ['a:1', 'b:2']\r\n'log.sync' = 'interval'\r\n[move]\r\nlimit = 7\r\nbandwidth = '1MiB'";
        let variables = [("TABLETD_MOVE_LIMIT", "8"), ("TABLETD_RACK", "variable"), ("TABLETD_PORT", "tcp://x")];
        let settings = load(file, &variables, &[("rack", "flag")]).unwrap();
        let keys = ["rack", "move.limit", "move.bandwidth", "log.sync", "join", "session.timeout"];
        assert_eq!(keys.map(|key| settings.text(key)), ["flag", "8", "1MiB", "interval", "a:1,b:2", "3s"]);
    }

    #[test]
    fn mistakes_fail_start_up() {
        assert!(load("[log]\nsnyc = 'x'", &[], &[]).err().unwrap().message.contains("did you mean \"log.sync\"?"));
        let unquoted = load("node-secret = hunter2", &[], &[]).err().unwrap().message;
        assert!(unquoted.contains("line 1") && !unquoted.contains("hunter2"), "{unquoted}");
        let settings = load("", &[], &[("tablet-server.replica-transition-thread-num", "0")]).unwrap();
        assert!(settings.server().err().unwrap().message.contains("expected a number from 1"));
    }

    #[test]
    fn zero_means_that_no_server_is_replaced() {
        let after =
            |text| load("", &[], &[("server.replace-after", text)])?.coordinator().map(|c| c.policy.replace_after);
        assert_eq!([after("0"), after("0s"), after("1s")], [Ok(None), Ok(None), Ok(Some(Duration::from_secs(1)))]);
        assert!(after("5").unwrap_err().message.contains("0 for never"));
    }

    #[test]
    fn the_manual_lists_every_setting_with_its_default() {
        let manual = include_str!("../../docs/configuration.md");
        for (key, default) in DEFAULTS {
            let row = manual.lines().find(|line| line.starts_with(&format!("| `{key}` |")));
            assert!(row.is_some_and(|row| default.is_empty() || row.contains(&format!("| `{default}` |"))), "{key}");
        }
    }
}
