#![no_main]

// The parser uses macros that `model` keeps to its own crate, so the target has its own copy of both.
#[allow(dead_code)]
#[path = "../../src/rpc/fluss/frame.rs"]
mod frame;
#[allow(dead_code, unused_imports)]
#[path = "../../src/model/mod.rs"]
mod model;

use bytes::Bytes;
use model::limits::REQUEST_BYTES;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((prefix, rest)) = input.split_first_chunk() else { return };
    if let Ok(size_bytes) = frame::announced_bytes(*prefix, REQUEST_BYTES) {
        assert!(size_bytes <= REQUEST_BYTES);
    }
    drop(frame::parse_request(Bytes::copy_from_slice(rest)));
});
