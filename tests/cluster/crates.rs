//! What each crate needs in order to build, and the names that programs use.

use std::collections::BTreeSet;
use std::process::Command;

use crate::support::*;

/// All that a program builds if it depends on this crate alone.
fn dependencies(name: &str) -> BTreeSet<String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["tree", "--frozen", "--edges", "normal,build", "--prefix", "none", "--package", name]);
    let tree = Outcome::of(cargo.current_dir(env!("CARGO_MANIFEST_DIR"))).ok().stdout;
    tree.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect()
}

fn assert_only_the_server_needs(name: &str, unwanted: &[&str]) {
    let (own, servers) = (dependencies(name), dependencies("tabletd"));
    for dependency in unwanted {
        assert!(servers.contains(*dependency), "there is no such dependency as {dependency}");
        assert!(!own.contains(*dependency), "{name} needs {dependency}");
    }
}

#[test]
fn the_core_has_no_runtime_protocol_or_database() {
    assert_only_the_server_needs("tabletd-core", &["tokio", "actix", "prost", "tonic", "rocksdb"]);
}

#[test]
fn the_client_has_nothing_of_the_server() {
    let unwanted = ["librocksdb-sys", "bindgen", "clang-sys", "paimon", "openraft", "tabletd-core"];
    assert_only_the_server_needs("tabletd-client", &unwanted);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_servers_crate_offers_the_client() {
    use tabletd::{Client, Field, Schema, TableDescriptor};

    let cluster = Cluster::dev(&[]);
    let client = Client::connect([cluster.address(1)]).await.unwrap();
    let schema = Schema::new(Field::parse_list("id BIGINT, name STRING").unwrap(), vec!["id".into()]);
    client.create_table("users", &TableDescriptor::new(schema), true).await.unwrap();
    let users = client.table("users").await.unwrap();
    let mut writer = users.writer();
    writer.upsert(&[1.into(), "Ada".into()]).await.unwrap();
    writer.flush().await.unwrap();
    assert_eq!(users.lookup(&[[1.into()]]).await.unwrap(), [Some(vec![1.into(), "Ada".into()])]);
}
