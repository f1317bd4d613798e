//! Times as the command line takes them.

use std::ops::Range;

use crate::model::text;

pub fn parse(text: &str) -> Result<i64, &'static str> {
    // From 2001 to 2286. A number of another length is far more likely to be in another unit, or a date.
    const MILLISECONDS: Range<i64> = 1_000_000_000_000..10_000_000_000_000;
    if let Ok(number) = text.parse() {
        let refusal = "a number must be milliseconds since 1970, which have 13 digits; \
            add 000 to seconds, and write a date like 2026-12-31";
        return if number == 0 || MILLISECONDS.contains(&number) { Ok(number) } else { Err(refusal) };
    }
    let age = if text == "now" {
        Some(Default::default())
    } else {
        humantime::parse_duration(text.trim_end_matches(" ago")).ok()
    };
    let instant = text::parse_instant(text).map(text::epoch_millis);
    let before_now = age.and_then(|age| crate::runtime::now_ms().checked_sub(age.as_millis().try_into().ok()?));
    instant
        .or(before_now)
        .ok_or("expected a time like 2026-01-23T10:13:47Z, milliseconds since 1970, or an age like 5m")
}
