//! Saved dashboards: one document each in the store, so that every serving process has the same ones.
//!
//! The server only keeps them. Their queries are run by whoever looks at them, with that person's token.

use std::sync::Arc;

use dovetail_shared_logic::statement::{self, Statement};
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::backup::DASHBOARDS;
use dovetail_storage::store::document;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Service;

const MAX_ID_BYTES: usize = 64;
const MAX_TITLE_CHARACTERS: usize = 200;
const MAX_PANELS: usize = 50;
const MAX_REFRESH_SECONDS: u32 = 86_400;
/// The columns of the console's grid.
const FULL_WIDTH: u8 = 4;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Dashboard {
    title: String,
    /// The pause between two runs of a panel's query.
    #[serde(default = "default_refresh")]
    refresh_seconds: u32,
    #[serde(default)]
    panels: Vec<Panel>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Panel {
    title: String,
    /// One query.
    sql: String,
    #[serde(default)]
    chart: Chart,
    /// In quarters of the page.
    #[serde(default = "default_width")]
    width: u8,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Chart {
    /// Whichever fits the result.
    #[default]
    Auto,
    Number,
    Line,
    Bar,
    Scatter,
    Table,
}

fn default_refresh() -> u32 {
    2
}

fn default_width() -> u8 {
    FULL_WIDTH / 2
}

/// A dashboard in a list.
#[derive(Serialize, ToSchema)]
pub(crate) struct DashboardName {
    id: String,
    title: String,
}

impl Dashboard {
    fn check(&self) -> Result<()> {
        check_title(&self.title)?;
        if !(1..=MAX_REFRESH_SECONDS).contains(&self.refresh_seconds) {
            return Err(Error::invalid(format!("refresh_seconds is 1 to {MAX_REFRESH_SECONDS}")));
        }
        if self.panels.len() > MAX_PANELS {
            return Err(Error::invalid(format!("a dashboard has at most {MAX_PANELS} panels; split it")));
        }
        let mut panels = self.panels.iter().zip(1..);
        panels.try_for_each(|(panel, n)| panel.check().map_err(|error| error.within(format!("panel {n}"))))
    }
}

impl Panel {
    fn check(&self) -> Result<()> {
        check_title(&self.title)?;
        if !(1..=FULL_WIDTH).contains(&self.width) {
            return Err(Error::invalid(format!("width is 1 to {FULL_WIDTH} quarters of the page")));
        }
        // Otherwise an administrator could erase events just by looking at a dashboard.
        match statement::parse(&self.sql)? {
            Statement::Query(_) => Ok(()),
            _ => Err(Error::invalid("a panel's SQL must be a query; run other statements in the editor")),
        }
    }
}

fn check_title(title: &str) -> Result<()> {
    if title.trim().is_empty() || title.chars().count() > MAX_TITLE_CHARACTERS {
        return Err(Error::invalid(format!("a title has 1 to {MAX_TITLE_CHARACTERS} characters")));
    }
    Ok(())
}

/// An id becomes a file's name, so it may hold nothing that a file system or S3 would interpret.
fn path(id: &str) -> Result<String> {
    let plain = id.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
    if !plain || !(1..=MAX_ID_BYTES).contains(&id.len()) {
        return Err(Error::invalid(format!(
            "a dashboard's id has 1 to {MAX_ID_BYTES} lower-case letters, digits and hyphens"
        )));
    }
    Ok(format!("{DASHBOARDS}/{id}.json"))
}

fn id_of(file: &str) -> Option<&str> {
    let id = file.strip_prefix(DASHBOARDS)?.strip_prefix('/')?.strip_suffix(".json")?;
    path(id).is_ok().then_some(id)
}

fn unknown(id: &str) -> Error {
    Error::not_found(format!("there is no dashboard {id:?}; GET /v1/dashboards lists them"))
}

impl Service {
    /// In the order of their ids.
    pub(crate) async fn dashboards(self: &Arc<Self>) -> Result<Vec<DashboardName>> {
        self.blocking(|service| {
            let store = &*service.storage.store;
            let mut names = Vec::new();
            for file in store.list(DASHBOARDS)? {
                let Some(id) = id_of(&file) else { continue };
                let title = match document::read::<Dashboard>(store, &file) {
                    Ok(Some(dashboard)) => dashboard.title,
                    Ok(None) => continue,
                    // One unreadable document must not hide the others. Opening it gives the error.
                    Err(_) => id.to_owned(),
                };
                names.push(DashboardName { id: id.to_owned(), title });
            }
            Ok(names)
        })
        .await
    }

    pub(crate) async fn dashboard(self: &Arc<Self>, id: &str) -> Result<Dashboard> {
        let path = path(id)?;
        let found = self.blocking(move |service| document::read(&*service.storage.store, &path)).await?;
        found.ok_or_else(|| unknown(id))
    }

    /// Creates or replaces a dashboard. It is durable on return.
    pub async fn save_dashboard(self: &Arc<Self>, id: &str, dashboard: Dashboard) -> Result<Dashboard> {
        let path = path(id)?;
        self.blocking(move |service| {
            dashboard.check()?;
            document::write(&*service.storage.store, &path, &dashboard)?;
            Ok(dashboard)
        })
        .await
    }

    pub(crate) async fn delete_dashboard(self: &Arc<Self>, id: &str) -> Result<()> {
        let (path, unknown) = (path(id)?, unknown(id));
        self.blocking(move |service| {
            service.storage.store.get(&path)?.ok_or(unknown)?;
            service.storage.store.delete(&path)
        })
        .await
    }
}
