//! The rows of `SHOW`, `DESCRIBE`, `EXPLAIN` of a view, and of a definition change.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use dovetail_shared_logic::catalog::{Catalog, Frozen, Mode, SystemTable, View};
use dovetail_shared_logic::meaning::Audience;
use dovetail_shared_logic::view::{self, CompiledView};
use dovetail_shared_logic::{Environment, Error, Result, meaning};
use dovetail_storage::manifest::Manifest;
use itertools::Itertools;

use crate::access::Caller;
use crate::host::connectors::SinkStatus;
use crate::host::position::ReplyPosition;
use crate::writes::definitions::Altered;
use crate::writes::notices;

pub(crate) fn streams(catalog: &Catalog, caller: &Caller) -> Result<RecordBatch> {
    let known = catalog.streams.values().filter(|stream| caller.knows_of(catalog, &stream.name));
    let rows = known.filter(|stream| stream.frozen.is_none()).map(|stream| {
        let key = Some(stream.key().join(", ")).filter(|key| !key.is_empty());
        [Some(stream.name.clone()), Some(stream.event_time().to_owned()), key]
    });
    table(["name", "event_time", "key"], rows)
}

pub(crate) fn tables(catalog: &Catalog, caller: &Caller) -> Result<RecordBatch> {
    let rows =
        catalog.streams.values().filter(|table| caller.knows_of(catalog, &table.name)).filter_map(|table| {
            let Frozen { query, manifest, position, .. } = table.frozen.clone()?;
            Some([
                Some(table.name.clone()),
                Some(ReplyPosition { manifest, position }.to_string()),
                caller.may_see(query),
            ])
        });
    table(["name", "position", "query"], rows)
}

pub(crate) fn views(catalog: &Catalog, caller: &Caller) -> Result<RecordBatch> {
    let rows = catalog.views.values().filter(|view| caller.knows_of(catalog, &view.name)).map(|view| {
        [
            Some(view.name.clone()),
            view.mode.map(|mode| mode_name(mode).to_owned()),
            caller.may_see(view.query.clone()),
        ]
    });
    table(["name", "mode", "query"], rows)
}

pub(crate) fn policies(catalog: &Catalog) -> Result<RecordBatch> {
    let rows = catalog
        .policies()
        .map(|(on, policy)| [&policy.name, on, &policy.condition].map(|text| Some(text.to_owned())));
    table(["name", "on", "condition"], rows)
}

pub(crate) fn functions(catalog: &Catalog) -> Result<RecordBatch> {
    let rows = catalog.functions.values().map(|function| {
        let parameters = function.parameters.iter().map(|(name, kind)| format!("{name} {kind}")).join(", ");
        [function.name.clone(), parameters, function.returns.clone(), function.body.clone()].map(Some)
    });
    table(["name", "parameters", "returns", "body"], rows)
}

pub(crate) fn sinks(sinks: &[SinkStatus]) -> Result<RecordBatch> {
    let texts = |text: fn(&SinkStatus) -> Option<&str>| {
        Arc::new(sinks.iter().map(text).collect::<StringArray>()) as ArrayRef
    };
    let lags = Int64Array::from_iter_values(sinks.iter().map(|sink| sink.lag_events.cast_signed()));
    Ok(RecordBatch::try_from_iter([
        ("name", texts(|sink| Some(&sink.name))),
        ("view", texts(|sink| Some(&sink.view))),
        ("kind", texts(|sink| Some(sink.kind))),
        ("lag_events", Arc::new(lags)),
        ("error", texts(|sink| sink.error.as_deref())),
    ])?)
}

pub(crate) fn columns(environment: &Environment, catalog: &Catalog, name: &str) -> Result<RecordBatch> {
    const HEADER: [&str; 3] = ["name", "type", "note"];
    if let Some(stream) = catalog.all_streams().find(|stream| stream.name == name) {
        let rows = stream.columns.iter().map(|column| {
            let computed = column.computed.as_ref().map(|expression| format!("AS ({expression})"));
            let notes: Vec<_> =
                computed.into_iter().chain(column.not_null.then(|| "NOT NULL".into())).collect();
            let note = (!notes.is_empty()).then(|| notes.join(" "));
            [Some(column.name.clone()), Some(column.kind.to_string()), note]
        });
        return table(HEADER, rows);
    }
    let schema = match (catalog.views.get(name), SystemTable::named(name)) {
        (Some(view), _) => view::schema(environment, catalog, view, Audience::Text)?,
        (None, Some(table)) => table.schema(),
        (None, None) => {
            return Err(Error::not_found(format!(
                "there is no stream or view {name:?}; SHOW STREAMS and SHOW VIEWS list them"
            )));
        }
    };
    let rows = schema.fields().iter();
    table(HEADER, rows.map(|field| [Some(field.name().clone()), Some(meaning::column_type(field)), None]))
}

/// How a materialized view is kept, what an update costs, and where expired events live on.
pub(crate) fn upkeep(
    environment: &Environment,
    manifest: &Manifest,
    view: &Arc<View>,
    sharing: Vec<String>,
) -> Result<RecordBatch> {
    let catalog = &manifest.catalog;
    let (mut lines, history) =
        (CompiledView::new(environment, catalog, view)?.explain(), manifest.history(view.id));
    let streams = catalog.read_by(view).into_iter().filter_map(|id| catalog.stream(id));
    for stream in streams.filter(|stream| stream.options.retention.is_some() || history.holds(stream.id)) {
        let live = CompiledView::live(environment, catalog, view)?;
        for intake in live.intakes.iter().filter(|intake| intake.stream == stream.id) {
            let events = history.share(intake.recipe).map_or(0, |share| share.events);
            let place = live.explain_history(intake.part);
            lines.push(format!("expired events of {} ({events} so far) live on {place}", stream.name));
        }
    }
    lines.extend(sharing);
    lines.extend(notices::of_new_view(manifest, view));
    table(["plan"], lines.into_iter().map(|line| [Some(line)]))
}

pub(crate) fn alterations(altered: &[Altered]) -> Result<RecordBatch> {
    let rows = altered.iter().map(|one| [one.action, one.kind, &one.name].map(|text| Some(text.to_owned())));
    table(["action", "kind", "name"], rows)
}

fn mode_name(mode: Mode) -> &'static str {
    match mode {
        Mode::Lambda => "lambda",
        Mode::Kappa => "kappa",
        Mode::Batch => "batch",
    }
}

fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [Option<String>; N]>,
) -> Result<RecordBatch> {
    let rows: Vec<_> = rows.collect();
    let columns = header.into_iter().enumerate().map(|(index, name)| {
        let cells: StringArray = rows.iter().map(|row| row[index].as_deref()).collect();
        (name, Arc::new(cells) as ArrayRef, true)
    });
    Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
}
