#![no_main]

use std::collections::HashMap;
use std::sync::LazyLock;

use arrow_array::RecordBatch;
use tabletd_fuzz::model::Field;
use tabletd_fuzz::record::log_batch::{Compression, Header, Produced, Projection, write_changes, write_payload};
use tabletd_fuzz::record::{arrow, decode_row};
use tabletd_fuzz::{Sample, edited, repair_checksum, repair_length, samples, schemas_with_rows};

const HEADER: Header = Header { base_offset: 0, time_ms: 0, schema_id: 1, writer: None, count: 20 };

static SAMPLES: LazyLock<Vec<Sample<Vec<Field>>>> = LazyLock::new(|| {
    let in_each_compression = |(fields, rows): (Vec<Field>, Vec<_>)| {
        [Compression::None, Compression::Lz4, Compression::Zstd(3)].map(|compression| {
            let mut bytes = Vec::new();
            write_changes(&mut bytes, &HEADER, &fields, None, &samples::borrowed(&rows), None, compression).unwrap();
            Sample { context: fields.clone(), bytes }
        })
    };
    schemas_with_rows(HEADER.count as usize).flat_map(in_each_compression).collect()
});

fn read_as_client(fields: &[Field], payload: &[u8]) -> RecordBatch {
    let (metadata, body) = payload[8..].split_at(u32::from_le_bytes(payload[4..8].try_into().unwrap()) as usize);
    let message = arrow_ipc::root_as_message(metadata).unwrap();
    let (batch, schema) = (message.header_as_record_batch().unwrap(), arrow::schema(fields));
    arrow_ipc::reader::read_record_batch(&body.into(), batch, schema, &HashMap::new(), None, &message.version())
        .unwrap()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((fields, mut bytes)) = edited(&SAMPLES, input) else { return };
    let checked_from = if bytes.get(12) == Some(&2) { 29 } else { 25 };
    repair_length(&mut bytes, 12);
    repair_checksum(&mut bytes, checked_from);
    let Ok(produced) = Produced::parse(bytes.into()) else { return };
    let Ok(columns) = produced.check(fields) else { return };
    arrow::to_rows(fields, &columns, |row| decode_row(fields, row).map(drop)).unwrap();
    assert_eq!(read_as_client(fields, &produced.payload), columns);

    let (mut served, last) = (Vec::new(), fields.len() - 1);
    let projection = Some(Projection { positions: &[last], latest_fields: fields });
    let header = Header { count: produced.count, ..HEADER };
    write_payload(&mut served, &header, fields, &produced.payload, projection).unwrap();
    let projected = Produced::parse(served.into()).unwrap().check(&fields[last..]).unwrap();
    assert_eq!(projected.column(0), columns.column(last));
});
