//! What earlier releases stored and promised, as `scripts/record-release.py` recorded it in `tests/releases`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorSet, MethodDescriptorProto,
    ServiceDescriptorProto,
};
use serde_json::{Value as Json, json};

use crate::support::*;

const SERVERS: [u32; 3] = [1, 2, 3];

mod fluss {
    #![allow(clippy::all, dead_code)]
    tonic::include_proto!("fluss");
}

struct Release(PathBuf);

fn releases() -> impl Iterator<Item = Release> {
    let folders = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/releases")).unwrap();
    let folders = BTreeSet::from_iter(folders.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()));
    assert!(!folders.is_empty(), "no release is recorded");
    folders.into_iter().inspect(|folder| eprintln!("checking {}", folder.display())).map(Release)
}

impl Release {
    fn lines(&self, file: &str) -> Vec<Json> {
        let text = fs::read_to_string(self.0.join(file)).unwrap();
        assert!(!text.is_empty(), "{file} is empty");
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn interface(&self, kind: &str) -> Vec<Json> {
        let mut entries = self.lines("interface.jsonl");
        entries.retain(|entry| entry.get(kind).is_some());
        assert!(!entries.is_empty(), "no {kind} is recorded");
        entries
    }

    /// Its nodes, not yet started, in another folder and at other addresses than they had.
    fn unpack(&self) -> Cluster {
        // The recorded writers have been idle ever since, and the dropped tables in the trash.
        let settings = [
            "writer.expiry=99y",
            "trash.retention=99y",
            "node-secret=a-secret-of-the-nodes",
            "leader.auto-return=true",
        ];
        let mut cluster = Cluster::empty(false, &settings);
        let archive = zstd::decode_all(fs::File::open(self.0.join("data.tar.zst")).unwrap()).unwrap();
        fs::write(cluster.path("data.tar"), archive).unwrap();
        Outcome::of(Command::new("tar").args(["-xf", "data.tar"]).current_dir(&cluster.root)).ok();
        cluster.settings.push(format!("users={}", cluster.path("users").display()));
        log_in(&mut cluster, "admin", &password("admin"));
        for (id, name) in [(C1, "coordinator".into())].into_iter().chain(SERVERS.map(|id| (id, format!("server-{id}"))))
        {
            let (unpacked, node) = (cluster.path(&name), cluster.define(id));
            fs::create_dir(&node.home).unwrap();
            fs::rename(unpacked, node.data()).unwrap();
        }
        cluster
    }

    /// Takes each recorded step, which must print what it printed then.
    fn replay(&self, file: &str, cluster: &Cluster) {
        for step in self.lines(file) {
            let printed = match step["call"].as_str() {
                Some(method) => vec![self.call_as_its_client(cluster, method, &step["request"])],
                None => {
                    let mut outcome = cluster.run(&words(&step["run"]));
                    let found_nothing = step["run"][0] == "get" && step["prints"] == json!([]);
                    assert_eq!(outcome.status, i32::from(found_nothing), "{}: {outcome:?}", step["run"]);
                    outcome.stdout = outcome.stdout.replace(&cluster.remote, "REMOTE");
                    outcome.lines()
                }
            };
            if let Some(recorded) = step["prints"].as_array() {
                let are_rows = step["run"][0] == "get" || step["run"][0] == "scan";
                let (missing, extra) = differences(recorded, printed, if are_rows { Json::eq } else { is_kept_in });
                let (asked, same) =
                    (step.get("run").unwrap_or(&step["request"]), missing.is_empty() && extra.is_empty());
                assert!(same, "{file}: {asked}\nlacks {}\nadds {}", json!(missing), json!(extra));
            }
        }
    }

    fn call_as_its_client(&self, cluster: &Cluster, method: &str, request: &Json) -> Json {
        let mut grpcurl = tool("grpcurl");
        grpcurl.arg("-protoset").arg(self.0.join("descriptors.bin"));
        grpcurl.args(["-plaintext", "-H", &admin_header(), "-d", &request.to_string()]);
        grpcurl.args([cluster.address(1), format!("tabletd.v1.{method}")]);
        serde_json::from_str(&Outcome::of(&mut grpcurl).ok().stdout).unwrap()
    }

    fn check_reads_and_writes(&self, cluster: &Cluster) {
        self.replay("answers.jsonl", cluster);
        verify_every_table(cluster);
        self.replay("writes.jsonl", cluster);
        check_auto_increment_goes_on(cluster);
        cluster.wait_green();
        verify_every_table(cluster);
    }
}

fn words(list: &Json) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect()
}

fn password(user: &str) -> String {
    format!("password of {user}")
}

fn log_in(cluster: &mut Cluster, user: &str, password: &str) {
    cluster.client_env.extend([("TABLETD_USER", user.into()), ("TABLETD_PASSWORD", password.into())]);
}

fn admin_header() -> String {
    format!("authorization: Basic {}", BASE64_STANDARD.encode(format!("admin:{}", password("admin"))))
}

fn start(cluster: &mut Cluster) {
    cluster.nodes.values_mut().for_each(|node| _ = node.spawn());
    cluster.nodes.values_mut().for_each(Node::wait_ready);
    cluster.wait_green();
}

fn restore(cluster: &mut Cluster, flags: &[&str]) {
    let data = cluster.node(C1).wipe().data();
    let mut command = Command::new(binary());
    Outcome::of(command.args(["restore", "--id", "1", "--remote", &cluster.remote, "--dir"]).arg(data).args(flags))
        .ok();
}

/// Objects may have gained keys, unless they are a table's rows.
fn is_kept_in(recorded: &Json, present: &Json) -> bool {
    match (recorded, present) {
        (Json::Object(recorded), Json::Object(present)) => recorded.iter().all(|(key, old)| {
            present.get(key).is_some_and(|new| if key == "row" { old == new } else { is_kept_in(old, new) })
        }),
        (Json::Array(recorded), Json::Array(present)) => {
            recorded.len() == present.len() && recorded.iter().zip(present).all(|(old, new)| is_kept_in(old, new))
        }
        _ => recorded == present,
    }
}

/// The lines that are missing and those that are extra. Buckets answer in any order.
fn differences(recorded: &[Json], mut printed: Vec<Json>, fits: fn(&Json, &Json) -> bool) -> (Vec<Json>, Vec<Json>) {
    let mut missing = recorded.to_vec();
    missing.retain(|old| printed.iter().position(|new| fits(old, new)).map(|found| printed.remove(found)).is_none());
    (missing, printed)
}

fn verify_every_table(cluster: &Cluster) {
    let verify = |table: &Json| cluster.run(&["verify", table["name"].as_str().unwrap()]).ok().lines();
    let buckets = Vec::from_iter(cluster.cli("table list").ok().lines().iter().flat_map(verify));
    let compared = BTreeSet::from_iter(buckets.iter().flat_map(|bucket| words(&bucket["compared"])));
    assert!(compared.is_superset(&["logs", "rows", "changelog"].into()), "{compared:?}");
}

fn check_auto_increment_goes_on(cluster: &Cluster) {
    let id = |row: &Json| row["id"].as_i64().unwrap();
    let highest = cluster.cli("scan handles").ok().lines().iter().map(id).max().unwrap();
    cluster.cli(r#"put handles {"name":"newcomer"}"#).ok();
    assert!(id(&cluster.cli("get handles name=newcomer").json()) > highest);
}

#[test]
fn old_directories_open_whole_and_take_writes() {
    for release in releases() {
        let mut cluster = release.unpack();
        start(&mut cluster);
        release.check_reads_and_writes(&cluster);

        let put = r#"put handles {"name":"visitor"}"#;
        log_in(&mut cluster, "reader", &password("reader"));
        cluster.cli("scan handles").ok();
        cluster.cli(put).fails_with("needs the role writer");
        log_in(&mut cluster, "writer", &password("writer"));
        cluster.cli(put).ok();
        cluster.cli("table drop handles").fails_with("needs the role admin");
        log_in(&mut cluster, "admin", &password("reader"));
        // On a slow machine, checking the password may outlast the greeting's patience.
        wait_until("the wrong password to be named", || {
            let outcome = cluster.cli("scan handles");
            assert_eq!(outcome.status, 2, "{outcome:?}");
            outcome.stderr.contains("password")
        });
    }
}

#[test]
fn options_that_format_1_lacks_wait_for_the_level_to_be_raised() {
    let mut cluster = releases().next().unwrap().unpack();
    start(&mut cluster);
    let create = |name, zone| {
        let option = format!("table.auto-partition.time-zone={zone}");
        cluster.run(&["table", "create", name, "--columns", "n INT", "--option", &option])
    };
    let alter = "table alter sums --option table.delete.behavior=IGNORE";
    cluster.cli("delete sums id=1").fails_with("set table.delete.behavior");
    cluster.cli(alter).fails_with("needs format level 2");
    create("east", "GMT+08:00").fails_with("needs format level 2");
    create("zero", "+00:00").ok();
    wait_until("the level to be raised", || cluster.cli("format-level --raise-to 2").status == 0);
    cluster.cli(alter).ok();
    cluster.cli("delete sums id=1").ok();
    create("east", "GMT+08:00").ok();
}

#[test]
fn logs_are_compressed_only_once_the_level_is_raised() {
    let mut cluster = releases().next().unwrap().unpack();
    start(&mut cluster);
    cluster.create("texts", "id INT, text STRING", "--key id --buckets 1 --replicas 1");
    let mut ids = 0..;
    let mut growth = || {
        let logged = || SERVERS.map(|id| cluster.nodes[&id].log_bytes()).iter().sum::<usize>();
        let before = logged();
        cluster.cli(&format!(r#"put texts {{"id":{},"text":"{}"}}"#, ids.next().unwrap(), "a".repeat(50_000))).ok();
        logged().saturating_sub(before)
    };
    assert!(growth() > 25_000);
    wait_until("the level to be raised", || cluster.cli("format-level --raise-to 2").status == 0);
    wait_until("a batch to be compressed", || growth() < 5000);
}

#[test]
fn a_wiped_server_is_rebuilt_from_old_snapshots() {
    for release in releases() {
        let mut cluster = release.unpack();
        let manifests = |cluster: &Cluster| files(Path::new(&cluster.remote), "manifest.json");
        let recorded = manifests(&cluster);
        SERVERS.into_iter().for_each(|id| _ = cluster.node(id).set("snapshot.interval=1000d"));
        cluster.node(1).wipe();
        start(&mut cluster);
        // The early log of `sums` is gone, so only a snapshot can have given it those rows.
        wait_until("the wiped server to lead", || {
            cluster.cli("buckets sums").ok().lines().iter().any(|bucket| bucket["leader"] == 1)
        });
        cluster.wait_green();
        assert!(manifests(&cluster).iter().all(|path| recorded.contains(path)), "only old snapshots may have served");
        release.check_reads_and_writes(&cluster);
    }
}

#[test]
fn an_old_backup_restores_the_coordinator() {
    for release in releases() {
        let mut cluster = release.unpack();
        restore(&mut cluster, &[]);
        start(&mut cluster);
        release.check_reads_and_writes(&cluster);
    }
}

#[test]
fn old_remote_storage_alone_gives_the_rows_that_it_holds() {
    for release in releases() {
        let mut cluster = release.unpack();
        SERVERS.into_iter().for_each(|id| _ = cluster.node(id).wipe());
        restore(&mut cluster, &["--servers-lost"]);
        start(&mut cluster);
        release.replay("snapshots.jsonl", &cluster);
        check_auto_increment_goes_on(&cluster);
        verify_every_table(&cluster);
    }
}

#[test]
fn an_answer_may_gain_keys_and_nothing_else() {
    let recorded = [json!({"offset": 1, "key": ["id"], "row": {"id": 1}}), json!(7)];
    let fits = |printed: &[Json]| differences(&recorded, printed.to_vec(), is_kept_in) == (vec![], vec![]);
    assert!(fits(&[json!(7), json!({"offset": 1, "key": ["id"], "row": {"id": 1}, "time": 5})]));
    assert!(!fits(&recorded[..1]) && !fits(&[&recorded[..], &[json!(7)]].concat()));
    for changed in [
        json!({"key": ["id"], "row": {"id": 1}}),
        json!({"offset": "1", "key": ["id"], "row": {"id": 1}}),
        json!({"offset": 1, "key": ["id", "day"], "row": {"id": 1}}),
        json!({"offset": 1, "key": ["id"], "row": {"id": 1, "day": null}}),
    ] {
        assert!(!fits(&[changed.clone(), json!(7)]), "{changed}");
    }
}

#[test]
fn old_commands_flags_and_settings_remain() {
    let run = |args: &[&str]| Outcome::of(Command::new(binary()).args(args)).ok();
    let settings = run(&["config", "--json"]).lines();
    for release in releases() {
        for entry in release.interface("command") {
            let help = run(&[&words(&entry["command"])[..], &["--help"]].concat()).stdout;
            // Descriptions, which may name other flags, are indented further.
            let headings = help.lines().filter(|line| !line.starts_with("       "));
            let offered = BTreeSet::from_iter(headings.flat_map(|line| {
                line.trim().split([' ', ',', '[']).take_while(|word| word.is_empty() || word.starts_with('-'))
            }));
            for flag in words(&entry["flags"]) {
                assert!(offered.contains(flag), "{} has lost {flag}", entry["command"]);
            }
        }
        for entry in release.interface("setting") {
            assert!(settings.iter().any(|setting| setting["key"] == entry["setting"]), "{entry} is gone");
        }
    }
}

fn scrape(node: &Node) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(&node.http).unwrap(), String::new());
    write!(stream, "GET /metrics HTTP/1.0\r\n{}\r\n\r\n", admin_header()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

fn fluss_apis(node: &Node) -> Vec<fluss::ApiRange> {
    let (mut stream, mut length) = (TcpStream::connect(node.address.replace(":9120", ":9123")).unwrap(), [0; 4]);
    stream.write_all(&[&8u32.to_be_bytes()[..], &1000i16.to_be_bytes(), &[0; 6]].concat()).unwrap();
    stream.read_exact(&mut length).unwrap();
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).unwrap();
    fluss::HelloReply::decode(&frame[5..]).unwrap().apis
}

#[test]
fn old_metrics_and_fluss_versions_remain() {
    for release in releases() {
        let mut cluster = release.unpack();
        start(&mut cluster);
        let [of_coordinator, of_server] = [C1, 1].map(|id| {
            // Errors have no metric before the first.
            cluster.cli(&format!("table describe missing --endpoint {}", cluster.address(id))).fails_with("missing");
            scrape(&cluster.nodes[&id])
        });
        for entry in release.interface("metric") {
            let text = if entry["on"] == "server" { &of_server } else { &of_coordinator };
            let [name, kind] = ["metric", "type"].map(|key| entry[key].as_str().unwrap());
            assert!(text.contains(&format!("# TYPE {name} {kind}\n")), "{entry} is gone");
            for label in words(&entry["labels"]) {
                let has_label =
                    |line: &str| ['{', ','].iter().any(|before| line.contains(&format!("{before}{label}=")));
                assert!(text.lines().any(|line| line.starts_with(name) && has_label(line)), "{name} has lost {label}");
            }
        }

        let offered = fluss_apis(&cluster.nodes[&1]);
        for entry in release.interface("fluss_api") {
            let [lowest, highest] = [0, 1].map(|end| entry["versions"][end].as_i64().unwrap() as i32);
            let api = offered.iter().find(|api| entry["fluss_api"] == api.key);
            assert!(api.is_some_and(|api| api.lowest <= lowest && highest <= api.highest), "{entry} is now {api:?}");
        }
    }
}

fn present_descriptors() -> FileDescriptorSet {
    FileDescriptorSet::decode(proto::DESCRIPTORS).unwrap()
}

/// All that a generated client relies on: each element's shape, by its full name.
#[derive(Default)]
struct Contract(BTreeMap<String, String>);

impl Contract {
    fn of(descriptors: &FileDescriptorSet) -> Self {
        let mut contract = Self::default();
        for file in &descriptors.file {
            file.service.iter().for_each(|service| contract.add_service(file.package(), service));
            file.message_type.iter().for_each(|message| contract.add_message(file.package(), message));
            file.enum_type.iter().for_each(|choices| contract.add_enum(file.package(), choices));
        }
        contract
    }

    fn add(&mut self, scope: &str, name: &str, shape: impl Into<String>) -> String {
        let name = format!("{scope}.{name}");
        self.0.insert(name.clone(), shape.into());
        name
    }

    fn add_service(&mut self, scope: &str, service: &ServiceDescriptorProto) {
        let scope = self.add(scope, service.name(), "service");
        for method in &service.method {
            let [sends, gets] =
                [method.client_streaming(), method.server_streaming()].map(|many| if many { "stream " } else { "" });
            let shape = format!("({sends}{}) returns ({gets}{})", method.input_type(), method.output_type());
            self.add(&scope, method.name(), shape);
        }
    }

    fn add_message(&mut self, scope: &str, message: &DescriptorProto) {
        let is_map_entry = message.options.as_ref().is_some_and(|options| options.map_entry());
        let scope = self.add(scope, message.name(), if is_map_entry { "map entry" } else { "message" });
        for field in &message.field {
            // A proto3 `optional` field is in a oneof of its own.
            let oneof = field.oneof_index.map(|index| message.oneof_decl[index as usize].name());
            let (label, kind, number) = (field.label(), field.r#type(), field.number());
            let (type_name, json_name) = (field.type_name(), field.json_name());
            let shape = format!("{label:?} {kind:?}{type_name} = {number}, {json_name} in JSON, oneof {oneof:?}");
            self.add(&scope, field.name(), shape);
        }
        message.nested_type.iter().for_each(|nested| self.add_message(&scope, nested));
        message.enum_type.iter().for_each(|choices| self.add_enum(&scope, choices));
    }

    fn add_enum(&mut self, scope: &str, choices: &EnumDescriptorProto) {
        let scope = self.add(scope, choices.name(), "enum");
        choices.value.iter().for_each(|value| _ = self.add(&scope, value.name(), value.number().to_string()));
    }
}

fn breaks(old: &FileDescriptorSet, new: &FileDescriptorSet) -> Vec<String> {
    let new = Contract::of(new).0;
    let broken = |(name, old): (String, String)| match new.get(&name) {
        None => Some(format!("{name} is gone")),
        Some(new) => (*new != old).then(|| format!("{name} was `{old}` and is `{new}`")),
    };
    Contract::of(old).0.into_iter().filter_map(broken).collect()
}

#[test]
fn the_descriptors_break_no_old_client() {
    for release in releases() {
        let recorded = FileDescriptorSet::decode(&fs::read(release.0.join("descriptors.bin")).unwrap()[..]).unwrap();
        assert!(Contract::of(&recorded).0.contains_key("tabletd.v1.Tables.Upsert"));
        assert_eq!(breaks(&recorded, &present_descriptors()), [""; 0]);
    }
}

#[test]
fn each_kind_of_break_in_the_descriptors_is_caught() {
    type Set = FileDescriptorSet;
    fn service(set: &mut Set) -> &mut ServiceDescriptorProto {
        set.file.iter_mut().flat_map(|file| &mut file.service).find(|service| service.name() == "Tables").unwrap()
    }
    fn scan(set: &mut Set) -> &mut MethodDescriptorProto {
        service(set).method.iter_mut().find(|method| method.name() == "Scan").unwrap()
    }
    fn message<'a>(set: &'a mut Set, name: &str) -> &'a mut DescriptorProto {
        set.file.iter_mut().flat_map(|file| &mut file.message_type).find(|message| message.name() == name).unwrap()
    }
    fn field<'a>(set: &'a mut Set, owner: &str, name: &str) -> &'a mut FieldDescriptorProto {
        message(set, owner).field.iter_mut().find(|field| field.name() == name).unwrap()
    }
    fn ops(set: &mut Set) -> &mut EnumDescriptorProto {
        &mut message(set, "Change").enum_type[0]
    }
    fn error_codes(set: &mut Set) -> &mut EnumDescriptorProto {
        set.file.iter_mut().flat_map(|file| &mut file.enum_type).find(|codes| codes.name() == "ErrorCode").unwrap()
    }
    fn other() -> Option<String> {
        Some("other".into())
    }
    type Edit = fn(&mut Set);
    let edits: &[(&str, Edit)] = &[
        ("Tables is gone", |set| set.file.iter_mut().for_each(|file| file.package = other())),
        ("Tables is gone", |set| service(set).name = other()),
        ("Tables.Scan is gone", |set| service(set).method.retain(|method| method.name() != "Scan")),
        ("Tables.Scan was", |set| scan(set).input_type = other()),
        ("Tables.Scan was", |set| scan(set).output_type = other()),
        ("Tables.Scan was", |set| scan(set).client_streaming = Some(true)),
        ("Tables.Scan was", |set| scan(set).server_streaming = None),
        ("Done is gone", |set| message(set, "Done").name = other()),
        ("Value.Array is gone", |set| message(set, "Value").nested_type.clear()),
        ("Row.ValuesEntry was", |set| message(set, "Row").nested_type[0].options = None),
        ("Row.ValuesEntry.key was", |set| message(set, "Row").nested_type[0].field[0].set_type(Type::Int32)),
        ("Writer.id is gone", |set| message(set, "Writer").field.clear()),
        ("Writer.id is gone", |set| field(set, "Writer", "id").name = other()),
        ("Writer.id was", |set| field(set, "Writer", "id").json_name = other()),
        ("Writer.id was", |set| field(set, "Writer", "id").number = Some(99)),
        ("Writer.id was", |set| field(set, "Writer", "id").set_type(Type::Sint64)),
        ("Writer.id was", |set| field(set, "Writer", "id").set_label(Label::Repeated)),
        ("Change.row was", |set| field(set, "Change", "row").type_name = other()),
        ("Value.int_value was", |set| field(set, "Value", "int_value").oneof_index = None),
        ("Value.int_value was", |set| message(set, "Value").oneof_decl[0].name = other()),
        ("ScanRequest.limit was", |set| field(set, "ScanRequest", "limit").oneof_index = None),
        ("ScanRequest.table was", |set| field(set, "ScanRequest", "table").oneof_index = Some(0)),
        ("ErrorCode is gone", |set| error_codes(set).name = other()),
        ("Change.Op.INSERT is gone", |set| ops(set).value[1].name = other()),
        ("Change.Op.INSERT was", |set| ops(set).value[1].number = Some(99)),
    ];
    let present = present_descriptors();
    for (case, (expected, edit)) in edits.iter().enumerate() {
        let mut edited = present.clone();
        edit(&mut edited);
        let found = breaks(&present, &edited);
        assert!(found.iter().any(|line| line.starts_with(&format!("tabletd.v1.{expected}"))), "case {case}: {found:?}");
    }

    let mut smaller = present.clone();
    service(&mut smaller).method.pop();
    message(&mut smaller, "Writer").field.pop();
    ops(&mut smaller).value.pop();
    smaller.file.reverse();
    assert_eq!(breaks(&smaller, &present), [""; 0], "additions break nothing");
}
