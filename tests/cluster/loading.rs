//! `load`, from files as other programs write them to the rows that a scan gives back.

use std::sync::Arc;

use parquet::data_type::{FixedLenByteArrayType, Int96, Int96Type};
use parquet::file::metadata::{ParquetMetaDataReader, ParquetMetaDataWriter};
use parquet::file::writer::SerializedFileWriter;
use rust_xlsxwriter::{ExcelDateTime, Format, Workbook};
use serde_json::{Value as Json, json};

use crate::support::*;

/// A server, and a folder of files to load into it.
struct Loader(Cluster);

impl Loader {
    fn start() -> Self {
        let loader = Self(Cluster::dev(&[]));
        std::fs::create_dir(loader.0.path("files")).unwrap();
        loader
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path("files").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    fn run(&self, line: &str) -> Outcome {
        Outcome::of(self.0.command(&Vec::from_iter(line.split_whitespace())).current_dir(self.0.path("files")))
    }

    /// Loads into the table `t`.
    fn load(&self, content: impl AsRef<[u8]>, flags: &str) -> Outcome {
        self.write("f", content);
        self.run(&format!("load t f {flags}"))
    }

    /// Scans the table `t`, and drops it.
    #[track_caller]
    fn take_rows(&self) -> Json {
        let rows = self.run("scan t").ok().lines();
        self.run("table drop t").ok();
        rows.into()
    }

    #[track_caller]
    fn rows_of(&self, content: impl AsRef<[u8]>, flags: &str) -> Json {
        self.load(content, flags).ok();
        self.take_rows()
    }

    #[track_caller]
    fn refuses(&self, content: impl AsRef<[u8]>, flags: &str, message: &str) {
        self.load(content, flags).fails_with(message);
        assert_eq!(self.run("table list").ok().stdout, "");
    }
}

#[tokio::test]
async fn a_new_log_table_keeps_its_rows_unless_a_ttl_is_given() {
    let loader = Loader::start();
    loader.write("f", "id\n1\n");
    for (table, flags, ttl) in [("kept", "", "0"), ("brief", "--option table.log.ttl=1h", "1h")] {
        loader.run(&format!("load {table} f {flags}")).ok();
        let options = loader.0.table(table).await.descriptor().options.clone();
        assert_eq!(options.get("table.log.ttl").map(String::as_str), Some(ttl));
    }
    loader.write("days", "id,day\n1,20130101\n");
    for _ in 0..2 {
        let daily = "--option table.auto-partition.enabled=true --option table.auto-partition.time-zone=+08:00";
        loader.run(&format!("load daily days --key id,day --partition-by day {daily}")).ok();
    }
    assert_eq!(loader.run("scan daily --count").json(), 1);
}

#[test]
fn missing_columns_are_erased_only_on_request() {
    let loader = Loader::start();
    loader.load("sku,title,price,stock\na,Lamp,5,2\n", "--key sku").ok();
    let refusal = loader.load("sku,price\na,6\n", "");
    assert!(refusal.stderr.contains("--partial") && refusal.stderr.contains("--null-missing"), "{refusal:?}");
    refusal.fails_with(r#""title", "stock""#);
    let sparse = r#"{"sku":"b","title":"Desk","price":1,"stock":1} {"sku":"a","price":6,"stock":2}"#;
    loader.load(sparse, "").fails_with(r#"rows lack "title""#);
    loader.load("sku,price\na,7\n", "--partial").ok();
    assert_eq!(loader.run("scan t").json(), json!({"sku": "a", "title": "Lamp", "price": 7, "stock": 2}));
    let nulled = loader.rows_of("sku,price\na,8\n", "--null-missing");
    assert_eq!(nulled, json!([{"sku": "a", "title": null, "price": 8, "stock": null}]));
}

#[test]
fn each_object_of_a_partial_load_writes_only_its_own_keys() {
    let loader = Loader::start();
    loader.load("id,title,stock\n1,Lamp,2\n2,Desk,3\n", "--key id").ok();
    loader.load(r#"{"id":1,"stock":8}"#, "--partial").ok();
    assert_eq!(loader.run("get t id=1").json(), json!({"id": 1, "title": "Lamp", "stock": 8}));
    // More than one chunk, so that their order counts.
    let mut objects: String = (0..20_000).map(|stock| format!("{{\"id\":2,\"stock\":{stock}}}\n")).collect();
    objects += r#"{"id":2,"title":"Table"} {"id":1,"title":null}"#;
    assert_eq!(loader.load(objects, "--partial").json()["rows"], 20_002);
    let expected = json!([{"id": 1, "title": null, "stock": 8}, {"id": 2, "title": "Table", "stock": 19_999}]);
    assert_eq!(loader.take_rows(), expected);
}

#[test]
fn a_partial_load_needs_a_not_null_column_only_for_new_rows() {
    let loader = Loader::start();
    loader.0.create("t", "id INT, title STRING NOT NULL, stock INT", "--key id");
    loader.load("id,title,stock\n1,Lamp,2\n", "").ok();
    loader.load("id,stock\n1,8\n", "--partial").ok();
    loader.load("id,stock\n2,8\n", "--partial").fails_with("title");
    assert_eq!(loader.take_rows(), json!([{"id": 1, "title": "Lamp", "stock": 8}]));
}

#[test]
fn the_report_has_the_skipped_lines_and_the_repeated_keys() {
    let loader = Loader::start();
    let file = "Stock\n\nid,n\n1,1\n\n2,2\nid,n\n1,3\n1,4\nend of list\n";
    let report = loader.load(file, "--key id --skip-footer 1").json();
    assert_eq!((&report["rows"], &report["repeated_keys"]), (&4.into(), &2.into()));
    let ranges: Json = report["skipped"].as_array().unwrap().iter().map(|r| json!([r["first"], r["last"]])).collect();
    assert_eq!(ranges, json!([[1, 2], [5, 5], [7, 7], [10, 10]]));
    let mut for_people = std::process::Command::new(binary());
    for_people.args(["load", "t", "f", "--skip-footer", "1", "--endpoint", &loader.0.address(1)]);
    let said = Outcome::of(for_people.current_dir(loader.0.path("files"))).ok().stdout;
    assert!(said.contains("2 of them repeated the key") && said.contains("Skipped lines 1 to 2 of f"), "{said}");
}

#[test]
fn a_header_with_a_gap_or_a_hash_is_the_header() {
    let loader = Loader::start();
    let frame = json!([{"column_1": 0, "price": 1.5}, {"column_1": 1, "price": 2.5}, {"column_1": 2, "price": 3.5}]);
    assert_eq!(loader.rows_of(",price\n0,1.5\n1,2.5\n2,3.5\n", ""), frame);
    let matrix = json!([{"# x": 1, "y": 2, "z": 3}, {"# x": 4, "y": 5, "z": 6}]);
    assert_eq!(loader.rows_of("# x,y,z\n1,2,3\n4,5,6\n", ""), matrix);
}

#[test]
fn data_is_never_taken_for_a_title_or_a_header() {
    let loader = Loader::start();
    loader.refuses("amount\n1,5\n2,25\n", "", "--skip-lines");
    loader.refuses("name\nSmith, John\nDoe, Jane\n", "", "--skip-lines");
    let widening = "a,b\n".repeat(90) + "id,x,y,z\n" + &"1,2,3,4\n".repeat(909);
    loader.refuses(&widening, "", "--skip-lines");
    loader.refuses(&widening, "--key id", "--skip-lines");
    loader.refuses("1,Al\n2,Bo\n", "", "--no-header");
    loader.refuses("id,price,weight\n,$,kg\n1,2,3\n", "", "line 2 looks like units");
    assert_eq!(loader.rows_of("Prices,,\nid,a,b\n1,2,3\n", ""), json!([{"id": 1, "a": 2, "b": 3}]));
    assert_eq!(loader.rows_of("land,2020\nDE,1\n", "--skip-lines 0"), json!([{"land": "DE", "2020": 1}]));
}

#[test]
fn an_encoding_is_never_guessed() {
    let loader = Loader::start();
    for (bytes, encoding, text) in [
        (&b"\xa3\xf3d\x9f"[..], "windows-1250", "Łódź"),
        (b"\xf8\xf2", "windows-1251", "шт"),
        (b"Zo\xeb", "latin-1", "Zoë"),
    ] {
        let file = [b"id,v\n1,", bytes].concat();
        loader.refuses(&file, "", "line 2: the text is not valid UTF-8; name its encoding with --encoding");
        assert_eq!(loader.rows_of(&file, &format!("--encoding {encoding}")), json!([{"id": 1, "v": text}]));
    }
    let unmarked: Vec<_> = "id\n1\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    loader.refuses(&unmarked, "", "--encoding");
    assert_eq!(loader.rows_of(&unmarked, "--encoding utf-16-le"), json!([{"id": 1}]));
}

#[test]
fn lists_are_not_taken_for_decimal_commas() {
    let loader = Loader::start();
    let rows = loader.rows_of("sizes,price\n\"1,2\",9.99\n\"10,20\",9.99\n7,9.99\n", "");
    assert_eq!(rows, Json::from_iter(["1,2", "10,20", "7"].map(|sizes| json!({"sizes": sizes, "price": 9.99}))));
    let alone = "id,v\n1,\"1,2\"\n";
    loader.refuses(alone, "", "--decimal-comma");
    assert_eq!(loader.rows_of(alone, "--decimal-comma")[0]["v"], 1.2);
    assert_eq!(loader.rows_of(alone, "--decimal-point")[0]["v"], "1,2");
}

#[test]
fn stray_quotes_do_not_join_the_rows_of_a_tsv_file() {
    let loader = Loader::start();
    let file = "id\tname\n1\t\"Deluxe stand\n2\tcable\n3\tscreen 15\"\n4\tmouse\n";
    loader.refuses(file, "", "--no-quotes");
    loader.refuses("id\tname\tnote\n1\ta\tb\n2\t\"stand\tb\n3\ta\t15\"\n4\ta\tb\n", "", "--no-quotes");
    assert_eq!(loader.rows_of(file, "--no-quotes").as_array().unwrap().len(), 4);
    assert_eq!(loader.rows_of(file, "--quotes").as_array().unwrap().len(), 2);
    assert_eq!(loader.rows_of("id\tname\n1\t\"two\nlines\"\n", ""), json!([{"id": 1, "name": "two\nlines"}]));
}

#[test]
fn backslash_escapes_are_read_on_request() {
    let loader = Loader::start();
    for separator in [",", "\t"] {
        let spark = ["id,v,path", r#"1,"a \"big\" box",C:\new"#].join("\n").replace(',', separator);
        loader.refuses(&spark, "", "--escape=quoted");
        assert_eq!(loader.rows_of(&spark, "--escape")[0]["v"], "a \"big\" box");
        assert_eq!(
            loader.rows_of(&spark, "--escape=quoted"),
            json!([{"id": 1, "v": "a \"big\" box", "path": "C:\\new"}])
        );
    }
    let copy = "id\ta\tb\tc\n1\tone\\ntwo\t\\N\t\\\\N\n";
    loader.refuses(copy, "", "--escape");
    assert_eq!(loader.rows_of(copy, "--escape"), json!([{"id": 1, "a": "one\ntwo", "b": null, "c": "\\N"}]));
    assert_eq!(loader.rows_of(copy, "--escape=none")[0]["a"], "one\\ntwo");
    assert_eq!(loader.rows_of("id\tv\n1\tC:\\Users\\tom\n", "")[0]["v"], "C:\\Users\\tom");
}

#[test]
fn empty_bytes_survive_a_scan_and_a_load() {
    let loader = Loader::start();
    loader.0.create("t", "id INT, v BYTES, all ARRAY<BYTES>", "--key id");
    let row = json!({"id": 1, "v": "", "all": ["", null]});
    loader.run(&format!("put t {row}")).ok();
    assert_eq!(loader.rows_of(loader.run("scan t").ok().stdout, ""), json!([row]));
}

/// A file of one row group, in which each leaf column holds `values`, all of them defined.
fn parquet<T: parquet::data_type::DataType>(columns: &str, values: &[T::T]) -> Vec<u8> {
    let schema = parquet::schema::parser::parse_message_type(&format!("message m {{ {columns} }}")).unwrap();
    let plain = parquet::file::properties::WriterProperties::builder().set_dictionary_enabled(false).build();
    let mut writer = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::new(plain)).unwrap();
    let mut group = writer.next_row_group().unwrap();
    while let Some(mut column) = group.next_column().unwrap() {
        let defined = vec![column.typed::<T>().get_descriptor().max_def_level(); values.len()];
        column.typed::<T>().write_batch(values, Some(&defined), Some(&vec![0; values.len()])).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.into_inner().unwrap()
}

fn numbers(values: &[i32]) -> Vec<u8> {
    parquet::<parquet::data_type::Int32Type>("required int32 id;", values)
}

#[test]
fn far_int96_times_are_right_at_any_depth() {
    let loader = Loader::start();
    let columns = "required int96 top; required group s { required int96 at; } \
                   required group l (LIST) { repeated group list { required int96 element; } }";
    let last_day = |nanos| [Int96::from(vec![nanos, 0, 5_373_484])];
    let time = "9999-12-31T00:00:00";
    assert_eq!(
        loader.rows_of(parquet::<Int96Type>(columns, &last_day(0)), ""),
        json!([{"top": time, "s": {"at": time}, "l": [time]}])
    );
    loader.refuses(parquet::<Int96Type>(columns, &last_day(1)), "", "nanoseconds");
}

#[test]
fn a_parquet_uuid_is_text() {
    let loader = Loader::start();
    let id = "0f8fad5b-d9cb-469f-a165-70867728950e";
    let columns = "required fixed_len_byte_array(16) id (UUID); \
                   required group l (LIST) { repeated group list { required fixed_len_byte_array(16) element (UUID); } }";
    let file = parquet::<FixedLenByteArrayType>(columns, &[hex::decode(id.replace('-', "")).unwrap().into()]);
    assert_eq!(loader.rows_of(file, "--key id"), json!([{"id": id, "l": [id]}]));
}

/// Splits a Parquet file before its footer.
fn pages_and_footer(file: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let length = u32::from_le_bytes(file[file.len() - 8..][..4].try_into().unwrap()) as usize;
    let (pages, footer) = file.split_at(file.len() - 8 - length);
    (pages.to_vec(), footer.to_vec())
}

#[test]
fn a_footer_that_counts_no_rows_hides_none() {
    let loader = Loader::start();
    let (pages, mut footer) = pages_and_footer(&numbers(&[1, 2, 3, 4, 5, 6]));
    // In Thrift, the count of 6 and then the start of the list of row groups.
    let count = footer.windows(3).position(|bytes| bytes == [0x16, 12, 0x19]).unwrap();
    footer[count + 1] = 0;
    assert_eq!(loader.rows_of([pages, footer].concat(), "").as_array().unwrap().len(), 6);
}

#[test]
fn a_page_with_a_wrong_checksum_is_refused() {
    let loader = Loader::start();
    let file = bytes::Bytes::from(numbers(&[7]));
    let metadata = ParquetMetaDataReader::new().parse_and_finish(&file).unwrap();
    // The library writes no checksums, so this page's header is in Thrift by hand: its type and sizes,
    // the CRC-32 of the number 7, and one plain value.
    let header =
        [0x15, 0, 0x15, 8, 0x15, 8, 0x15, 0xb5, 0xe1, 0xe0, 0xb6, 0x8, 0x1c, 0x15, 2, 0x15, 0, 0x15, 6, 0x15, 6, 0, 0];
    let group = metadata.row_group(0).clone();
    let chunk = group.column(0).clone().into_builder().set_total_compressed_size(header.len() as i64 + 4);
    let group = group.into_builder().set_column_metadata(vec![chunk.build().unwrap()]).build().unwrap();
    let metadata = metadata.into_builder().set_row_groups(vec![group]).build();
    let holding = |number: i32| {
        let mut file = [&b"PAR1"[..], &header, &number.to_le_bytes()].concat();
        ParquetMetaDataWriter::new(&mut file, &metadata).finish().unwrap();
        file
    };
    assert_eq!(loader.rows_of(holding(7), ""), json!([{"id": 7}]));
    loader.refuses(holding(5), "", "checksum");
}

#[test]
fn several_files_load_as_one() {
    let loader = Loader::start();
    loader.write("a.csv", "id,n,day\n1,5,01/02/2024\n");
    loader.write("b.csv", "day,id,n\n13/02/2024,2,0.5\n");
    loader.write("c.csv", "id,other\n3,x\n");
    loader.run("load t a.csv c.csv").fails_with("c.csv: it has [\"id\", \"other\"]");
    loader.run("load t a.csv b.csv").ok();
    let expected = json!([{"id": 1, "n": 5.0, "day": "2024-02-01"}, {"id": 2, "n": 0.5, "day": "2024-02-13"}]);
    assert_eq!(loader.take_rows(), expected);

    loader.write("parts/part-10.parquet", numbers(&[3]));
    loader.write("parts/part-2.parquet", numbers(&[1, 2]));
    loader.write("parts/_SUCCESS", "{}");
    loader.write("parts/.part-2.parquet.crc", "crc");
    loader.run("load t parts").ok();
    assert_eq!(loader.take_rows(), json!([{"id": 1}, {"id": 2}, {"id": 3}]));
    loader.run("load t parts a.csv").fails_with("differ in format");
    loader.write("parts/day=1/part-0.parquet", numbers(&[4]));
    loader.run("load t parts").fails_with("day=1 is a folder");
}

#[test]
fn a_workbook_loads() {
    let loader = Loader::start();
    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet().set_name("Stock").unwrap();
    sheet.write(0, 1, "Stock in May").unwrap();
    sheet.write_row(2, 1, ["id", "zip", "note", "price", "sold", "day", "at"]).unwrap();
    sheet.write(3, 1, 1).unwrap();
    sheet.write_row(3, 2, ["007", "\"a\"\tC:\\new\nline"]).unwrap();
    sheet.write(3, 4, 1.234).unwrap();
    sheet.write(3, 5, true).unwrap();
    for (column, time, format) in [(6, "2024-02-01", "dd/mm/yyyy"), (7, "10:30:00", "hh:mm")] {
        let time = ExcelDateTime::parse_from_str(time).unwrap();
        sheet.write_with_format(3, column, &time, &Format::new().set_num_format(format)).unwrap();
    }
    let expected = json!([{
        "id": 1, "zip": "007", "note": "\"a\"\tC:\\new\nline", "price": 1.234, "sold": true, "day": "2024-02-01",
        "at": "10:30:00",
    }]);
    assert_eq!(loader.rows_of(workbook.save_to_buffer().unwrap(), ""), expected);
    workbook.add_worksheet().write(0, 0, "Notes").unwrap();
    let two_sheets = workbook.save_to_buffer().unwrap();
    loader.refuses(&two_sheets, "", "--sheet");
    assert_eq!(loader.rows_of(&two_sheets, "--sheet Stock"), expected);

    let mut lists = Workbook::new();
    lists.add_worksheet().write_column(0, 0, ["sizes", "1,2", "10,20"]).unwrap();
    assert_eq!(loader.rows_of(lists.save_to_buffer().unwrap(), ""), json!([{"sizes": "1,2"}, {"sizes": "10,20"}]));
}
