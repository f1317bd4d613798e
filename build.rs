use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rerun-if-env-changed=ROCKSDB_LIB_DIR");
    // A prebuilt RocksDB lives outside the loader's path, beside the libstdc++ that it needs.
    if let Ok(directory) = env::var("ROCKSDB_LIB_DIR") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{directory}");
    }

    let files = ["admin", "control", "coordinator", "quorum", "replication", "tables", "tablet"];
    let descriptors = protox::compile(files.map(|name| format!("tabletd/v1/{name}.proto")), ["proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure().bytes(".").btree_map(".").compile_fds(descriptors)?;
    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(["fluss.proto"], ["proto"])?)?;
    Ok(())
}
