//! A real Postgres in a folder of its own, which listens only on a socket there.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use postgres::{Client, Config, NoTls};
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
        let options = format!(
            "-c listen_addresses= -c timezone=UTC -c jit=off -c fsync=off -k {}",
            postgres.folder.path().display()
        );
        stdout(postgres.command("pg_ctl").args(["start", "--log=log", "-o", &options]).output().unwrap());
        postgres
    }

    pub fn connect(&self) -> Client {
        Config::new().host_path(self.folder.path()).user("postgres").connect(NoTls).unwrap()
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
        self.command("pg_ctl").args(["stop", "--mode=immediate"]).output().ok();
    }
}
