//! Checks served views against plain SQL over the raw events, all on one snapshot.

use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::View;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::queries::Queries;
use crate::host::names::find_materialized;
use crate::host::position::ReplyPosition;

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct VerifyRequest {
    /// All materialized views, if there is no list.
    views: Option<Vec<String>>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Verified {
    position: ReplyPosition,
    views: Vec<VerifiedView>,
}

#[derive(Default, Serialize, ToSchema)]
struct VerifiedView {
    name: String,
    rows: u64,
    differing_rows: u64,
    samples: Vec<Value>,
    error: Option<String>,
}

impl Queries {
    /// This reads all history, so the query timeout applies only to the wait for views that are recovering.
    pub(crate) async fn verify(&self, request: VerifyRequest) -> Result<Verified> {
        let known = self.host.catalog()?;
        let is_named = |view: &View, name: &String| {
            find_materialized(&known, name).is_ok_and(|named| named.name == view.name)
        };
        let is_chosen = |view: &View| {
            request.views.as_ref().is_none_or(|names| names.iter().any(|name| is_named(view, name)))
        };
        let snapshot = self.host.snapshot_with(is_chosen).await?;
        let catalog = &snapshot.manifest.catalog;
        let chosen: Vec<_> = match &request.views {
            Some(names) => {
                names.iter().map(|name| find_materialized(catalog, name)).collect::<Result<_>>()?
            }
            None => catalog.materialized().collect(),
        };
        let mut views = Vec::new();
        for view in chosen {
            let name = view.name.clone();
            views.push(match self.host.engine.verify(&snapshot, &name).await {
                Ok(found) => VerifiedView {
                    name,
                    rows: found.rows,
                    differing_rows: found.differing,
                    samples: found.samples,
                    error: None,
                },
                Err(error) => VerifiedView { name, error: Some(error.message), ..VerifiedView::default() },
            });
        }
        Ok(Verified { position: ReplyPosition::of(&snapshot), views })
    }
}
