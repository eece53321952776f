//! `dovetail apply`: makes the server match a schema file.

use std::fs;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;

use super::batch::running_progress;
use super::http::Client;
use super::output;
use crate::cli::arguments::Apply;

#[derive(Deserialize)]
struct Applied {
    changes: Vec<Change>,
}

#[derive(Deserialize)]
struct Change {
    action: String,
    kind: String,
    name: String,
    notice: Option<String>,
}

pub fn run(arguments: &Apply) -> Result<()> {
    let file = arguments.file.display();
    let sql = fs::read_to_string(&arguments.file).with_context(|| format!("cannot read {file}"))?;
    let fields =
        json!({ "sql": sql, "dry_run": arguments.dry_run, "backfill_rate": arguments.backfill_rate });
    let client = Client::new(&arguments.connection)?;
    let applied: Applied = output::with_progress(
        &output::progress_bar("backfilling")?,
        || running_progress(&client, "/v1/backfills"),
        || client.call("/v1/schema", &fields).with_context(|| file.to_string()),
    )?;
    for Change { action, kind, name, notice } in &applied.changes {
        output::line(format_args!("{action} {kind} {name}"))?;
        notice.iter().for_each(output::note);
    }
    if applied.changes.is_empty() {
        output::note("nothing to change");
    } else if arguments.dry_run {
        output::note("dry run: nothing was changed");
    }
    Ok(())
}
