#![no_main]

use std::sync::LazyLock;

use tabletd_fuzz::record::{BatchHeader, ChangeBatch, ChangeBatchBuilder, Op, Packer};
use tabletd_fuzz::{Sample, edited, repair_checksum, schemas_with_rows};

static SAMPLES: LazyLock<Vec<Sample<()>>> = LazyLock::new(|| {
    let sample = |(_, rows): (_, Vec<Vec<u8>>)| {
        let mut builder = ChangeBatchBuilder::with_capacity(0);
        for (op, row) in [Op::Insert, Op::UpdateBefore, Op::UpdateAfter, Op::Delete].into_iter().zip(&rows) {
            builder.push(op, b"k", row);
        }
        let mut large = ChangeBatchBuilder::with_capacity(0);
        large.push(Op::Insert, b"k", &builder.bytes().repeat(20));
        let mut batches = [builder, large].map(|builder| builder.finish(1, 0, Default::default(), 0, None));
        Packer::default().pack(&mut batches[1]);
        Sample { context: (), bytes: ChangeBatch::join_stored(&batches).into() }
    };
    schemas_with_rows(4).map(sample).collect()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(((), mut bytes)) = edited(&SAMPLES, input) else { return };
    let mut rest = &mut bytes[..];
    while let Some((batch, next)) = BatchHeader::peek(rest).ok().and_then(|h| rest.split_at_mut_checked(h.size_bytes)) {
        repair_checksum(batch, 8);
        rest = next;
    }
    for batch in ChangeBatch::split(bytes.into()).unwrap_or_default() {
        assert!(batch.header.end_offset() > batch.header.base_offset);
        batch.records().map_while(Result::ok).for_each(drop);
    }
});
