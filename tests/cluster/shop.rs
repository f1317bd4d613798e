//! The Python that users are shown: examples/shop, and the recipes of docs/grpc.md.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command};

use rand::prelude::*;

use crate::support::*;

const MANUAL: &str = include_str!("../../docs/grpc.md");

/// It is killed if the test fails.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn make_stub(cluster: &Cluster) {
    std::os::unix::fs::symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/proto"), cluster.path("proto")).unwrap();
    let line = MANUAL.lines().find(|line| line.contains("grpc_tools.protoc")).unwrap();
    Outcome::of(tool("sh").args(["-c", line]).current_dir(cluster.path(""))).ok();
}

fn python(cluster: &Cluster) -> Command {
    let mut command = tool("python3");
    command.current_dir(cluster.path("")).env("PYTHONPATH", ".").env("no_proxy", "*");
    command
}

#[test]
fn the_shop_sells_exactly_its_stock_and_its_cache_ends_equal_while_all_are_killed() {
    let (mut cluster, mut random) = (Cluster::start(3, &[]), StdRng::seed_from_u64(1));
    make_stub(&cluster);
    cluster.create("shop", "sku STRING, order STRING, units INT", "--key sku,order --bucket-key sku --buckets 3");
    let servers = [1, 2, 3].map(|id| cluster.address(id)).join(",");
    let shop = |cluster: &Cluster, words: &str| {
        let mut command = python(cluster);
        command
            .args([concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shop/shop.py"), "--servers", &servers])
            .args(words.split(' '));
        command
    };
    let (mut cache, mut sold) = (Running(shop(&cluster, "cache shop.db --follow").spawn().unwrap()), Vec::new());
    for sku in ["tea", "jam", "oil"] {
        cluster.cli(&format!(r#"put shop {{"sku":"{sku}","order":"stock","units":50}}"#)).ok();
        cluster.wait_green();
        let leader = cluster.cli("buckets shop").ok().lines();
        let bucket =
            cluster.cli("changes shop").ok().lines().into_iter().find(|change| change["row"]["sku"] == sku).unwrap();
        let leader = leader[bucket["bucket"].as_u64().unwrap() as usize]["leader"].as_u64().unwrap() as u32;
        let (pipe, shared) = std::io::pipe().unwrap();
        let sell =
            |()| Running(shop(&cluster, &format!("sell {sku}")).stdout(shared.try_clone().unwrap()).spawn().unwrap());
        let mut sellers = [(); 4].map(sell);
        drop(shared);
        let (fatal, before) = ([(); 2].map(|()| random.random_range(1..45)), sold.len());
        for line in BufReader::new(pipe).lines() {
            sold.push(line.unwrap());
            if sold.len() - before == fatal[0] {
                cluster.node(leader).kill().start();
            }
            if sold.len() - before == fatal[1] {
                assert!(cache.0.try_wait().unwrap().is_none(), "the cache has failed");
                drop(cache);
                cache = Running(shop(&cluster, "cache shop.db --follow").spawn().unwrap());
            }
        }
        assert!(sellers.iter_mut().all(|seller| seller.0.wait().unwrap().success()));
        assert_eq!(sold.len() - before, 50);
    }
    drop(cache);
    Outcome::of(&mut shop(&cluster, "cache shop.db")).ok();

    let rows = cluster.cli("scan shop").ok().lines();
    let mut rows = Vec::from_iter(
        rows.iter().map(|row| format!("{} {} {}", row["sku"], row["order"], row["units"]).replace('"', "")),
    );
    rows.sort();
    assert!(rows.len() == 153 && sold.iter().all(|line| rows.iter().any(|row| row.contains(&line[5..]))));
    let dump = "import sqlite3\nfor row in sqlite3.connect('shop.db').execute('SELECT * FROM shop ORDER BY 1, 2'): print(*row)";
    assert_eq!(Vec::from_iter(Outcome::of(python(&cluster).args(["-c", dump])).ok().stdout.lines()), rows);
}

#[test]
fn the_manuals_recipes_work() {
    let cluster = Cluster::dev(&[]);
    make_stub(&cluster);
    cluster.create("users", "id BIGINT, name STRING", "--key id");
    cluster.cli(r#"put users {"id":1,"name":"Ada"}"#).ok();
    let recipes = String::from_iter(MANUAL.split("```python").skip(1).map(|rest| rest.split_once("```").unwrap().0));
    let run = || {
        Outcome::of(python(&cluster).args(["-c", &recipes.replace("127.0.0.1:9120", &cluster.address(1))])).ok().stdout
    };
    assert_eq!(run(), "INSERT 1\n{1: 'Ada'}\nreserved\n");
    assert_eq!(run(), "INSERT 7\n{1: 'Ada', 7: 'Grace'}\ntaken by Grace\n");
}
