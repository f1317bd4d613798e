use std::env;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/fluss.proto");
    println!("cargo::rerun-if-env-changed=ROCKSDB_LIB_DIR");
    // A prebuilt RocksDB lives outside the loader's path, beside the libstdc++ that it needs.
    if let Ok(directory) = env::var("ROCKSDB_LIB_DIR") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{directory}");
    }

    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(["fluss.proto"], ["proto"])?)?;
    Ok(())
}
