use std::collections::HashMap;
use std::io::Write;

use arrow_array::new_null_array;
use arrow_ipc::writer::{IpcWriteOptions, StreamWriter};
use arrow_ipc::{CompressionType, MetadataVersion};
use lz4_flex::frame::{BlockMode, FrameEncoder, FrameInfo};
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::*;
use crate::model::{ErrorCode, Value, limits};
use crate::record::arrow::samples::{borrowed, every_type, mangle, random_rows, row_of, vectors};
use crate::record::arrow::schema;
use crate::record::decode_row;

const COMPRESSIONS: [Compression; 3] = [Compression::None, Compression::Lz4, Compression::Zstd(3)];

fn header(count: usize) -> Header {
    let writer = Some(WriterSequence::new(7, 0));
    Header { base_offset: 0, time_ms: 0, schema_id: 1, writer, count: count as u32 }
}

fn batch_of(fields: &[Field], rows: &[Vec<u8>], projection: Option<Projection>, compression: Compression) -> Bytes {
    let mut out = Vec::new();
    write_changes(&mut out, &header(rows.len()), fields, None, &borrowed(rows), projection, compression).unwrap();
    out.into()
}

fn with_checksum(mut batch: Vec<u8>) -> Bytes {
    let from = if batch[12] == 2 { CHECKED_FROM + 4 } else { CHECKED_FROM };
    let (length, checksum) = ((batch.len() - LENGTH_FROM) as u32, crc32c(&batch[from..]));
    batch[8..12].copy_from_slice(&length.to_le_bytes());
    batch[from - 4..from].copy_from_slice(&checksum.to_le_bytes());
    batch.into()
}

fn metadata_bytes(payload: &[u8]) -> usize {
    Cursor::new(&payload[4..]).u32().unwrap() as usize
}

/// Reads a payload as the Rust client does.
fn read_as_client(fields: &[Field], payload: &[u8]) -> RecordBatch {
    let (metadata, body) = payload[8..].split_at(metadata_bytes(payload));
    let batch = arrow_ipc::root_as_message(metadata).unwrap().header_as_record_batch().unwrap();
    let (schema, version) = (schema(fields), MetadataVersion::V5);
    arrow_ipc::reader::read_record_batch(&body.into(), batch, schema, &HashMap::new(), None, &version).unwrap()
}

/// Writes a payload as the Rust client does.
fn write_as_client(batch: &RecordBatch, codec: Option<CompressionType>) -> Bytes {
    let options = IpcWriteOptions::default().try_with_compression(codec).unwrap();
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), &batch.schema(), options).unwrap();
    let schema_bytes = writer.get_ref().len();
    writer.write(batch).unwrap();
    writer.get_ref()[schema_bytes..].to_vec().into()
}

/// A batch of `count` BIGINTs, all zero, whose values buffer is replaced with `frame`.
fn with_frame(count: usize, compression: Compression, announced_bytes: i64, frame: &[u8]) -> Produced {
    let fields = Field::parse_list("n BIGINT").unwrap();
    let rows = vec![row_of(&fields, &[0.into()]); count];
    let produced = Produced::parse(batch_of(&fields, &rows, None, compression)).unwrap();
    let body_start = 8 + metadata_bytes(&produced.payload);
    let message = arrow_ipc::root_as_message(&produced.payload[8..body_start]).unwrap();
    let values = message.header_as_record_batch().unwrap().buffers().unwrap().get(1);
    let mut payload = produced.payload[..body_start + values.offset() as usize].to_vec();
    payload.extend(announced_bytes.to_le_bytes().iter().chain(frame));
    payload.resize(payload.len().next_multiple_of(8), 0);
    let length_at = values.0.as_ptr().addr() - produced.payload.as_ptr().addr() + 8;
    let body_length_at =
        8 + message._tab.loc() + usize::from(message._tab.vtable().get(arrow_ipc::Message::VT_BODYLENGTH));
    for (position, length) in [(length_at, 8 + frame.len()), (body_length_at, payload.len() - body_start)] {
        payload[position..position + 8].copy_from_slice(&(length as u64).to_le_bytes());
    }
    Produced { payload: payload.into(), ..produced }
}

fn lz4_frame(bytes: &[u8], block_mode: BlockMode) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(FrameInfo::new().block_mode(block_mode), Vec::new());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn the_clients_batches_are_read_and_served_unchanged() {
    let fields = Field::parse_list("id INT, name STRING").unwrap();
    let names = ["a".into(), Value::Null, "c".repeat(80).into()];
    let rows: Vec<_> = (1..).zip(names).map(|(id, name)| row_of(&fields, &[Value::Int(id), name])).collect();
    let mut batches: Vec<_> =
        vectors("log_appends").iter().map(|case| hex::decode(case["batch"].as_str().unwrap()).unwrap()).collect();
    let with_statistics = batches.iter().find(|batch| batch[12] == 1).unwrap();
    let with_epoch = [&with_statistics[..12], &[2], &with_statistics[13..21], &[9; 4], &with_statistics[21..]].concat();
    batches.push(with_checksum(with_epoch).into());
    assert_eq!(batches.len(), 4);
    for sent in batches {
        let produced = Produced::parse(sent.clone().into()).unwrap();
        assert_eq!((produced.schema_id, produced.writer, produced.count), (1, header(3).writer, 3));
        assert_eq!(produced.check(&fields).unwrap(), from_rows(&fields, &borrowed(&rows), None).unwrap());
        let mut served = Vec::new();
        write_payload(&mut served, &header(3), &fields, &produced.payload, None).unwrap();
        assert!(sent.ends_with(&served[HEADER_BYTES..]));
        assert!(sent[12] != 0 || sent == served);
    }
}

#[test]
fn every_type_passes_both_ways_between_us_and_arrows_own_codec() {
    let fields = every_type();
    let codecs = [None, Some(CompressionType::LZ4_FRAME), Some(CompressionType::ZSTD)];
    for count in [1, 300] {
        let rows = random_rows(&fields, count, &mut StdRng::seed_from_u64(1));
        let expected = from_rows(&fields, &borrowed(&rows), None).unwrap();
        for (compression, codec) in COMPRESSIONS.into_iter().zip(codecs) {
            let ours = Produced::parse(batch_of(&fields, &rows, None, compression)).unwrap();
            assert_eq!(read_as_client(&fields, &ours.payload), expected);
            assert_eq!(ours.check(&fields).unwrap(), expected);
            let unaligned = Bytes::from([&[0], &write_as_client(&expected, codec)[..]].concat()).slice(1..);
            let decoded = decode_payload(&fields, &unaligned).unwrap();
            assert_eq!(decoded, expected);
            let used = decoded.columns().iter().map(|column| column.to_data().get_slice_memory_size().unwrap());
            assert!(decoded_bytes(&unaligned).unwrap() >= used.sum());
        }
    }
}

#[test]
fn a_projection_has_nulls_for_columns_added_since() {
    let latest_fields = &every_type();
    let fields = &latest_fields[..30];
    let rows = random_rows(fields, 100, &mut StdRng::seed_from_u64(2));
    let whole = from_rows(fields, &borrowed(&rows), None).unwrap();
    let shifted = [fields, &latest_fields[1..]].concat();
    let cases = [(vec![0, 8, 27], latest_fields), (vec![1, 29, 52], latest_fields), ((30..83).collect(), &shifted)];
    for ((positions, latest_fields), compression) in cases.iter().flat_map(|case| COMPRESSIONS.map(|c| (case, c))) {
        // Only nullable columns can be added.
        let positions: Vec<_> =
            positions.iter().copied().filter(|&p| p < fields.len() || latest_fields[p].data_type.nullable).collect();
        let projected: Vec<_> = positions.iter().map(|&position| latest_fields[position].clone()).collect();
        let projection = Some(Projection { positions: &positions, latest_fields });
        let stored = Produced::parse(batch_of(fields, &rows, None, compression)).unwrap();
        let mut picked = Vec::new();
        write_payload(&mut picked, &header(100), fields, &stored.payload, projection).unwrap();
        for served in [picked.into(), batch_of(fields, &rows, projection, compression)] {
            let served = Produced::parse(served).unwrap();
            served.check(&projected).unwrap();
            for (position, column) in positions.iter().zip(read_as_client(&projected, &served.payload).columns()) {
                assert_eq!(column, whole.columns().get(*position).unwrap_or(&new_null_array(column.data_type(), 100)));
            }
        }
    }
}

#[test]
fn a_bad_projection_writes_nothing() {
    let fields = Field::parse_list("a INT, b INT").unwrap();
    let payload = Produced::parse(batch_of(&fields, &[vec![3]], None, Compression::None)).unwrap().payload;
    for positions in [&[][..], &[1, 0], &[1, 1], &[2]] {
        let (mut out, projection) = (vec![9], Some(Projection { positions, latest_fields: &fields }));
        let error = write_payload(&mut out, &header(1), &fields, &payload, projection).unwrap_err();
        assert_eq!((error.code, out), (ErrorCode::InvalidRequest, vec![9]));
    }
}

#[test]
fn added_columns_cannot_take_unbounded_memory() {
    let latest_fields = &Field::parse_list("a INT, b BINARY(16000000)").unwrap();
    let (rows, projection) = ([&[1][..]; 100], Some(Projection { positions: &[1], latest_fields }));
    let written =
        write_changes(&mut Vec::new(), &header(100), &latest_fields[..1], None, &rows, projection, Compression::None);
    assert_eq!(written.unwrap_err().code, ErrorCode::TooLarge);
}

#[test]
fn change_types_lie_between_the_header_and_the_message() {
    let fields = Field::parse_list("a INT").unwrap();
    let write = |change_types: &[u8]| {
        let header = Header { base_offset: 5, time_ms: 6, writer: None, ..header(change_types.len()) };
        let (mut out, rows) = (vec![9], vec![&[0, 1][..]; change_types.len()]);
        write_changes(&mut out, &header, &fields, Some(change_types), &rows, None, Compression::None).unwrap();
        Bytes::from(out).slice(1..)
    };
    let (empty, update) = (write(&[]), write(&[2, 3]));
    assert_eq!(hex::encode(&empty[..21]), "050000000000000024000000000600000000000000");
    assert_eq!(hex::encode(&empty[25..]), "01000000000000ffffffffffffffffffffffff00000000");
    assert_eq!(empty, with_checksum(empty.to_vec()));
    assert_eq!((&update[27..32], &update[44..50]), (&[0, 1, 0, 0, 0][..], &[2, 0, 0, 0, 2, 3][..]));
    assert_eq!(read_as_client(&fields, &update[50..]).num_rows(), 2);

    assert!(Produced::parse(empty).unwrap_err().message.contains("no records"));
    assert!(Produced::parse(update).unwrap_err().message.contains("only appends"));
    Produced::parse(write(&[0, 0])).unwrap().check(&fields).unwrap();
}

#[test]
fn a_batch_that_disagrees_with_its_header_or_schema_is_refused() {
    let fields = Field::parse_list("a INT").unwrap();
    let batch = batch_of(&fields, &[vec![1]], None, Compression::None);
    assert!((0..batch.len()).all(|length| Produced::parse(batch.slice(..length)).is_err()));
    assert!(Produced::parse([&batch[..], &batch[..]].concat().into()).is_err());
    assert!(Produced::parse([&batch[..batch.len() - 1], &[1]].concat().into()).is_err());
    let produced = Produced::parse(batch).unwrap();
    assert!(Produced { count: 2, ..produced.clone() }.check(&fields).is_err());
    for columns in ["a INT NOT NULL", "a BIGINT", "a STRING", "a INT, b INT", "a ROW<b INT>"] {
        let error = produced.check(&Field::parse_list(columns).unwrap()).unwrap_err();
        assert_eq!(error.code, ErrorCode::InvalidRecord, "{columns}");
    }
}

#[test]
fn a_compressed_buffer_must_hold_what_it_announces() {
    use ErrorCode::{InvalidRecord, TooLarge};
    let fields = Field::parse_list("n BIGINT").unwrap();
    let outcome = |compression, announced_bytes, frame: &[u8]| {
        with_frame(100, compression, announced_bytes, frame).check(&fields).err().map(|error| error.code)
    };
    for compression in [Compression::Lz4, Compression::Zstd(3)] {
        let frame_of = |size_bytes| match compression {
            Compression::Lz4 => lz4_frame(&vec![0; size_bytes], BlockMode::Independent),
            _ => zstd::encode_all(&vec![0; size_bytes][..], 3).unwrap(),
        };
        let frame = frame_of(800);
        assert_eq!(outcome(compression, 800, &frame), None);
        for (announced_bytes, frame, code) in [
            (800, frame_of(1 << 20), InvalidRecord),
            (800, frame_of(792), InvalidRecord),
            (800, frame[..frame.len() - 4].to_vec(), InvalidRecord),
            (800, frame.repeat(2), InvalidRecord),
            (-2, frame.clone(), InvalidRecord),
            (i64::MAX, frame.clone(), TooLarge),
            (limits::REQUEST_BYTES as i64 + 1, frame.clone(), TooLarge),
        ] {
            assert_eq!(outcome(compression, announced_bytes, &frame), Some(code), "{compression:?} {announced_bytes}");
        }
    }
    assert_eq!(outcome(Compression::Lz4, 800, &lz4_frame(&[0; 800], BlockMode::Linked)), Some(InvalidRecord));
}

#[test]
fn a_mangled_batch_is_refused_or_else_everyone_can_read_it() {
    let mut random = StdRng::seed_from_u64(3);
    let (mut accepted, mut refused) = (0, 0);
    for (fields, compression) in every_type().chunks(2).flat_map(|fields| COMPRESSIONS.map(|c| (fields, c))) {
        let batch = batch_of(fields, &random_rows(fields, 12, &mut random), None, compression);
        for _ in 0..100 {
            let produced = Produced::parse(with_checksum(mangle(&batch, &mut random)));
            let Ok((columns, produced)) = produced.and_then(|produced| Ok((produced.check(fields)?, produced))) else {
                refused += 1;
                continue;
            };
            accepted += 1;
            to_rows(fields, &columns, |row| decode_row(fields, row).map(drop)).unwrap();
            assert_eq!(read_as_client(fields, &produced.payload), columns);
        }
    }
    assert!(accepted > 500 && refused > 500, "{accepted} accepted, {refused} refused");
}
