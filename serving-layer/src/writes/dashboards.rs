//! Saved dashboards: one document each in the store, so that every serving process has the same ones.
//!
//! The server only keeps them. Their queries are run by whoever looks at them, with that person's token.
//!
//! Every change is a compare-and-swap on the document, so of two that start from one version, only one is
//! made. A store has no conditional delete, so a deletion swaps in a tombstone: a document that holds `null`.

use std::collections::HashSet;
use std::sync::Arc;

use dovetail_shared_logic::statement::{self, Statement};
use dovetail_shared_logic::{Error, ErrorKind, Result};
use dovetail_storage::backup::DASHBOARDS;
use dovetail_storage::store::{Store, document};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;
use utoipa::ToSchema;

use crate::host::{Host, blocking};

const MAX_ID_BYTES: usize = 64;
const MAX_TITLE_CHARACTERS: usize = 200;
const MAX_PANELS: usize = 50;
const MAX_REFRESH_SECONDS: u32 = 86_400;
/// The columns of the console's grid.
const FULL_WIDTH: u8 = 4;
/// How often a change starts again because another came between its read and its write.
const MAX_SWAPS: usize = 100;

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
    /// Lets an editor find the panel again after others have changed the dashboard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    id: Option<String>,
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
        let mut ids = HashSet::new();
        if let Some(id) = self.panels.iter().filter_map(|panel| panel.id.as_ref()).find(|id| !ids.insert(*id))
        {
            return Err(Error::invalid(format!("two panels have the id {id:?}; change or remove one")));
        }
        let mut panels = self.panels.iter().zip(1..);
        panels.try_for_each(|(panel, n)| panel.check().map_err(|error| error.within(format!("panel {n}"))))
    }
}

impl Panel {
    fn check(&self) -> Result<()> {
        self.id.as_deref().map_or(Ok(()), check_id)?;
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

fn check_id(id: &str) -> Result<()> {
    let plain = id.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
    if !plain || !(1..=MAX_ID_BYTES).contains(&id.len()) {
        return Err(Error::invalid(format!(
            "an id has 1 to {MAX_ID_BYTES} lower-case letters, digits and hyphens"
        )));
    }
    Ok(())
}

/// An id becomes a file's name, so it may hold nothing that a file system or S3 would interpret.
fn path(id: &str) -> Result<String> {
    check_id(id)?;
    Ok(format!("{DASHBOARDS}/{id}.json"))
}

fn id_of(file: &str) -> Option<&str> {
    let id = file.strip_prefix(DASHBOARDS)?.strip_prefix('/')?.strip_suffix(".json")?;
    path(id).is_ok().then_some(id)
}

fn unknown(id: &str) -> Error {
    Error::not_found(format!("there is no dashboard {id:?}; GET /v1/dashboards lists them"))
}

/// The version of a stored document. It depends on the bytes alone, so all processes agree on it.
fn version_of(bytes: &[u8]) -> String {
    format!("{:032x}", XxHash3_128::oneshot(bytes))
}

/// Stores a dashboard, or a tombstone for `None`, and returns its version. `allow` is given the version that
/// would be replaced, if there is a dashboard. Its error refuses the change, and then nothing is written.
fn swap(
    store: &dyn Store,
    path: &str,
    content: Option<&Dashboard>,
    allow: impl Fn(Option<&str>) -> Result<()>,
) -> Result<String> {
    let bytes = document::encode(&content)?;
    for _ in 0..MAX_SWAPS {
        let found = store.get_versioned(path)?;
        // A damaged document counts as a dashboard, so that it can be deleted.
        let is_tombstone = |old: &[u8]| matches!(document::decode::<Option<Dashboard>>(path, old), Ok(None));
        let current = found.as_ref().filter(|(old, _)| !is_tombstone(old)).map(|(old, _)| version_of(old));
        allow(current.as_deref())?;
        let swapped = match &found {
            Some((_, expected)) => store.replace(path, &bytes, expected)?.is_some(),
            None => store.put_new(path, &bytes)? || store.get(path)?.is_some_and(|taken| taken == bytes),
        };
        if swapped {
            return Ok(version_of(&bytes));
        }
    }
    Err(Error::new(ErrorKind::Busy, "too many others are changing this dashboard; try again"))
}

pub struct Dashboards {
    pub(crate) host: Arc<Host>,
}

impl Dashboards {
    /// In the order of their ids.
    pub(crate) async fn list(self: &Arc<Self>) -> Result<Vec<DashboardName>> {
        blocking(self, |this| {
            let store = &*this.host.storage.store;
            let mut names = Vec::new();
            for file in store.list(DASHBOARDS)? {
                let Some(id) = id_of(&file) else { continue };
                let title = match document::read::<Option<Dashboard>>(store, &file).map(Option::flatten) {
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

    /// The dashboard and its version.
    pub(crate) async fn get(self: &Arc<Self>, id: &str) -> Result<(Dashboard, String)> {
        let (path, unknown) = (path(id)?, unknown(id));
        blocking(self, move |this| {
            let Some(bytes) = this.host.storage.store.get(&path)? else { return Err(unknown) };
            let dashboard: Option<Dashboard> = document::decode(&path, &bytes)?;
            Ok((dashboard.ok_or(unknown)?, version_of(&bytes)))
        })
        .await
    }

    /// Creates or replaces a dashboard, whatever is there. It is durable on return.
    pub async fn save(self: &Arc<Self>, id: &str, dashboard: Dashboard) -> Result<()> {
        self.save_if(id, dashboard, |_| Ok(())).await.map(drop)
    }

    /// Saves a dashboard if `allow` accepts the version that it replaces, and returns it with its own version.
    pub(crate) async fn save_if(
        self: &Arc<Self>,
        id: &str,
        dashboard: Dashboard,
        allow: impl Fn(Option<&str>) -> Result<()> + Send + 'static,
    ) -> Result<(Dashboard, String)> {
        let path = path(id)?;
        blocking(self, move |this| {
            dashboard.check()?;
            let version = swap(&*this.host.storage.store, &path, Some(&dashboard), allow)?;
            Ok((dashboard, version))
        })
        .await
    }

    /// Deletes a dashboard if `allow` accepts its version.
    pub(crate) async fn delete_if(
        self: &Arc<Self>,
        id: &str,
        allow: impl Fn(Option<&str>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (path, id) = (path(id)?, id.to_owned());
        let allow = move |current: Option<&str>| match current {
            Some(_) => allow(current),
            None => Err(unknown(&id)),
        };
        blocking(self, move |this| swap(&*this.host.storage.store, &path, None, allow).map(drop)).await
    }
}
