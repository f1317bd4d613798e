//! How periods are spelled in the names of partitions: the patterns of Java's `DateTimeFormatter` that keep their order.

use super::limits;

const DIGIT: char = '#';

#[derive(Clone, Debug, PartialEq)]
pub(super) struct TimeFormat {
    pub pattern: String,
    /// A name, with a mark in the place of each of the period's digits.
    layout: String,
}

impl TimeFormat {
    /// `None` unless it has exactly the fields of `plain`, and gives valid names.
    pub fn parse(pattern: &str, plain: &str) -> Option<Self> {
        let (mut layout, mut fields) = (String::new(), String::new());
        for (number, part) in pattern.split('\'').enumerate() {
            let is_quoted = number % 2 == 1;
            for run in part.as_bytes().chunk_by(|a, b| a == b).map(str::from_utf8) {
                let (field, padding) = match run.ok()? {
                    text if is_quoted || !text.starts_with(char::is_alphabetic) => {
                        text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)).then_some(())?;
                        ("", text)
                    }
                    "yyyy" | "uuuu" => ("yyyy", ""),
                    "QQ" => ("Q", "0"),
                    field @ ("Q" | "MM" | "dd" | "HH") => (field, ""),
                    _ => return None,
                };
                layout.extend(padding.chars().chain(field.chars().map(|_| DIGIT)));
                fields += field;
            }
        }
        let is_closed = pattern.matches('\'').count().is_multiple_of(2) && !pattern.contains("''");
        let is_name = layout.len() <= limits::NAME_CHARS && !layout.starts_with("__");
        (is_closed && is_name && fields == plain).then(|| Self { pattern: pattern.into(), layout })
    }

    pub fn spell(&self, period: u64) -> String {
        let digits = format!("{period:0width$}", width = self.layout.matches(DIGIT).count());
        let mut digits = digits.chars();
        self.layout.chars().map(|c| if c == DIGIT { digits.next().unwrap_or(c) } else { c }).collect()
    }

    /// It looks only at the digits' places.
    pub fn read(&self, name: &str) -> Option<u64> {
        let digits = self.layout.chars().zip(name.chars()).filter_map(|(mark, c)| (mark == DIGIT).then_some(c));
        String::from_iter(digits).parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_whose_names_would_not_sort_or_be_valid_is_refused() {
        for pattern in [
            "",
            "dd-MM-yyyy",
            "yyyy-MM",
            "yyyy-M-dd",
            "yy-yyMMdd",
            "yyyy/MM/dd",
            "yyyyMMddHH",
            "__yyyyMMdd",
            "yyyyMM[dd]",
            "yyyyMMdd'x",
            "yyyyMMdd'é'",
        ] {
            assert_eq!(TimeFormat::parse(pattern, "yyyyMMdd"), None, "{pattern}");
        }
    }
}
