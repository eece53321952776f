//! What every delta store must do, and a stand-in for the speed layer that drives it.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use dovetail_shared_logic::catalog::{StreamId, ViewId};
use dovetail_shared_logic::state::{KeyRange, LAYOUT_VERSION};
use dovetail_shared_logic::statement::{self, Statement};
use dovetail_shared_logic::view::{CompiledView, Events, Room};
use dovetail_shared_logic::{Error, Partition, Position};
use itertools::Itertools;
use tempfile::TempDir;

use super::{DeltaStore, MemoryDeltas};
use crate::Storage;
use crate::manifest::{BatchView, Manifest};
use crate::runs::RunFiles;
use crate::snapshot::{Kept, Snapshot, ViewState};

const STREAM: StreamId = StreamId(1);
const TOTALS: ViewId = ViewId(2);

/// Returns as soon as `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The stream `e (k, v)` with two views, and their snapshot.
pub struct Speed {
    pub storage: Storage,
    pub snapshot: Snapshot,
    _folder: TempDir,
}

impl Speed {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let storage = Storage::open(folder.path(), 1 << 20).unwrap();
        let snapshot = Snapshot {
            manifest: storage.manifests.latest(),
            position: Position::default(),
            views: [].into(),
            share: Arc::default(),
        };
        let mut speed = Self { storage, snapshot, _folder: folder };
        speed.define("CREATE STREAM e (k TEXT, v BIGINT)");
        speed.define(
            "CREATE MATERIALIZED VIEW totals AS SELECT k, sum(v) AS s, avg(v) AS a FROM e GROUP BY k",
        );
        speed.define("CREATE MATERIALIZED VIEW odd AS SELECT v FROM e WHERE v % 2 = 1");
        speed
    }

    /// A new view starts empty, at the present position.
    pub fn define(&mut self, sql: &str) {
        let Statement::Define(definition) = statement::parse(sql).unwrap() else { panic!("{sql}") };
        let old = self.snapshot.manifest.catalog.clone();
        let change = old.plan(&self.storage.environment, &definition).unwrap();
        let catalog = Arc::new(old.apply(&change).unwrap());
        self.snapshot.views.retain(|&id, _| catalog.materialized().any(|view| view.id == id));
        for view in change.backfills() {
            let compiled = Arc::new(CompiledView::new(&self.storage.environment, &catalog, &view).unwrap());
            let kept = Ok(Kept::new(compiled.clone(), compiled.empty()));
            let batch = self.batch_view(&compiled, vec![Vec::new(); compiled.parts.len()]);
            self.snapshot.views.insert(view.id, ViewState { batch, kept });
        }
        self.commit(|manifest| manifest.catalog = catalog.clone());
    }

    fn batch_view(&self, view: &CompiledView, parts: Vec<Vec<crate::manifest::RunFile>>) -> Arc<BatchView> {
        Arc::new(BatchView {
            layout: LAYOUT_VERSION,
            fingerprint: view.fingerprint,
            cut: self.snapshot.position.clone(),
            parts,
            error: None,
        })
    }

    pub fn commit(&mut self, edit: impl Fn(&mut Manifest)) {
        let edit = |manifest: &mut Manifest| {
            manifest.batch_views =
                self.snapshot.views.iter().map(|(&id, state)| (id, state.batch.clone())).collect();
            edit(manifest);
            Ok(())
        };
        self.snapshot.manifest = self.storage.manifests.commit(edit).unwrap();
    }

    /// One step: an event for each value, under a key of at least `key_bytes`.
    pub fn add(&mut self, values: Range<i64>, key_bytes: usize) {
        let keys = StringArray::from_iter_values(values.clone().map(|v| format!("{:key_bytes$}", v % 1000)));
        let columns: [(_, ArrayRef); 2] =
            [("k", Arc::new(keys)), ("v", Arc::new(Int64Array::from_iter_values(values.clone())))];
        let events = Events::from([(STREAM, vec![RecordBatch::try_from_iter(columns).unwrap()])]);
        for kept in self.snapshot.views.values_mut().filter_map(|state| state.kept.as_mut().ok()) {
            kept.trail.record();
            let room = Room { bytes: usize::MAX, files: &*self.storage.run_files, check: &|| Ok(()) };
            kept.update(&events, room, usize::MAX).unwrap();
        }
        let offset = self.snapshot.position.offset(STREAM, Partition::FIRST);
        self.snapshot.position.set(STREAM, Partition::FIRST, offset + values.count() as u64);
    }

    /// Moves the delta of `totals` into a new batch view.
    fn land(&mut self) {
        let (files, writer) = (&self.storage.run_files, self.storage.manifests.writer().unwrap());
        let Kept { compiled, stacks, .. } = self.snapshot.views[&TOTALS].kept.clone().unwrap();
        let parts = compiled.parts.iter().zip(&stacks).map(|(part, stack)| {
            Vec::from_iter(files.write(&writer, &compiled, part, stack.merge(0..stack.runs.len())).unwrap())
        });
        let batch = self.batch_view(&compiled, parts.collect());
        let kept = Ok(Kept::new(compiled.clone(), files.stacks(&compiled, &batch).unwrap()));
        self.snapshot.views.insert(TOTALS, ViewState { batch, kept });
        self.commit(|_| ());
    }

    pub fn publish(&self, store: &dyn DeltaStore) {
        store.publish(Arc::new(self.snapshot.clone()));
    }

    /// Waits until `store` shows the present snapshot's position, and checks its views.
    #[track_caller]
    pub fn seen_by(&self, store: &dyn DeltaStore) -> Arc<Snapshot> {
        let place = |snapshot: &Snapshot| (snapshot.manifest.number, snapshot.position.clone());
        let shown =
            || store.subscribe().borrow().clone().filter(|shown| place(shown) == place(&self.snapshot));
        eventually("the snapshot is shown", || shown().is_some());
        let shown = shown().unwrap();
        assert!(contents(&shown) == contents(&self.snapshot), "the views differ at {}", shown.position);
        shown
    }
}

/// Each view's id, its rows in the batch view, and its merged rows or its error.
fn contents(snapshot: &Snapshot) -> Vec<(ViewId, u64, Result<RecordBatch, Error>)> {
    let rows = |kept: &Kept| {
        let mut parts = kept.compiled.parts.iter().zip(&kept.stacks);
        let (result, stack) = parts.find_map(|(part, stack)| Some((part.result()?, stack))).unwrap();
        let blocks: Vec<_> = stack.scans(&KeyRange::default()).into_iter().flatten().try_collect()?;
        let columns = result.names.len();
        stack
            .merger
            .rows(&[stack.merger.merge(&blocks, true)?], &(0..columns).collect_vec())
            .map(|change| change.rows)
    };
    let view = |(&id, state): (_, &ViewState)| {
        (id, state.batch_rows(), state.kept.clone().and_then(|kept| rows(&kept)))
    };
    snapshot.views.iter().map(view).collect()
}

/// Gives the store that a speed layer publishes to, and the one that serving reads.
pub type Open<'a> = &'a dyn Fn(&Storage) -> (Arc<dyn DeltaStore>, Arc<dyn DeltaStore>);

pub fn check(open: Open) {
    for case in [
        a_lone_speed_layer_leads_once_it_has_published,
        a_burst_of_steps_is_counted_once_and_stays_compact,
        a_step_keeps_the_trail_for_the_change_feed,
        a_landing_a_new_view_and_a_drop_each_switch_in_one_step,
        a_view_fails_alone,
        a_step_may_hold_many_megabytes,
    ] {
        let mut speed = Speed::new();
        let (writer, reader) = open(&speed.storage);
        assert!(reader.subscribe().borrow().is_none());
        speed.add(0..10, 1);
        speed.publish(&*writer);
        speed.seen_by(&*reader);
        case(&mut speed, &*writer, &*reader);
    }
}

fn a_lone_speed_layer_leads_once_it_has_published(
    speed: &mut Speed,
    writer: &dyn DeltaStore,
    _: &dyn DeltaStore,
) {
    speed.seen_by(writer);
    assert!(!writer.is_standby());
}

fn a_burst_of_steps_is_counted_once_and_stays_compact(
    speed: &mut Speed,
    writer: &dyn DeltaStore,
    reader: &dyn DeltaStore,
) {
    for step in 0..200 {
        speed.add(7 * step..7 * step + 20, 1);
        speed.publish(writer);
    }
    assert!(speed.seen_by(reader).views[&TOTALS].kept.as_ref().unwrap().stacks[0].runs.len() < 30);
}

fn a_step_keeps_the_trail_for_the_change_feed(
    speed: &mut Speed,
    writer: &dyn DeltaStore,
    reader: &dyn DeltaStore,
) {
    let before = speed.seen_by(reader);
    speed.add(5..8, 1);
    speed.publish(writer);
    // Archiving commits all the time, and leaves the deltas as they are.
    speed.commit(|manifest| manifest.archive_mut(STREAM).offsets = [(Partition::FIRST, 4)].into());
    speed.publish(writer);
    let after = speed.seen_by(reader);
    let [earlier, later] = [&before, &after].map(|shown| &shown.views[&TOTALS].kept.as_ref().unwrap().trail);
    let touched = later.since(earlier).unwrap();
    assert_eq!(touched.iter().map(|(_, keys)| keys.iter().count()).collect_vec(), [3]);
}

fn a_landing_a_new_view_and_a_drop_each_switch_in_one_step(
    speed: &mut Speed,
    writer: &dyn DeltaStore,
    reader: &dyn DeltaStore,
) {
    let changes: [fn(&mut Speed); 3] = [
        Speed::land,
        |speed| speed.define("CREATE MATERIALIZED VIEW n AS SELECT count(DISTINCT k) AS n FROM e"),
        |speed| speed.define("DROP MATERIALIZED VIEW odd"),
    ];
    for change in changes {
        change(speed);
        for _ in 0..2 {
            speed.add(5..15, 1);
            speed.publish(writer);
            assert_eq!(speed.seen_by(reader).views[&TOTALS].batch_rows(), 10);
        }
    }
}

fn a_view_fails_alone(speed: &mut Speed, writer: &dyn DeltaStore, reader: &dyn DeltaStore) {
    speed.snapshot.views.get_mut(&TOTALS).unwrap().kept = Err(Error::invalid("division by zero"));
    for _ in 0..2 {
        speed.add(0..3, 1);
        speed.publish(writer);
        assert_eq!(speed.seen_by(reader).views.values().filter_map(ViewState::error).count(), 1);
    }
}

fn a_step_may_hold_many_megabytes(speed: &mut Speed, writer: &dyn DeltaStore, reader: &dyn DeltaStore) {
    for _ in 0..10 {
        speed.add(0..100, 20_000);
        speed.publish(writer);
        speed.seen_by(reader);
    }
}

#[test]
fn memory_conforms() {
    check(&|_| {
        let store = Arc::new(MemoryDeltas::default());
        (store.clone(), store)
    });
}

#[test]
fn a_delta_that_cannot_spill_stays_whole_and_spills_later() {
    let mut speed = Speed::new();
    (0..3).for_each(|step| speed.add(step..step + 50, 1));
    let (before, folder) = (contents(&speed.snapshot), tempfile::tempdir().unwrap());
    for (folder, is_there) in [(&*folder.path().join("gone"), false), (folder.path(), true)] {
        let files = RunFiles::new(speed.storage.store.clone(), 1 << 20).spilling_in(folder);
        let kept = speed.snapshot.views.get_mut(&TOTALS).unwrap().kept.as_mut().unwrap();
        assert_eq!(kept.spill(0, &files).is_ok(), is_there);
        assert_eq!((kept.has_spilled(), kept.memory() == 0), (is_there, is_there));
        assert_eq!(contents(&speed.snapshot), before);
    }
}
