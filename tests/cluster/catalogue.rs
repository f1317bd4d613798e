//! Changes to the catalogue that are sent more than once.

use crate::support::proto::admin_client::AdminClient;
use crate::support::*;

#[test]
fn a_change_whose_reply_is_lost_is_applied_once() {
    let mut cluster = Cluster::start(1, &["default.replication.factor=1", "session.timeout=1m"]);
    let (server, coordinator) = (cluster.address(1), cluster.address(C1));
    let columns = |cluster: &Cluster| {
        let described = cluster.run(&["table", "describe", "t", "--endpoint", &coordinator]).lines().pop();
        described.map_or(0, |table| table["columns"].as_array().unwrap().len())
    };
    let changes: [(&[&str], usize); 3] = [
        (&["create", "t", "--columns", "id INT"], 1),
        (&["alter", "t", "--add-column", "more INT"], 2),
        (&["drop", "t", "--purge"], 0),
    ];
    for (change, columns_after) in changes {
        cluster.network.set(1, C1, Link::RepliesHeld);
        let args = [&["table"], change, &["--endpoint", &server, "--timeout", "90s"]].concat();
        let mut client = cluster.command(&args).spawn().unwrap();
        wait_until("the change to be made", || columns(&cluster) == columns_after);
        if columns_after == 0 {
            cluster.create("t", "a INT, b INT, c INT", &format!("--endpoint {coordinator}"));
        }
        cluster.node(1).kill();
        cluster.network.heal();
        cluster.node(1).start();
        assert!(client.wait().unwrap().success(), "{change:?}");
    }
    assert_eq!(columns(&cluster), 3, "the table that another client made is still there");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_id_keeps_its_answer_through_a_restart_and_covers_no_other_change() {
    let mut cluster = Cluster::start(0, &[]);
    let address = format!("http://{}", cluster.address(C1));
    let drop_database = async |name: &str| {
        let mut request =
            tonic::Request::new(proto::DropDatabaseRequest { database: name.into(), ..Default::default() });
        request.metadata_mut().insert("tabletd-request-id", "mine".parse().unwrap());
        AdminClient::connect(address.clone()).await.unwrap().drop_database(request).await.is_ok()
    };
    cluster.cli("database create a").ok();
    assert_eq!([drop_database("a").await, drop_database("b").await], [true, false]);
    cluster.node(C1).kill().start();
    ["a", "b", "c"].iter().for_each(|name| _ = cluster.cli(&format!("database create {name}")).ok());
    assert_eq!([drop_database("a").await, drop_database("b").await, drop_database("c").await], [true, false, true]);
    let names = Vec::from_iter(cluster.cli("database list").lines().iter().map(|line| line["name"].clone()));
    assert_eq!(names, ["a", "b", "fluss"]);
}
