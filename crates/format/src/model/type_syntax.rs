//! Parses SQL types and column lists such as `id BIGINT NOT NULL, tags ARRAY<STRING>`.

use std::str::FromStr;

use super::text::quote;
use super::{DataType, Error, Field, Result, TypeKind, bail, error, limits};

impl FromStr for DataType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parser = Parser { rest: text };
        let data_type = parser.data_type(0)?;
        parser.end()?;
        data_type.check(0)?;
        Ok(data_type)
    }
}

impl Field {
    /// Parses `name TYPE, name TYPE, ...`. Backquotes or double quotes protect a name.
    pub fn parse_list(text: &str) -> Result<Vec<Field>> {
        let mut parser = Parser { rest: text };
        let fields = parser.fields(0)?;
        parser.end()?;
        Ok(fields)
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn fields(&mut self, depth: usize) -> Result<Vec<Field>> {
        let mut fields = Vec::new();
        loop {
            let name = match self.quoted('`').or_else(|| self.quoted('"')) {
                Some(name) => name,
                None => self.word().ok_or_else(|| self.expected("a column name"))?.to_owned(),
            };
            let data_type = self.data_type(depth).map_err(|e| e.context(format_args!("column {}", quote(&name))))?;
            self.keywords(&["COMMENT"]);
            let comment = self.quoted('\'').unwrap_or_default();
            fields.push(Field { name, data_type, comment });
            if !self.symbol(',') || self.rest.trim().is_empty() {
                return Ok(fields);
            }
        }
    }

    fn data_type(&mut self, depth: usize) -> Result<DataType> {
        use TypeKind::*;
        if depth > limits::TYPE_DEPTH {
            bail!(InvalidTable, "types may be nested at most {} deep", limits::TYPE_DEPTH);
        }
        let word = self.word().ok_or_else(|| self.expected("a type"))?;
        let kind = match word.to_ascii_uppercase().as_str() {
            "BOOLEAN" | "BOOL" => Boolean,
            "TINYINT" => TinyInt,
            "SMALLINT" => SmallInt,
            "INT" | "INTEGER" => Int,
            "BIGINT" => BigInt,
            "FLOAT" | "REAL" => Float,
            "DOUBLE" => {
                self.keywords(&["PRECISION"]);
                Double
            }
            "CHAR" => Char(self.parameter(1)?),
            "VARCHAR" if self.symbol('(') => bail!(InvalidTable, "VARCHAR with a length is not supported; use STRING"),
            "STRING" | "TEXT" | "VARCHAR" => String,
            "BINARY" => Binary(self.parameter(1)?),
            "BYTES" | "VARBINARY" => Bytes,
            "DECIMAL" | "NUMERIC" => self.decimal()?,
            "DATE" => Date,
            "TIME" => Time(self.parameter(0)?),
            "TIMESTAMP_LTZ" => TimestampLtz(self.parameter(6)?),
            "TIMESTAMP" => {
                let digits = self.parameter(6)?;
                self.keywords(&["WITHOUT", "TIME", "ZONE"]);
                let local = self.keywords(&["WITH", "LOCAL", "TIME", "ZONE"]);
                if local { TimestampLtz(digits) } else { Timestamp(digits) }
            }
            "ARRAY" => self.angled(|p| Ok(Array(Box::new(p.data_type(depth + 1)?))))?,
            "MAP" => self.angled(|p| {
                let key = DataType { nullable: false, ..p.data_type(depth + 1)? };
                p.require(',')?;
                Ok(Map(Box::new(key), Box::new(p.data_type(depth + 1)?)))
            })?,
            "ROW" => self.angled(|p| Ok(Row(p.fields(depth + 1)?)))?,
            _ => bail!(
                InvalidTable,
                "unknown type {}; the types are BOOLEAN, TINYINT, SMALLINT, INT, BIGINT, FLOAT, DOUBLE, DECIMAL, \
                 CHAR, STRING, BINARY, BYTES, DATE, TIME, TIMESTAMP, TIMESTAMP_LTZ, ARRAY, MAP and ROW",
                quote(word)
            ),
        };
        self.keywords(&["NULL"]);
        Ok(DataType { kind, nullable: !self.keywords(&["NOT", "NULL"]) })
    }

    fn decimal(&mut self) -> Result<TypeKind> {
        let (mut precision, mut scale) = (10, 0);
        if self.symbol('(') {
            precision = self.number()?;
            if self.symbol(',') {
                scale = self.number()?;
            }
            self.require(')')?;
        }
        Ok(TypeKind::Decimal { precision, scale })
    }

    fn angled(&mut self, inside: impl FnOnce(&mut Self) -> Result<TypeKind>) -> Result<TypeKind> {
        self.require('<')?;
        let kind = inside(self)?;
        self.require('>')?;
        Ok(kind)
    }

    fn parameter<T: FromStr>(&mut self, default: T) -> Result<T> {
        if !self.symbol('(') {
            return Ok(default);
        }
        let number = self.number()?;
        self.require(')')?;
        Ok(number)
    }

    fn number<T: FromStr>(&mut self) -> Result<T> {
        let failure = self.expected("a size in range");
        self.word().and_then(|word| word.parse().ok()).ok_or(failure)
    }

    fn word(&mut self) -> Option<&'a str> {
        let text = self.rest.trim_start();
        let end = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
        let (word, rest) = text.split_at(end);
        self.rest = rest;
        (!word.is_empty()).then_some(word)
    }

    fn keywords(&mut self, words: &[&str]) -> bool {
        let start = self.rest;
        let found = words.iter().all(|word| self.word().is_some_and(|next| next.eq_ignore_ascii_case(word)));
        if !found {
            self.rest = start;
        }
        found
    }

    /// Text between two `mark`s, in which a doubled mark stands for itself.
    fn quoted(&mut self, mark: char) -> Option<String> {
        let mut rest = self.rest.trim_start().strip_prefix(mark)?;
        let mut text = String::new();
        loop {
            let (part, after) = rest.split_once(mark)?;
            text.push_str(part);
            let Some(after) = after.strip_prefix(mark) else {
                self.rest = after;
                return Some(text);
            };
            text.push(mark);
            rest = after;
        }
    }

    fn symbol(&mut self, symbol: char) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn require(&mut self, symbol: char) -> Result<()> {
        if self.symbol(symbol) { Ok(()) } else { Err(self.expected(&format!("'{symbol}'"))) }
    }

    fn end(&self) -> Result<()> {
        if self.rest.trim().is_empty() { Ok(()) } else { Err(self.expected("a comma or the end")) }
    }

    fn expected(&self, what: &str) -> Error {
        match self.rest.trim() {
            "" => error!(InvalidTable, "expected {what} at the end"),
            rest => error!(InvalidTable, "expected {what} at {}", quote(rest)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_print_as_they_parse() {
        let text =
            "ROW<`a b` MAP<STRING NOT NULL, ARRAY<DECIMAL(10, 2) NOT NULL>>, t TIMESTAMP_LTZ(3) COMMENT 'it''s'>";
        assert_eq!(text.parse::<DataType>().unwrap().to_string(), text);
        let spelled: DataType = "timestamp(3) with local time zone not null".parse().unwrap();
        assert_eq!(spelled.to_string(), "TIMESTAMP_LTZ(3) NOT NULL");
    }

    #[test]
    fn mistakes_are_named() {
        let message = |text| Field::parse_list(text).unwrap_err().message;
        assert!(message("id BIGNIT").starts_with("column \"id\": unknown type \"BIGNIT\""));
        assert_eq!(message("id"), "column \"id\": expected a type at the end");
        assert_eq!(message("id INT name STRING"), "expected a comma or the end at \"name STRING\"");
    }

    #[test]
    fn nesting_stops_at_the_limit() {
        let nested = |depth| format!("{}INT{}", "ARRAY<".repeat(depth), ">".repeat(depth)).parse::<DataType>();
        assert!(nested(32).is_ok());
        assert!(nested(33).is_err());
        assert!(nested(100_000).is_err());
    }
}
