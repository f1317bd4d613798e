//! The words that files use for a missing value.

use super::options::InputOptions;

const WORDS: [&str; 12] = ["NA", "\\N", "None", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "NaT"];

/// A set of such words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Markers(u16);

impl Markers {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u16::MAX);
    /// Also Namibia, North America and more.
    pub const NA: Self = Self(1);
    /// What database dumps write, and nobody's data.
    pub const BACKSLASH_N: Self = Self(1 << 1);
    /// Also an everyday answer.
    pub const WORD_NONE: Self = Self(1 << 2);
    /// Also a value of the floating-point types.
    pub const NAN: Self = Self(1 << 9 | 1 << 10);
    /// Any word given with `--null`.
    pub const GIVEN: Self = Self(1 << 15);

    /// The set that holds `text` if that is such a word, and otherwise the empty set.
    #[inline]
    pub fn of(text: &str, options: &InputOptions) -> Self {
        if !options.null.is_empty() {
            return if options.null.iter().any(|word| word == text) { Self::GIVEN } else { Self::NONE };
        }
        if text.len() > 4 || !matches!(text.as_bytes().first(), Some(b'N' | b'n' | b'\\' | b'#' | b'<')) {
            return Self::NONE;
        }
        WORDS.iter().position(|word| *word == text).map_or(Self::NONE, |at| Self(1 << at))
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// Whether `text` is the kind of code among which `NA` is a country, an airline or a sales region.
pub(super) fn is_code_like_na(text: &str) -> bool {
    (text.len() == 2 && text.bytes().all(|byte| byte.is_ascii_uppercase())) || matches!(text, "EMEA" | "APAC" | "LATAM")
}
