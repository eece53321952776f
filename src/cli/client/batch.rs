//! `dovetail batch`: starts a run, waits for its landing, and shows how each view fared.

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use super::http::Client;
use super::output::{self, Progress};
use crate::cli::arguments::Batch;

#[derive(Deserialize)]
struct Run {
    id: String,
    state: String,
    error: Option<String>,
    views: Vec<Value>,
}

pub fn run(arguments: &Batch) -> Result<()> {
    let client = Client::new(&arguments.connection)?;
    let views = Some(&arguments.views).filter(|views| !views.is_empty());
    let fields = json!({ "wait": true, "incremental": arguments.incremental, "views": views });
    let run: Run = output::with_progress(
        &output::progress_bar("running")?,
        || running_progress(&client, "/v1/batch-runs"),
        || client.call("/v1/batch-runs", &fields),
    )?;
    output::report(format_args!("run {} {}", run.id, run.state))?;
    if !run.views.is_empty() {
        output::report(output::table(&["name", "rows", "recomputed", "drifted_rows", "error"], &run.views)?)?;
    }
    if run.state != "landed" {
        bail!("the run failed: {}", run.error.as_deref().unwrap_or("see its views"));
    }
    Ok(())
}

/// The progress of the running job among those listed at `path`.
pub fn running_progress(client: &Client, path: &str) -> Option<Progress> {
    #[derive(Deserialize)]
    struct Job {
        state: String,
        progress: Progress,
    }
    let jobs: Vec<Job> = client.read(path).ok()?;
    jobs.iter().find(|job| job.state == "running").map(|job| job.progress)
}
