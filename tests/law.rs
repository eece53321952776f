//! The law of operators: updates, in any order and split, add up to the recomputation. So do its slices.
//!
//! It runs views in this process, with so little room that every change spills, and with partitions longer than a block.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int32Array, Int64Array, RecordBatch};
use dovetail_shared_logic::catalog::{Catalog, hidden};
use dovetail_shared_logic::state::{Concatenation, Slice, Stack};
use dovetail_shared_logic::statement::{self, Statement};
use dovetail_shared_logic::view::{Collectors, CompiledView, Events, Room, Spill};
use dovetail_storage::Storage;
use dovetail_storage::snapshot::Kept;
use itertools::Itertools;
use rand::prelude::*;

use crate::simulation::seeds;

const STREAMS: [&str; 2] = [
    "CREATE STREAM e (id BIGINT, k BIGINT, t BIGINT, v BIGINT)",
    "CREATE STREAM r (id BIGINT, k BIGINT, t BIGINT, v BIGINT) WITH (primary_key = 'id')",
];

const VIEWS: [&str; 13] = [
    "SELECT t % 3 AS third, count(*) AS n, count(k) AS keys, count(v) AS values FROM e GROUP BY 1",
    "SELECT k, count(DISTINCT v) AS n, min(t) AS first, sum(v / 3.0::DOUBLE) AS total FROM r GROUP BY k",
    "SELECT n, count(*) AS times FROM (SELECT t, count(*) AS n FROM r GROUP BY t) g GROUP BY n",
    "SELECT e.id, r.id AS other FROM e FULL JOIN r ON e.t = r.t AND e.v < r.v",
    "SELECT e.k, count(*) AS n FROM e JOIN r ON e.k = r.k AND r.t BETWEEN e.t AND e.t + 1 GROUP BY 1",
    "SELECT id FROM e WHERE t NOT IN (SELECT t FROM r WHERE v > 0)",
    "SELECT id FROM r WHERE t > (SELECT avg(t) FROM e)",
    "SELECT e.id, r.id AS other FROM e ASOF LEFT JOIN r ON e.k = r.k AND e.t >= r.t",
    "SELECT * FROM (SELECT id, rank() OVER (PARTITION BY k ORDER BY v DESC) AS place FROM r) r WHERE place <= 300",
    "SELECT id, t FROM e ORDER BY t, id LIMIT 50 OFFSET 5",
    "SELECT id, lag(v, 2) OVER (PARTITION BY k ORDER BY t) AS before FROM r",
    "SELECT k, count(*) AS n, max(t) AS last FROM r GROUP BY k, session(to_timestamp(t), INTERVAL '2 seconds')",
    "SELECT id, 100 / v AS part FROM r",
];

/// Most have one key. Each event has its own order of arrival, whenever it is applied.
fn events(dice: &mut StdRng, count: usize) -> RecordBatch {
    let mut column = |value: fn(&mut StdRng) -> Option<i64>| {
        Arc::new((0..count).map(|_| value(dice)).collect::<Int64Array>()) as ArrayRef
    };
    let columns = [
        ("id", column(|dice| Some(dice.random_range(0..40_000)))),
        (
            "k",
            column(|dice| {
                if dice.random_bool(0.95) {
                    Some(0)
                } else {
                    Some(dice.random_range(0..9)).filter(|&k| k < 8)
                }
            }),
        ),
        ("t", column(|dice| Some(dice.random_range(0..12_000)))),
        ("v", column(|dice| Some(dice.random_range(-1..200)).filter(|&v| v >= 0))),
        (hidden::PARTITION, Arc::new(Int32Array::from_value(0, count))),
        (hidden::ORDER, Arc::new(BinaryArray::from_iter_values((0..count as u128).map(u128::to_be_bytes)))),
    ];
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, values)| (name, values, true))).unwrap()
}

#[test]
fn updates_add_up_to_the_recomputation() {
    const EVENTS: usize = 11_000;
    let folder = tempfile::tempdir().unwrap();
    let Storage { environment, run_files, .. } = Storage::open(folder.path(), 1 << 20).unwrap();
    let define = |catalog: Catalog, sql: &str| {
        let Statement::Define(definition) = statement::parse(sql).unwrap() else { panic!("{sql}") };
        catalog.apply(&catalog.plan(&environment, &definition).unwrap()).unwrap()
    };
    let room = |bytes| Room { bytes, files: &*run_files, check: &|| Ok(()) };
    for (seed, sql) in seeds(1..2).cartesian_product(VIEWS) {
        let catalog = STREAMS.into_iter().fold(Catalog::default(), define);
        let catalog = define(catalog, &format!("CREATE MATERIALIZED VIEW v AS {sql}"));
        let view = Arc::new(CompiledView::new(&environment, &catalog, &catalog.views["v"]).unwrap());
        let recompute = |events: &[(_, RecordBatch)]| {
            let (mut collectors, mut stacks) = (Collectors::new(&view, room(usize::MAX)), view.empty());
            events.iter().for_each(|(stream, events)| collectors.add_events(*stream, events).unwrap());
            for part in 0..stacks.len() {
                collectors.recompute(part, &stacks).unwrap();
                let gained = collectors.close(part).unwrap();
                stacks[part].runs = vec![gained.compacted(0..gained.runs.len()).unwrap()];
            }
            Kept::new(view.clone(), stacks)
        };

        // Each part is three files that follow one another, and each operator runs three times.
        let in_slices = |events: &[(_, RecordBatch)]| {
            let (mut collectors, mut stacks) = (Collectors::new(&view, room(200_000)), view.empty());
            events.iter().for_each(|(stream, events)| collectors.add_events(*stream, events).unwrap());
            for (number, part) in view.parts.iter().enumerate() {
                for (index, stage) in
                    view.stages().iter().enumerate().filter(|(_, stage)| stage.part == number)
                {
                    for slice in Slice::all(if stage.takes_slices { 3 } else { 1 }) {
                        collectors.recompute_slice(index, slice, stacks.clone()).unwrap();
                    }
                }
                let gained = collectors.close(number).unwrap();
                let file = |cut: Stack| run_files.spill(&view, part, cut.merge(0..cut.runs.len())).unwrap();
                let cuts =
                    Slice::all(3).map(|slice| slice.cut(&gained, part.merger.layout().key_columns).unwrap());
                let files = cuts.filter_map(file).collect_vec();
                stacks[number].runs.extend((!files.is_empty()).then(|| Concatenation::of(files)));
            }
            Kept::new(view.clone(), stacks)
        };

        let mut dice = StdRng::seed_from_u64(seed);
        let mut pieces = Vec::new();
        for stream in catalog.streams.values() {
            let (events, cuts) =
                (events(&mut dice, EVENTS), [1, 30, 300, 9_800].map(|most| dice.random_range(0..most)));
            let cuts = [0, EVENTS].into_iter().chain(cuts).sorted().tuple_windows();
            pieces.extend(cuts.map(|(start, end)| (stream.id, events.slice(start, end - start))));
        }
        pieces.shuffle(&mut dice);
        let update = |mut state: Kept, pieces: &[(_, RecordBatch)]| {
            for together in pieces.chunks(2) {
                let events: Events = together.iter().cloned().into_group_map().into_iter().collect();
                state.update(&events, room(200_000), usize::MAX).unwrap();
            }
            state
        };

        let (recomputed, (most, rest)) = (recompute(&pieces), pieces.split_at(pieces.len() - 2));
        for updated in [update(recompute(&[]), &pieces), update(in_slices(most), rest)] {
            assert_eq!(updated.check(), recomputed.check(), "seed {seed}: {sql}");
            let compared = dovetail_query::compare::drift(&updated, &recomputed).unwrap();
            assert!(
                compared.rows > 0 && compared.differing == 0,
                "seed {seed}: {sql}: {:?}",
                compared.samples
            );
        }
    }
}
