//! `dovetail status`: the state of the streams, the views and the batch layer.

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::http::Client;
use super::output::{self, Progress, text};
use crate::arguments::Status;

#[derive(Deserialize)]
struct State {
    streams: Vec<Value>,
    views: Vec<Value>,
    batch: Value,
}

pub fn run(arguments: &Status) -> Result<()> {
    let mut state: State = Client::new(&arguments.connection)?.read("/v1/status")?;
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
