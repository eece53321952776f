//! Finding a stream or a view by the name that a request gives.

use std::sync::Arc;

use dovetail_shared_logic::catalog::{Catalog, Stream, View};
use dovetail_shared_logic::{Error, Result};

pub(crate) fn find_stream<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Arc<Stream>> {
    find(name, |name| catalog.streams.get(name))
        .ok_or_else(|| Error::not_found(format!("there is no stream {name:?}; SHOW STREAMS lists them")))
}

/// A stream that takes events.
pub(crate) fn find_open_stream<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Arc<Stream>> {
    let stream = find_stream(catalog, name)?;
    let reason = match stream {
        _ if stream.frozen.is_some() => {
            "is a table, which holds a frozen result and takes no events; name a stream"
        }
        _ if stream.options.postgres.is_some() => {
            "follows a Postgres table and takes no other events; write to that table"
        }
        _ => return Ok(stream),
    };
    Err(Error::invalid(format!("{name} {reason}")))
}

pub(crate) fn find_view<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Arc<View>> {
    find(name, |name| catalog.views.get(name))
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
fn find<T>(name: &str, get: impl Fn(&str) -> Option<T>) -> Option<T> {
    get(name).or_else(|| get(&name.to_lowercase()))
}
