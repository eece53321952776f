//! `dovetail status`: the state of the streams, the views and the batch layer.

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::http::Client;
use super::output::{self, Progress, text};
use crate::cli::arguments::Status;

#[derive(Deserialize)]
struct State {
    streams: Vec<Value>,
    views: Vec<Value>,
    batch: Value,
    problems: Vec<Problem>,
}

#[derive(Deserialize)]
struct Problem {
    message: String,
}

pub fn run(arguments: &Status) -> Result<()> {
    let mut state: State = Client::new(&arguments.connection)?.read("/v1/status")?;
    if arguments.check {
        return check(&state.problems);
    }
    show(&mut state)?;
    if !state.problems.is_empty() {
        output::line("\nProblems")?;
    }
    state.problems.iter().try_for_each(|problem| output::line(format_args!("  {}", problem.message)))
}

fn check(problems: &[Problem]) -> Result<()> {
    if problems.is_empty() {
        return output::line("ok");
    }
    // A closed output ends other commands quietly, but must not turn this one into a success.
    let _ = problems.iter().try_for_each(|problem| output::line(&problem.message));
    bail!("the server needs attention")
}

fn show(state: &mut State) -> Result<()> {
    for view in &mut state.views {
        if let Ok(Progress { done, total }) = Progress::deserialize(&view["progress"]) {
            view["state"] = format!("{} {}%", text(&view["state"]), done * 100 / total.max(1)).into();
        }
    }
    let fields = ["name", "events", "archived_events", "lag_events", "error"];
    let streams = output::table(&fields, &state.streams)?;
    let fields = ["name", "mode", "state", "batch_rows", "speed_rows", "drifted_rows", "error"];
    let views = output::table(&fields, &state.views)?;
    output::line(format_args!("Streams\n{streams}\n\nViews\n{views}\n\nBatch runs"))?;
    output::line(format_args!("  schedule  {}", text(&state.batch["schedule"])))?;
    output::line(format_args!("  next      {}", state.batch["next_run"].as_str().unwrap_or("never")))?;
    let last = &state.batch["last_run"];
    if last.is_null() {
        return output::line("  last      none yet");
    }
    let reason = last["error"].as_str().map(|error| format!(": {error}")).unwrap_or_default();
    output::line(format_args!(
        "  last      {} at {}{reason}",
        text(&last["state"]),
        text(&last["finished_at"])
    ))
}
