//! Finding a stream or a view by the name that a request gives.

use std::collections::BTreeMap;
use std::sync::Arc;

use dovetail_shared_logic::catalog::{Catalog, Stream, View};
use dovetail_shared_logic::{Error, Result};

pub(crate) fn find_stream<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Arc<Stream>> {
    find(&catalog.streams, name)
        .ok_or_else(|| Error::not_found(format!("there is no stream {name:?}; SHOW STREAMS lists them")))
}

pub(crate) fn find_view<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Arc<View>> {
    find(&catalog.views, name)
        .ok_or_else(|| Error::not_found(format!("there is no view {name:?}; SHOW VIEWS lists them")))
}

pub(crate) fn find_materialized<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Arc<View>> {
    let view = find_view(catalog, name)?;
    if view.mode.is_none() {
        return Err(Error::invalid(format!("{name:?} is a plain view; name a materialized one")));
    }
    Ok(view)
}

/// Outside SQL a name has no quotes to say whether it is folded, so both readings are tried.
fn find<'a, T>(named: &'a BTreeMap<String, T>, name: &str) -> Option<&'a T> {
    named.get(name).or_else(|| named.get(&name.to_lowercase()))
}
