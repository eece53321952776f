//! A real Postgres in a folder of its own, which listens only on a socket there.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use postgres::{Client, Config, NoTls, SimpleQueryMessage};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::stdout;

/// Postgres refuses to run as root.
const NOBODY: u32 = 65_534;

pub struct Postgres {
    folder: TempDir,
}

fn programs() -> PathBuf {
    let debian = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .map(|version| version.unwrap().path().join("bin"));
    debian.filter(|folder| folder.join("initdb").exists()).max().unwrap_or_else(|| {
        stdout(Command::new("pg_config").arg("--bindir").output().expect("install PostgreSQL's server"))
            .trim()
            .into()
    })
}

impl Postgres {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `settings` are lines of `postgresql.conf`.
    pub fn with(settings: &str) -> Self {
        let postgres = Self { folder: tempfile::tempdir().unwrap() };
        if postgres.folder.path().metadata().unwrap().uid() == 0 {
            chown(&postgres.folder, Some(NOBODY), None).unwrap();
        }
        // Text sorts by its bytes, and has Unicode's capitals.
        let locale = ["--encoding=UTF8", "--locale=C", "--lc-ctype=C.UTF-8"];
        stdout(
            postgres
                .command("initdb")
                .args(["--username=postgres", "--no-sync"])
                .args(locale)
                .output()
                .unwrap(),
        );
        let socket = postgres.folder.path().display();
        postgres.append("postgresql.conf", &format!("listen_addresses=''\ntimezone=UTC\njit=off\nfsync=off\nunix_socket_directories='{socket}'\n{settings}\n"));
        postgres.resume();
        postgres
    }

    /// Adds to a file in its data folder, which only it may read.
    pub fn append(&self, name: &str, text: &str) {
        let path = self.folder.path().join("data").join(name);
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
        chown(path, Some(self.folder.path().metadata().unwrap().uid()), None).unwrap();
    }

    /// Stops it with no checkpoint, so that it must recover.
    pub fn crash(&self) {
        self.command("pg_ctl").args(["stop", "--mode=immediate"]).output().ok();
    }

    pub fn resume(&self) {
        stdout(self.command("pg_ctl").args(["start", "--log=log"]).output().unwrap());
    }

    pub fn url(&self) -> String {
        format!(
            "postgres://postgres@{}/postgres",
            self.folder.path().display().to_string().replace('/', "%2F")
        )
    }

    #[track_caller]
    pub fn run(&self, script: &str) {
        self.connect().batch_execute(script).unwrap();
    }

    /// A query's rows as JSON, with every value as text.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Value {
        let row = |message: &SimpleQueryMessage| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|column| row.get(column)).collect::<Value>())
            }
            _ => None,
        };
        self.connect().simple_query(sql).unwrap().iter().filter_map(row).collect()
    }

    pub fn connect(&self) -> Client {
        let names = std::fs::read_dir(self.folder.path()).unwrap().map(|entry| entry.unwrap().file_name());
        let port = names.filter_map(|name| name.to_str()?.strip_prefix(".s.PGSQL.")?.parse().ok()).max();
        Config::new()
            .host_path(self.folder.path())
            .port(port.unwrap())
            .user("postgres")
            .connect(NoTls)
            .unwrap()
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(programs().join(program));
        command.env_clear().env("PGDATA", self.folder.path().join("data")).current_dir(&self.folder);
        command.uid(self.folder.path().metadata().unwrap().uid());
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}
