//! `dovetail follow`: a view's change feed as lines of JSON, resumed when the connection breaks.

use std::io::{BufRead, BufReader};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::Value;
use ureq::Body;

use super::http::{Client, Refusal, segment};
use super::output;
use crate::cli::arguments::Follow;

/// How long to try to reconnect, which is enough for a server to restart.
const PATIENCE: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(250);

pub fn run(arguments: &Follow) -> Result<()> {
    let client = Client::new(&arguments.connection)?;
    let path = format!("/v1/views/{}/changes", segment(&arguments.view));
    let mut feed = client.get(&path, &[])?;
    let mut last_id = String::new();
    loop {
        print_events(feed, &mut last_id)?;
        output::note("the feed broke off; reconnecting");
        feed = reconnect(&client, &path, &last_id)?;
    }
}

fn reconnect(client: &Client, path: &str, last_id: &str) -> Result<Body> {
    let deadline = Instant::now() + PATIENCE;
    let is_lasting =
        |error: &anyhow::Error| error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.status != 503);
    loop {
        thread::sleep(PAUSE);
        match client.get(path, &[("Last-Event-ID", last_id)]) {
            Err(error) if !is_lasting(&error) && Instant::now() < deadline => {}
            reply => return reply,
        }
    }
}

/// Returns when the connection ends. An event counts only once its blank line has come.
fn print_events(feed: Body, last_id: &mut String) -> Result<()> {
    let (mut name, mut id, mut data) = (String::new(), String::new(), String::new());
    for line in BufReader::new(feed.into_reader()).lines().map_while(Result::ok) {
        match line.split_once(':').map(|(field, value)| (field, value.trim_start().to_owned())) {
            Some(("event", value)) => name = value,
            Some(("id", value)) => id = value,
            Some(("data", value)) => data = value,
            None if line.is_empty() && name == "error" => {
                let error = &serde_json::from_str::<Value>(&data)?["error"];
                if error["code"] != "unavailable" {
                    bail!(output::text(&error["message"]));
                }
                break;
            }
            None if line.is_empty() => {
                if let Some(fields) = std::mem::take(&mut data).strip_prefix('{') {
                    output::line(format_args!(r#"{{"event":"{name}",{fields}"#))?;
                    last_id.clone_from(&id);
                }
            }
            _ => {}
        }
    }
    Ok(())
}
