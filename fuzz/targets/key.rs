#![no_main]

use std::sync::LazyLock;

use rand::SeedableRng;
use rand::rngs::StdRng;
use tabletd_fuzz::model::{Field, Table};
use tabletd_fuzz::record::{Cells, KeyEncoder, decode_key};
use tabletd_fuzz::{Sample, edited, keyed_table, samples};

static SAMPLES: LazyLock<Vec<Sample<Table>>> = LazyLock::new(|| {
    let mut random = StdRng::seed_from_u64(1);
    let sample = |table: Table| {
        let (row, mut cells) = (samples::random_rows(table.columns(), 1, &mut random).remove(0), Cells::default());
        cells.locate(table.columns(), &row).unwrap();
        let bytes = KeyEncoder::default().key(&table, &row, &cells).unwrap().0.to_vec();
        Sample { context: table, bytes }
    };
    // The stored key is Paimon's if it is the whole bucket key, and compacted otherwise.
    let scalars = Field::parse_list(samples::SCALARS).unwrap();
    scalars.windows(2).flat_map(|columns| [keyed_table(columns, 2), keyed_table(columns, 1)]).map(sample).collect()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((table, key)) = edited(&SAMPLES, input) else { return };
    if let Ok(values) = decode_key(table, &key) {
        assert!(values.len() == table.stored_key.len() && !values.iter().any(|value| value.is_null()));
    }
});
