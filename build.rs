use std::env;
use std::path::Path;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/fluss.proto");
    println!("cargo::rerun-if-env-changed=ROCKSDB_LIB_DIR");
    // A prebuilt RocksDB lives outside the loader's path, beside the libstdc++ that it needs.
    if let Ok(directory) = env::var("ROCKSDB_LIB_DIR") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{directory}");
    }
    if env::var("CARGO_CFG_TARGET_ARCH")? == "x86_64" {
        link_hardware_crc(&Path::new(&env::var("DEP_ROCKSDB_CARGO_MANIFEST_DIR")?).join("rocksdb"));
    }

    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(["fluss.proto"], ["proto"])?)?;
    Ok(())
}

/// Whether RocksDB is bundled or prebuilt. `src/kv/crc32c.cc` says how.
fn link_hardware_crc(rocksdb: &Path) {
    println!("cargo::rerun-if-changed=src/kv/crc32c.cc");
    let mut compiler = cc::Build::new();
    compiler.cpp(true).std("c++20").opt_level(2).warnings(false).link_lib_modifier("+whole-archive");
    compiler.include(rocksdb).include(rocksdb.join("include"));
    compiler.define("NDEBUG", None).define("OS_LINUX", None).define("ROCKSDB_PLATFORM_POSIX", None);
    for (name, flags) in [("portable", &[][..]), ("hardware", &["-msse4.2", "-mpclmul"])] {
        let mut own = compiler.clone();
        own.out_dir(Path::new(&env::var_os("OUT_DIR").expect("Cargo sets it")).join(name));
        own.flags(flags).define("ROCKSDB_NAMESPACE", name).file(rocksdb.join("util/crc32c.cc")).compile(name);
    }
    compiler.file("src/kv/crc32c.cc").compile("crc32c");
}
