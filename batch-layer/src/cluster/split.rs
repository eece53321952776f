//! Splitting a computation into tasks, and putting their replies together. No data is read here.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use dovetail_query::events::Piece;
use dovetail_query::update::Scan;
use dovetail_shared_logic::catalog::{Catalog, StreamId};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{Environment, Error, Position, Result};
use dovetail_storage::manifest::{BatchView, Manifest, MasterFile, RunFile, Writer};
use itertools::Itertools;

use super::Cluster;
use super::dispatch::{self, Task};
use super::rounds::{Rounds, slices};
use super::task::{Order, PartFiles, Reply, SplitStep, Step};
use crate::compute::{Computed, Finished, Target, scan};
use crate::tracker::Tracker;

type Files = Vec<(StreamId, MasterFile)>;

/// As [`crate::compute::compute`], on a cluster.
pub(crate) fn compute(
    cluster: &Cluster,
    tracker: &Tracker,
    manifest: &Arc<Manifest>,
    writer: &Writer,
    targets: Vec<Target>,
) -> Result<Vec<Computed>> {
    let catalog = &manifest.catalog;
    let (batch_views, histories) = Default::default();
    let mut bare = Manifest { batch_views, histories, ..Manifest::clone(manifest) };
    for archive in bare.archives.values_mut().map(Arc::make_mut) {
        (archive.files, archive.load_keys) = Default::default();
    }
    let split = Split { cluster, tracker, manifest, bare, writer };
    let mut views =
        targets.iter().map(|target| Course::new(&tracker.storage.environment, catalog, target)).collect_vec();
    // A view whose base proves unreadable takes a second round, without it.
    while views.iter().any(|view| matches!(view, Course::Pending(_))) {
        split.scan(&mut views)?;
        split.finish_large(&mut views)?;
        split.finish(&mut views)?;
    }
    let computed = targets.into_iter().zip(views).filter_map(|(target, view)| match view {
        Course::Ended { finished, extended } => Some(Computed::new(target.view, finished, extended)),
        Course::Pending(_) => None,
    });
    Ok(computed.collect())
}

enum Course {
    Pending(Pending),
    Ended { finished: Result<Finished>, extended: bool },
}

struct Pending {
    compiled: Arc<CompiledView>,
    base: Option<Arc<BatchView>>,
    gained: PartFiles,
}

impl Pending {
    fn on(compiled: Arc<CompiledView>, base: Option<Arc<BatchView>>) -> Self {
        Self { gained: vec![Vec::new(); compiled.parts.len()], compiled, base }
    }

    fn cut(&self) -> Position {
        self.base.as_ref().map(|base| base.cut.clone()).unwrap_or_default()
    }

    fn is_scanned(&self) -> bool {
        scan::suffices(&self.compiled, &self.cut())
    }
}

impl Course {
    fn new(environment: &Environment, catalog: &Catalog, target: &Target) -> Self {
        match CompiledView::new(environment, catalog, &target.view) {
            Ok(compiled) => Self::Pending(Pending::on(Arc::new(compiled), target.base.clone())),
            Err(error) => Self::failed(error),
        }
    }

    /// Takes what a task has gained. With `is_slice`, its files go on with those that their parts have.
    fn gain(&mut self, result: Result<(PartFiles, Duration)>, is_slice: bool) {
        match (self, result) {
            (Self::Pending(view), Ok((parts, work))) => {
                view.compiled.work.add(work);
                for (gained, files) in view.gained.iter_mut().zip(parts) {
                    let continues = is_slice && !gained.is_empty();
                    gained.extend(files.into_iter().map(|file| RunFile { continues, ..file }));
                }
            }
            (view @ Self::Pending(_), Err(error)) => *view = Self::failed(error),
            (Self::Ended { .. }, _) => {}
        }
    }

    fn failed(error: Error) -> Self {
        Self::Ended { finished: Err(error), extended: false }
    }
}

/// The views that are not yet computed, each with its index.
fn pending(views: &[Course]) -> impl Iterator<Item = (usize, &Pending)> {
    views.iter().enumerate().filter_map(|(index, view)| match view {
        Course::Pending(pending) => Some((index, pending)),
        Course::Ended { .. } => None,
    })
}

struct Split<'a> {
    cluster: &'a Cluster,
    tracker: &'a Tracker<'a>,
    manifest: &'a Arc<Manifest>,
    /// The manifest without its files.
    bare: Manifest,
    writer: &'a Writer,
}

impl Split<'_> {
    fn scan(&self, views: &mut [Course]) -> Result<()> {
        let scanned = pending(views).filter(|(_, view)| view.is_scanned());
        let groups = scanned.into_group_map_by(|(_, view)| scan::key(&view.compiled, &view.cut()));
        let (mut tasks, mut indices) = (Vec::new(), Vec::new());
        for group in groups.into_values() {
            let from = group.iter().fold(Position::default(), |from, (_, view)| view.cut().latest(&from));
            let files = self.files(group.iter().map(|(_, view)| view.compiled.as_ref()), &from)?;
            for share in shares(files, self.cluster.most_tasks) {
                let views = group.iter().map(|(_, view)| view.compiled.view.clone()).collect();
                tasks.push(self.task(share, Step::Scan { views, from: from.clone() }));
                indices.push(group.iter().map(|(index, _)| *index).collect_vec());
            }
        }
        for (indices, reply) in indices.into_iter().zip(self.run(tasks)?) {
            let Reply::Gained(results) = reply else { return Err(wrong_reply()) };
            if results.len() != indices.len() {
                return Err(wrong_reply());
            }
            indices.into_iter().zip(results).for_each(|(index, result)| views[index].gain(result, false));
        }
        Ok(())
    }

    /// Ends the views that are computed in full and are too large for one task. They share each round.
    fn finish_large(&self, views: &mut [Course]) -> Result<()> {
        let is_large =
            |view: &Pending| view.cut() == Position::default() && slices(self.cluster, &view.gained) > 1;
        let plan = |(index, Pending { compiled, .. }): (usize, &Pending)| {
            (index, Rounds::new(compiled, self.manifest.histories.contains_key(&compiled.view.id)))
        };
        let mut plans = pending(views).filter(|(_, view)| is_large(view)).map(plan).collect_vec();
        while !plans.is_empty() {
            let (mut tasks, mut steps) = (Vec::new(), Vec::new());
            for (index, rounds) in &mut plans {
                let Course::Pending(Pending { compiled, gained, .. }) = &mut views[*index] else { continue };
                for (step, files) in rounds.next(self.cluster, compiled, gained) {
                    tasks.push(
                        self.task(Files::new(), Step::Split { view: compiled.view.clone(), files, step }),
                    );
                    steps.push((*index, step));
                }
            }
            for ((index, step), reply) in steps.into_iter().zip(self.run(tasks)?) {
                match (reply, &mut views[index]) {
                    (Reply::Gained(mut results), view) if results.len() == 1 => {
                        view.gain(results.remove(0), matches!(step, SplitStep::Merge { .. }));
                    }
                    (Reply::Finished(finished), Course::Pending(Pending { compiled, base, .. })) => {
                        let finished = finished.map(|it| Finished { work: compiled.work.total(), ..it });
                        views[index] = Course::Ended { finished, extended: base.is_some() };
                    }
                    _ => return Err(wrong_reply()),
                }
            }
            plans.retain(|(index, _)| matches!(views[*index], Course::Pending(_)));
        }
        Ok(())
    }

    fn finish(&self, views: &mut [Course]) -> Result<()> {
        let (mut tasks, mut indices) = (Vec::new(), Vec::new());
        for (index, pending) in pending(views) {
            let Pending { compiled, base, gained } = pending;
            let files = match (pending.is_scanned(), compiled.is_live()) {
                (true, _) => Vec::new(),
                (false, true) => self.files([compiled.as_ref()], &pending.cut())?,
                (false, false) => self.all_files(compiled),
            };
            let step =
                Step::Finish { view: compiled.view.clone(), base: base.clone(), gained: gained.clone() };
            tasks.push(self.task(files, step));
            indices.push((index, compiled.clone(), base.is_some()));
        }
        for ((index, compiled, had_base), reply) in indices.into_iter().zip(self.run(tasks)?) {
            views[index] = match reply {
                Reply::Finished(finished) => {
                    let finished =
                        finished.map(|it| Finished { work: it.work + compiled.work.total(), ..it });
                    Course::Ended { finished, extended: had_base }
                }
                Reply::BaseUnreadable if had_base => Course::Pending(Pending::on(compiled, None)),
                _ => return Err(wrong_reply()),
            };
        }
        Ok(())
    }

    /// The master files that hold the views' events after `from`.
    fn files<'v>(&self, views: impl IntoIterator<Item = &'v CompiledView>, from: &Position) -> Result<Files> {
        let scan = Scan::new(self.tracker.storage, self.manifest, views, from, &self.manifest.archived())?;
        let file = |(stream, _, piece)| match piece {
            Piece::Master { file, first, .. } => (first == 0).then_some(Ok((stream, file))),
            _ => Some(Err(Error::internal("a task would need events that are not archived"))),
        };
        scan.pieces.into_iter().filter_map(file).collect()
    }

    /// The master files of every stream that a view reads.
    fn all_files(&self, view: &CompiledView) -> Files {
        let archives = self.manifest.archives.iter().filter(|(stream, _)| view.reads(**stream));
        archives.flat_map(|(&id, archive)| archive.files.iter().map(move |file| (id, file.clone()))).collect()
    }

    fn task(&self, files: Files, step: Step) -> Task {
        let events = files.iter().map(|(_, file)| file.rows).sum();
        let mut manifest = self.bare.clone();
        for (stream, file) in files {
            manifest.archive_mut(stream).files.insert(file);
        }
        if let Step::Finish { view, .. } | Step::Split { view, step: SplitStep::Recall, .. } = &step {
            manifest
                .histories
                .extend(self.manifest.histories.get(&view.id).map(|history| (view.id, history.clone())));
        }
        let order = Order {
            writer: self.writer.id(),
            manifest: Arc::new(manifest),
            events_per_second: self.tracker.events_per_second(),
            step,
        };
        Task { order, events }
    }

    fn run(&self, tasks: Vec<Task>) -> Result<Vec<Reply>> {
        dispatch::run(self.cluster, self.tracker, self.writer, tasks)
    }
}

fn wrong_reply() -> Error {
    Error::internal("an executor's reply does not fit its task")
}

/// Deals the files into at most `most` shares of about equal size.
fn shares(mut files: Files, most: usize) -> Vec<Files> {
    files.sort_by_key(|(_, file)| Reverse(file.rows));
    let mut shares = vec![(0, Files::new()); most.max(1).min(files.len())];
    for (stream, file) in files {
        if let Some((rows, share)) = shares.iter_mut().min_by_key(|(rows, share)| (*rows, share.len())) {
            *rows += file.rows;
            share.push((stream, file));
        }
    }
    shares.into_iter().map(|(_, share)| share).collect()
}
