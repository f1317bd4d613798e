//! One process under test.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value as Json;

use super::{files, wait_for, wait_until};

/// Cargo puts tests and benchmarks in `deps`, below the server that it has built for them.
static BUILD_DIR: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned());

/// The server under test.
pub fn binary() -> &'static str {
    static BINARY: LazyLock<String> = LazyLock::new(|| BUILD_DIR.join("tabletd").display().to_string());
    &BINARY
}

static FAULTS_LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = BUILD_DIR.join("faults.so");
    let built = format!("{}.{}", library.display(), std::process::id());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/faults.c");
    assert!(
        Command::new("cc").args(["-shared", "-fPIC", "-O1", "-o", &built, source, "-ldl"]).status().unwrap().success()
    );
    fs::rename(built, &library).unwrap();
    library
});

pub struct Node {
    pub name: String,
    /// Holds the data directory, the output and the fault injector's files.
    pub home: PathBuf,
    pub address: String,
    pub http: String,
    pub args: Vec<String>,
    pub env: HashMap<&'static str, String>,
    /// A command to run the binary under.
    pub wrapper: Vec<String>,
    pub inject_faults: bool,
    pub(super) child: Option<Child>,
}

impl Node {
    pub fn data(&self) -> PathBuf {
        self.home.join("data")
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn output(&self) -> String {
        fs::read_to_string(self.home.join("output")).unwrap_or_default()
    }

    pub fn set(&mut self, setting: &str) -> &mut Self {
        self.args.extend(["--set".into(), setting.into()]);
        self
    }

    pub fn spawn(&mut self) -> &mut Self {
        assert!(self.exit_status().is_some(), "{} is running", self.name);
        fs::create_dir_all(&self.home).unwrap();
        let output = File::options().create(true).append(true).open(self.home.join("output")).unwrap();
        let words = [&self.wrapper[..], &[binary().into()], &self.args].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(&self.env).env("FAULTS_DIR", &self.home).stdin(Stdio::null());
        if self.inject_faults {
            command.env("LD_PRELOAD", &*FAULTS_LIBRARY);
        }
        self.child = Some(command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap());
        self
    }

    pub fn start(&mut self) {
        self.spawn().wait_ready();
    }

    pub fn wait_ready(&mut self) {
        wait_until(&format!("{} to be ready", self.name), || {
            assert!(self.exit_status().is_none(), "{} has exited", self.name);
            match self.args.iter().any(|arg| arg.starts_with("tls.cert")) {
                true => Command::new(binary()).args(["probe", "--ready", &self.http]).status().unwrap().success(),
                false => self.get("/readyz").is_some_and(|reply| reply.contains(" 200 ")),
            }
        });
    }

    pub fn get(&self, path: &str) -> Option<String> {
        super::http_get(&self.http, path)
    }

    pub fn metric(&self, name: &str) -> u64 {
        let metrics = self.get("/metrics").unwrap();
        metrics.lines().find_map(|line| line.strip_prefix(&format!("tabletd_{name} "))).unwrap().parse().unwrap()
    }

    /// `None` while it runs; -1 if it was killed or never started.
    pub fn exit_status(&mut self) -> Option<i32> {
        self.child
            .as_mut()
            .map_or(Some(-1), |child| child.try_wait().unwrap().map(|status| status.code().unwrap_or(-1)))
    }

    pub fn wait_exit(&mut self) -> i32 {
        wait_for(&format!("{} to exit", self.name), || self.exit_status())
    }

    /// `None` lifts the limit again.
    pub fn limit_files(&self, limit: Option<u64>) {
        use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
        let maximum = getrlimit(Resource::Nofile).maximum;
        prlimit(Pid::from_raw(self.pid() as i32), Resource::Nofile, Rlimit { current: limit.or(maximum), maximum })
            .unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub fn kill(&mut self) -> &mut Self {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
        self
    }

    pub fn terminate(&mut self) -> &mut Self {
        self.signal(Signal::TERM);
        assert_eq!(self.wait_exit(), 0, "{}", self.name);
        self
    }

    pub fn wipe(&mut self) -> &mut Self {
        fs::remove_dir_all(self.kill().data()).unwrap();
        self
    }

    /// Does what a power cut may do, and `kill -9` does not: cuts every file back to its last sync.
    pub fn lose_unsynced_bytes(&mut self) -> &mut Self {
        let (journal, mut synced) = (fs::read_to_string(self.kill().home.join("synced")).unwrap(), HashMap::new());
        for line in journal.lines() {
            let [event, size, file] = Vec::from_iter(line.split(' '))[..] else { panic!("{line:?} is malformed") };
            let (known, size): (&mut u64, u64) = (synced.entry(file).or_default(), size.parse().unwrap());
            *known = if event == "cut" { size.min(*known) } else { size.max(*known) };
        }
        for path in files(&self.data(), "") {
            let file = File::options().write(true).open(&path).unwrap();
            let facts = file.metadata().unwrap();
            let born = facts.created().map(|born| born.duration_since(UNIX_EPOCH).unwrap()).unwrap_or_default();
            let size = synced.get(&*format!("{}-{}.{}", facts.ino(), born.as_secs(), born.subsec_nanos()));
            file.set_len(size.map_or(0, |size| facts.len().min(*size))).unwrap();
        }
        self
    }

    /// Every bucket's log, by directory.
    pub fn logs(&self) -> HashMap<String, Vec<u8>> {
        let mut logs = HashMap::<_, Vec<u8>>::new();
        for path in files(&self.data().join("buckets"), ".segment") {
            let bucket = path.ancestors().nth(2).unwrap().file_name().unwrap().to_string_lossy().into();
            logs.entry(bucket).or_default().extend(fs::read(path).unwrap_or_default());
        }
        logs
    }

    pub fn log_bytes(&self) -> usize {
        self.logs().values().map(Vec::len).sum()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let output = self.output();
            eprintln!(
                "--- {}\n{}",
                self.name,
                Vec::from_iter(output.lines().skip(output.lines().count().saturating_sub(25))).join("\n")
            );
        }
    }
}

/// What a run of the command line gave.
#[derive(Debug)]
pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command
            .output()
            .unwrap_or_else(|error| panic!("{command:?} cannot be run ({error}); `make test` installs the tools"));
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, 0, "{self:?}");
        self
    }

    #[track_caller]
    pub fn fails_with(self, message: &str) {
        assert!(self.status == 2 && self.stderr.contains(message), "expected {message:?}: {self:?}");
    }

    pub fn lines(&self) -> Vec<Json> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn json(self) -> Json {
        self.ok().lines().remove(0)
    }
}
