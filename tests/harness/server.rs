//! A server process on a free port, with a temporary folder. It is killed on drop.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use super::{Client, assert_rows, eventually};

/// The binary, cut off from any configuration or proxy in the developer's environment.
fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dovetail"));
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("DOVETAIL_") || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null());
    command
}

/// The standard output of a command that must have succeeded.
#[track_caller]
pub fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The standard error of a command that must have failed.
#[track_caller]
pub fn stderr(output: Output) -> String {
    assert!(!output.status.success(), "succeeded: {}", String::from_utf8_lossy(&output.stdout));
    String::from_utf8(output.stderr).unwrap()
}

/// How to start a server. It runs in its temporary folder, which relative paths refer to.
pub struct Launch {
    folder: TempDir,
    subcommand: &'static str,
    flags: BTreeMap<String, String>,
    environment: Vec<(String, String)>,
    /// Whether a start lasts until `/readyz` says that every view has recovered.
    awaits_recovery: bool,
}

impl Launch {
    /// `dovetail serve`, with a schedule that stays out of the way of a test's own runs.
    pub fn serve() -> Self {
        Self::new("serve").flag("--data", "data").flag("--batch-schedule", "0 0 29 2 *")
    }

    pub fn new(subcommand: &'static str) -> Self {
        let folder = tempfile::Builder::new().prefix("dovetail-test-").tempdir().unwrap();
        Self {
            folder,
            subcommand,
            flags: BTreeMap::new(),
            environment: Vec::new(),
            awaits_recovery: subcommand == "serve",
        }
        .flag("--listen", "127.0.0.1:0")
    }

    /// Sets a flag, in place of any earlier value.
    pub fn flag(mut self, name: &str, value: &str) -> Self {
        self.flags.insert(name.into(), value.into());
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    pub fn file(self, name: &str, content: &str) -> Self {
        fs::write(self.folder.path().join(name), content).unwrap();
        self
    }

    #[track_caller]
    pub fn start(self) -> Server {
        let mut process = self.spawn();
        let client = process.ready(self.awaits_recovery);
        Server { process, client, launch: self }
    }

    /// The error output of a server that must not start.
    #[track_caller]
    pub fn refusal(self) -> String {
        let mut process = self.spawn();
        assert!(!process.exit().success());
        process.output("stderr")
    }

    fn spawn(&self) -> Process {
        let folder = self.folder.path();
        let log = File::options().create(true).append(true).open(folder.join("stderr")).unwrap();
        let mut command = command();
        command
            .args(self.subcommand.split(' '))
            .args(self.flags.iter().flat_map(|(name, value)| [name, value]))
            .envs(self.environment.iter().cloned())
            .env("TMPDIR", folder)
            .current_dir(folder)
            .stdout(File::create(folder.join("stdout")).unwrap())
            .stderr(log);
        Process { child: Running::new(&mut command), folder: folder.into() }
    }
}

/// A process that is killed on drop.
pub struct Running(Child);

impl Running {
    pub fn new(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    fn kill(&mut self) {
        // Both fail only if the process is gone already.
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A server's process, whose log is shown if the test fails.
struct Process {
    child: Running,
    folder: PathBuf,
}

impl Process {
    fn output(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join(name)).unwrap_or_default()).into()
    }

    #[track_caller]
    fn ready(&mut self, awaits_recovery: bool) -> Client {
        let mut url = None;
        eventually("the server listens", || {
            assert_eq!(self.child.0.try_wait().unwrap(), None, "the server exited");
            let output = self.output("stdout");
            let line = output.split_once("listening on ").and_then(|(_, rest)| rest.split_once('\n'));
            url = line.map(|(url, _)| url.trim().to_owned());
            url.is_some()
        });
        let client = Client::new(url.unwrap());
        // The client does not trust a test's certificates.
        if awaits_recovery && client.url().starts_with("http:") {
            eventually("every view has recovered", || client.get("/readyz").status == 200);
        }
        client
    }

    #[track_caller]
    fn exit(&mut self) -> ExitStatus {
        eventually("the server exits", || self.child.0.try_wait().unwrap().is_some());
        self.child.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.output("stderr");
            let lines: Vec<_> = log.lines().collect();
            eprintln!("The server's log ends:\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

/// A running server. It dereferences to a [`Client`] without a token.
pub struct Server {
    // Declared first, so that the process is gone before its folder is removed.
    process: Process,
    client: Client,
    launch: Launch,
}

impl Server {
    /// A server with default settings, on which `statements` have been run.
    #[track_caller]
    pub fn with(statements: &[&str]) -> Self {
        let server = Launch::serve().start();
        server.define(statements);
        server
    }

    /// A scratch folder, which is also the working directory of [`Self::cli`].
    pub fn folder(&self) -> &Path {
        self.launch.folder.path()
    }

    /// The port of `--pg-listen`.
    #[track_caller]
    pub fn postgres_port(&self) -> String {
        let mut port = None;
        eventually("the server listens for Postgres clients", || {
            let output = self.process.output("stdout");
            let line = output.split_once("postgres://127.0.0.1:").and_then(|(_, rest)| rest.split_once('\n'));
            port = line.map(|(port, _)| port.to_owned());
            port.is_some()
        });
        port.unwrap()
    }

    /// What it has logged, in all its lives.
    pub fn log(&self) -> String {
        self.process.output("stderr")
    }

    pub fn data(&self) -> PathBuf {
        self.folder().join("data")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.folder().join(name), content).unwrap();
    }

    pub fn process_id(&self) -> u32 {
        self.process.child.0.id()
    }

    /// What all its threads have used so far. Linux counts it in hundredths of a second.
    #[allow(dead_code, reason = "only benchmarks measure it")]
    pub fn processor_time(&self) -> Duration {
        let figures = fs::read_to_string(format!("/proc/{}/stat", self.process_id())).unwrap();
        Duration::from_millis(
            10 * figures.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>(),
        )
    }

    /// Sends SIGKILL.
    pub fn kill(&mut self) {
        self.process.child.kill();
    }

    /// Sends the signal of this name, such as `STOP`.
    pub fn signal(&self, name: &str) {
        let id = self.process_id().to_string();
        assert!(
            Command::new("sh").args(["-c", "kill -s \"$0\" \"$1\"", name, &id]).status().unwrap().success()
        );
    }

    /// Sends SIGTERM, and waits for the exit.
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal("TERM");
        self.process.exit()
    }

    /// Kills the server if it still runs, and starts it on the same data. The port changes.
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        self.process = self.launch.spawn();
        self.client = self.process.ready(self.launch.awaits_recovery);
    }

    /// From now on, a restart returns as soon as the server listens, and sends it no request.
    pub fn skip_readiness(&mut self) {
        self.launch.awaits_recovery = false;
    }

    #[track_caller]
    pub fn restart_with(&mut self, flag: &str, value: &str) {
        self.launch.flags.insert(flag.into(), value.into());
        self.restart();
    }

    /// A client command aimed at this server.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = command();
        command.args(arguments).env("DOVETAIL_URL", self.url()).current_dir(self.folder());
        command
    }

    pub fn cli(&self, arguments: &[&str]) -> Output {
        self.command(arguments).output().unwrap()
    }

    pub fn cli_with_input(&self, arguments: &[&str], input: &str) -> Output {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input.as_bytes()).unwrap();
        file.rewind().unwrap();
        self.command(arguments).stdin(file).output().unwrap()
    }

    /// Checks an answer as the speed layer has it, as recovery rebuilds it and as a full run computes it.
    #[track_caller]
    pub fn assert_in_every_layer(&mut self, sql: &str, expected: Value) {
        assert_rows(&self.rows(sql), &expected, &format!("live: {sql}"));
        self.restart();
        assert_rows(&self.rows(sql), &expected, &format!("after a kill: {sql}"));
        self.full_run();
        assert_rows(&self.rows(sql), &expected, &format!("after a full run: {sql}"));
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
