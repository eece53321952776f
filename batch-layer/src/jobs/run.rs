//! A batch run: new batch views at a new cut. A full one also removes the events that have [expired](super::expire).

use std::sync::Arc;

use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::Mode;
use dovetail_storage::jobs::{Run, Task, ViewReport};
use itertools::Itertools;

use super::expire::Expiring;
use super::work::{check_no_landing, outdated, until_current};
use super::{Landing, Work};
use crate::compute::Target;

/// A view that cannot be computed keeps its earlier batch view, and the others land. One whose SQL fails on a row lands
/// with that error in it.
pub(super) fn run(work: &Work, run: &Run) -> Result<Landing> {
    until_current(|| attempt(work, run))
}

fn attempt(work: &Work, run: &Run) -> Result<Landing> {
    let manifest = work.archive()?;
    let writer = work.worker.storage.manifests.writer()?;
    let targets = manifest.catalog.materialized().filter_map(|view| {
        let named = run.only.as_ref().map(|names| names.contains(&view.name));
        let extend = match (view.mode?, named) {
            (_, Some(false)) => return None,
            (Mode::Batch, None) if run.incremental => return None,
            (Mode::Batch, _) => false,
            (Mode::Kappa, None) => true,
            _ => run.incremental,
        };
        Some(Target {
            view: view.clone(),
            base: manifest.batch_views.get(&view.id).filter(|_| extend).cloned(),
        })
    });
    let computed = work.compute(&manifest, &writer, targets.collect())?;

    let is_full = !run.incremental && run.only.is_none();
    let expires =
        is_full && manifest.catalog.streams.values().any(|stream| stream.options.retention.is_some());
    let _no_compaction = expires.then(|| work.worker.archiver.rewriting.read());
    let landing = |view| computed.iter().any(|computed| computed.view.id == view && computed.batch.is_ok());
    let latest = work.worker.storage.manifests.latest();
    let expiring = Expiring { work, writer: &writer, computed: &manifest, latest, landing: &landing };
    let expiries = if expires { expiring.all() } else { Vec::new() };
    let (expiries, held_up): (Vec<_>, Vec<_>) = expiries.into_iter().partition_result();
    drop(expiring);

    let reports = computed.iter().map(|computed| ViewReport {
        name: computed.view.name.clone(),
        id: computed.view.id,
        rows: computed.rows,
        recomputed: Some(computed.recomputed),
        seconds: computed.work.map(|time| time.as_secs_f64()),
        drifted_rows: None,
        drift_samples: Vec::new(),
        error: computed.error.as_ref().map(ToString::to_string),
    });
    let record = |task: &mut Task| {
        if let Task::Run(run) = task {
            run.views = reports.clone().collect_vec();
            run.expired = expiries.iter().map(|expiry| (expiry.stream.name.clone(), expiry.events)).collect();
        }
    };
    let number = work.land(writer, record, |latest| {
        check_no_landing(&manifest, latest)?;
        for expiry in &expiries {
            if !expiry.fits(latest) {
                return Err(outdated());
            }
            expiry.apply(latest)?;
        }
        for computed in &computed {
            if let Ok(batch) = &computed.batch {
                latest.batch_views.insert(computed.view.id, Arc::clone(batch));
            }
        }
        Ok(())
    })?;
    let error = computed.iter().filter_map(|computed| computed.named_error()).chain(held_up).next();
    Ok(Landing { manifest: number, error })
}
