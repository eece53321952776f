//! `dovetail demo`: an ordinary server, with a made-up shop that sends it events.

mod shop;

use std::env;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use chrono::{TimeDelta, Utc};
use dovetail_formats::{Format, OnError};
use dovetail_serving_layer::{Events, RunRequest, SchemaRequest, Service, Wait};
use serde_json::Value;
use tokio::time::MissedTickBehavior;

use self::shop::{Activity, Shop};
use crate::cli::arguments::Demo;
use crate::cli::server::{self, Program};

const SCHEMA: &str = include_str!("schema.sql");
const DASHBOARD: &str = include_str!("dashboard.json");
const STREAMS: [&str; 3] = ["page_views", "orders", "products"];
const HISTORY: TimeDelta = TimeDelta::days(3);
const TICK: Duration = Duration::from_millis(500);

pub fn run(arguments: &Demo) -> Result<()> {
    let serve = |data| {
        let layers = arguments.settings.of_layers(data, &arguments.batch_schedule);
        server::run(&layers, &arguments.settings, Shop::new())
    };
    if let Some(data) = &arguments.data {
        return serve(data);
    }
    let folder = tempfile::Builder::new()
        .prefix("dovetail-demo-")
        .tempdir()
        .context("cannot make a temporary folder")?;
    serve(folder.path())
}

impl Program for Shop {
    async fn prepare(&mut self, service: &Arc<Service>) -> Result<()> {
        // A configuration meant for `serve` may point here at real data.
        let catalog = service.host.catalog()?;
        if !catalog.streams.is_empty() && !STREAMS.iter().all(|&name| catalog.streams.contains_key(name)) {
            bail!("the data folder holds streams that are not the demo's; give --data an empty folder");
        }
        if !catalog.streams.is_empty() {
            return Ok(());
        }
        tracing::info!("making up {} days of history", HISTORY.num_days());
        service
            .definitions
            .apply_schema(SchemaRequest { sql: SCHEMA.into(), ..SchemaRequest::default() })
            .await?;
        service.dashboards.save("shop", serde_json::from_str(DASHBOARD)?).await?;
        send(service, "products", &shop::products()).await?;
        let now = Utc::now();
        send_activity(service, &self.history(now - HISTORY, now)).await?;
        service.jobs.start_run(RunRequest { wait: true, ..RunRequest::default() }).await?;
        Ok(())
    }

    async fn accompany(&mut self, service: &Arc<Service>, url: &str) -> Result<()> {
        let _ = io::stdout().write_all(suggestions(url).as_bytes());
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            // The user is free to drop or change the demo's streams.
            if let Err(error) = send_activity(service, &self.live(Utc::now())).await {
                tracing::debug!(%error, "the shop's events were refused");
            }
        }
    }
}

async fn send_activity(service: &Arc<Service>, activity: &Activity) -> Result<()> {
    send(service, "page_views", &activity.page_views).await?;
    send(service, "orders", &activity.orders).await
}

async fn send(service: &Arc<Service>, stream: &str, events: &[Value]) -> Result<()> {
    if !events.is_empty() {
        let body = serde_json::to_vec(events)?.into();
        let events =
            Events { body, format: Format::Json, compression: None, on_error: OnError::Refuse, key: None };
        service.ingest.append(stream, events, Wait::Visible).await?;
    }
    Ok(())
}

fn suggestions(url: &str) -> String {
    let dovetail = env::args().next().unwrap_or_else(|| "dovetail".into());
    format!(
        r#"
A shop with {days} days of history is sending page views, orders and cancellations.
Open {url} for its live dashboard, a SQL editor and a picture of the layers.
Or try these in another terminal:

  export DOVETAIL_URL={url}

  # Totals that are current to the last event. Run it twice.
  {dovetail} sql "SELECT * FROM sales ORDER BY revenue DESC"

  # Sessions, and a view's changes as they happen.
  {dovetail} sql "SELECT * FROM active_visits ORDER BY pages DESC LIMIT 5"
  {dovetail} follow sales

  # Move a product to another category: all of its past sales move with it.
  curl $DOVETAIL_URL/v1/streams/products/events -d '{{"sku": "kettle", "category": "garden", "price": 39}}'

  # A view of your own, filled from history.
  {dovetail} sql "CREATE MATERIALIZED VIEW pages AS SELECT page, count(*) AS n FROM page_views GROUP BY page"

  # Rows in the batch and speed layers, and a check of every view against the raw events.
  {dovetail} status
  {dovetail} verify

Ctrl-C stops the demo.
"#,
        days = HISTORY.num_days()
    )
}
