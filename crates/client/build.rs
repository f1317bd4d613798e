use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // A link to the project's folder, so that the files are packaged with this crate.
    println!("cargo::rerun-if-changed=proto/tabletd");
    let files = ["admin", "control", "coordinator", "quorum", "replication", "tables", "tablet"];
    let descriptors = protox::compile(files.map(|name| format!("tabletd/v1/{name}.proto")), ["proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure().bytes(".").btree_map(".").compile_fds(descriptors)?;
    Ok(())
}
