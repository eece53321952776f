//! `dovetail verify`: fails unless every served view equals its recomputation from raw events.

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use super::http::Client;
use super::output::{self, text};
use crate::cli::arguments::Verify;

#[derive(Deserialize)]
struct Verified {
    position: String,
    views: Vec<Value>,
}

pub fn run(arguments: &Verify) -> Result<()> {
    let views = Some(&arguments.views).filter(|views| !views.is_empty());
    let verified: Verified =
        Client::new(&arguments.connection)?.call("/v1/verify", &json!({ "views": views }))?;
    output::report(output::table(&["name", "rows", "differing_rows", "error"], &verified.views)?)?;
    let mut wrong = Vec::new();
    for view in verified.views.iter().filter(|view| view["differing_rows"] != 0 || !view["error"].is_null()) {
        let name = text(&view["name"]);
        for sample in view["samples"].as_array().into_iter().flatten() {
            output::report(format_args!("{name}: {sample}"))?;
        }
        wrong.push(name);
    }
    if !wrong.is_empty() {
        bail!(
            "not verified at position {}: {}. `dovetail batch VIEW` recomputes a view that differs",
            verified.position,
            wrong.join(", ")
        );
    }
    output::note(format_args!("every view matches at position {}", verified.position));
    Ok(())
}
