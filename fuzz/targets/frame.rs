#![no_main]

use bytes::Bytes;
use tabletd_fuzz::frame;
use tabletd_fuzz::model::limits::REQUEST_BYTES;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((prefix, rest)) = input.split_first_chunk() else { return };
    if let Ok(size_bytes) = frame::announced_bytes(*prefix, REQUEST_BYTES) {
        assert!(size_bytes <= REQUEST_BYTES);
    }
    drop(frame::parse_request(Bytes::copy_from_slice(rest)));
});
