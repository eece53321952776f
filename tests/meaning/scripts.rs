//! The sqllogictest files in `scripts/`. Postgres and Dovetail must each give the answers that are written there.
//!
//! `DOVETAIL_TEST_REWRITE=1` first writes Postgres's answers into the files.

use std::path::PathBuf;

use postgres::Client;
use sqllogictest::{
    DB, DBOutput, DefaultColumnType, Runner, default_column_validator, default_normalizer, default_validator,
};

use super::{Pair, ask};

struct Session(Client);

impl DB for Session {
    type Error = std::io::Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Self::Error> {
        let rows = ask(&mut self.0, sql).map_err(std::io::Error::other)?;
        let shown = |value: Option<String>| match value {
            None => "NULL".into(),
            Some(text) if text.is_empty() => "(empty)".into(),
            Some(text) => text,
        };
        let types = vec![DefaultColumnType::Any; rows.first().map_or(0, Vec::len)];
        Ok(DBOutput::Rows {
            types,
            rows: rows.into_iter().map(|row| row.into_iter().map(shown).collect()).collect(),
        })
    }
}

#[test]
#[ignore = "needs PostgreSQL's server"]
fn the_scripts_hold_on_postgres_and_on_dovetail() {
    let pair = Pair::start();
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/meaning/scripts")).unwrap();
    let scripts: Vec<PathBuf> = folder.map(|script| script.unwrap().path()).collect();
    assert!(!scripts.is_empty());
    let runner = |connect: &dyn Fn() -> Client| {
        let mut session = Some(Session(connect()));
        Runner::new(move || std::future::ready(Ok(session.take().unwrap())))
    };
    let mut failures = Vec::new();
    for script in &scripts {
        if std::env::var_os("DOVETAIL_TEST_REWRITE").is_some() {
            let mut runner = runner(&|| pair.postgres.connect());
            let rewriting = runner.update_test_file(
                script,
                " ",
                default_validator,
                default_normalizer,
                default_column_validator,
            );
            futures::executor::block_on(rewriting).unwrap();
        }
        for (name, mut runner) in
            [("Postgres", runner(&|| pair.postgres.connect())), ("Dovetail", runner(&|| pair.connect()))]
        {
            for record in sqllogictest::parse_file(script).unwrap() {
                failures.extend(
                    runner.run(record).err().map(|error| format!("{name}: {}", error.display(false))),
                );
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
