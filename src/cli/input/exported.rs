//! The definition that `export` leaves with a table's rows.

use std::fs::File;
use std::path::{Path, PathBuf};

use parquet::file::metadata::ParquetMetaDataReader;
use serde::{Deserialize, Serialize};

use super::parquet_file::decode;
use crate::model::{Result, TableDescriptor, error};
use crate::runtime::files;

#[derive(Serialize, Deserialize)]
pub struct Exported {
    pub table: TableDescriptor,
    pub last_auto_increment: i64,
}

impl Exported {
    /// In a Parquet file's metadata.
    pub const PARQUET_KEY: &str = "tabletd.table";
    /// Of the file that JSON Lines have beside them.
    pub const SUFFIX: &str = ".table.json";

    pub fn beside(path: &Path) -> PathBuf {
        [path.as_os_str(), Self::SUFFIX.as_ref()].join(std::ffi::OsStr::new("")).into()
    }

    /// `None` if the file is no export.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        // A pipe can be read only once.
        if !path.is_file() {
            return Ok(None);
        }
        let in_footer = || {
            let footer = decode(|| ParquetMetaDataReader::new().parse_and_finish(&File::open(path)?)).ok()?;
            footer
                .file_metadata()
                .key_value_metadata()?
                .iter()
                .find(|pair| pair.key == Self::PARQUET_KEY)?
                .value
                .clone()
        };
        let beside =
            files::read_if_present(&Self::beside(path))?.map(|text| encoding_rs::UTF_8.decode(&text).0.into_owned());
        let parse = |text: String| {
            serde_json::from_str(&text).map_err(|cause| {
                error!(InvalidRecord, "{}: its table's definition is damaged: {cause}", path.display())
            })
        };
        beside.or_else(in_footer).map(parse).transpose()
    }
}
