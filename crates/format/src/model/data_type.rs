use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::text::quote;
use super::{Error, Result, bail, limits};

/// A column type. It parses from and prints as SQL: `ARRAY<DECIMAL(10, 2) NOT NULL>`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct DataType {
    pub kind: TypeKind,
    pub nullable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TypeKind {
    Boolean,
    TinyInt,
    SmallInt,
    Int,
    BigInt,
    Float,
    Double,
    Char(u32),
    String,
    Binary(u32),
    Bytes,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Date,
    /// The number is the count of fractional digits, here and for both timestamps.
    Time(u8),
    Timestamp(u8),
    TimestampLtz(u8),
    Array(Box<DataType>),
    Map(Box<DataType>, Box<DataType>),
    Row(Vec<Field>),
}

/// A column of a table, or a field of a `ROW`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Field {
    pub name: String,
    pub data_type: DataType,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub comment: String,
}

impl Field {
    pub fn new(name: impl Into<String>, data_type: impl Into<DataType>) -> Self {
        Self { name: name.into(), data_type: data_type.into(), comment: String::new() }
    }

    pub fn with_comment(self, comment: impl Into<String>) -> Self {
        Self { comment: comment.into(), ..self }
    }

    #[doc(hidden)]
    pub fn check_all(fields: &[Field], depth: usize) -> Result<()> {
        if fields.is_empty() || fields.len() > limits::COLUMNS {
            bail!(InvalidTable, "there are {} columns; 1 to {} are allowed", fields.len(), limits::COLUMNS);
        }
        let mut seen = HashSet::new();
        for Field { name, data_type, .. } in fields {
            if name.trim().is_empty() || name.chars().count() > limits::NAME_CHARS || name.contains(char::is_control) {
                bail!(
                    InvalidTable,
                    "column name {} must be 1 to {} printable characters",
                    quote(name),
                    limits::NAME_CHARS
                );
            }
            if !seen.insert(name) {
                bail!(InvalidTable, "column {} appears twice", quote(name));
            }
            data_type.check(depth).map_err(|e| e.context(format_args!("column {}", quote(name))))?;
        }
        Ok(())
    }
}

impl From<TypeKind> for DataType {
    fn from(kind: TypeKind) -> Self {
        Self { kind, nullable: true }
    }
}

impl DataType {
    #[doc(hidden)]
    pub fn is_nested(&self) -> bool {
        matches!(self.kind, TypeKind::Array(_) | TypeKind::Map(..) | TypeKind::Row(_))
    }

    #[doc(hidden)]
    pub fn is_integer(&self) -> bool {
        matches!(self.kind, TypeKind::TinyInt | TypeKind::SmallInt | TypeKind::Int | TypeKind::BigInt)
    }

    #[doc(hidden)]
    pub fn is_numeric(&self) -> bool {
        self.is_integer() || matches!(self.kind, TypeKind::Float | TypeKind::Double | TypeKind::Decimal { .. })
    }

    pub(super) fn check(&self, depth: usize) -> Result<()> {
        use TypeKind::*;
        if depth > limits::TYPE_DEPTH {
            bail!(InvalidTable, "types may be nested at most {} deep", limits::TYPE_DEPTH);
        }
        match &self.kind {
            Char(length) | Binary(length) if *length == 0 || *length as usize > limits::ROW_BYTES => {
                bail!(InvalidTable, "the length of {} must be 1 to {}", self.kind, limits::ROW_BYTES)
            }
            Decimal { precision, scale } if !(1..=38).contains(precision) || scale > precision => {
                bail!(InvalidTable, "{} needs a precision of 1 to 38 and a scale no greater", self.kind)
            }
            Time(digits) | Timestamp(digits) | TimestampLtz(digits) if *digits > 9 => {
                bail!(InvalidTable, "the precision of {} must be 0 to 9", self.kind)
            }
            Array(element) => element.check(depth + 1),
            Map(key, value) => key.check(depth + 1).and(value.check(depth + 1)),
            Row(fields) => Field::check_all(fields, depth + 1),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for TypeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use TypeKind::*;
        match self {
            Boolean => f.write_str("BOOLEAN"),
            TinyInt => f.write_str("TINYINT"),
            SmallInt => f.write_str("SMALLINT"),
            Int => f.write_str("INT"),
            BigInt => f.write_str("BIGINT"),
            Float => f.write_str("FLOAT"),
            Double => f.write_str("DOUBLE"),
            Char(length) => write!(f, "CHAR({length})"),
            String => f.write_str("STRING"),
            Binary(length) => write!(f, "BINARY({length})"),
            Bytes => f.write_str("BYTES"),
            Decimal { precision, scale } => write!(f, "DECIMAL({precision}, {scale})"),
            Date => f.write_str("DATE"),
            Time(digits) => write!(f, "TIME({digits})"),
            Timestamp(digits) => write!(f, "TIMESTAMP({digits})"),
            TimestampLtz(digits) => write!(f, "TIMESTAMP_LTZ({digits})"),
            Array(element) => write!(f, "ARRAY<{element}>"),
            Map(key, value) => write!(f, "MAP<{key}, {value}>"),
            Row(fields) => {
                let fields: Vec<_> = fields.iter().map(Field::to_string).collect();
                write!(f, "ROW<{}>", fields.join(", "))
            }
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.kind, if self.nullable { "" } else { " NOT NULL" })
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.chars().all(|c| c.is_alphanumeric() || c == '_') {
            write!(f, "{} {}", self.name, self.data_type)?;
        } else {
            write!(f, "`{}` {}", self.name.replace('`', "``"), self.data_type)?;
        }
        if !self.comment.is_empty() {
            write!(f, " COMMENT '{}'", self.comment.replace('\'', "''"))?;
        }
        Ok(())
    }
}

impl From<DataType> for String {
    fn from(data_type: DataType) -> Self {
        data_type.to_string()
    }
}

impl TryFrom<String> for DataType {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
