//! The guarantee as a seeded property: whatever has happened, each view equals its SQL over all events.
//!
//! A history is a shuffled deck of sends, loads, erasures, runs, kills and view changes. After each
//! step every view is compared with a recomputation over the events sent: by Postgres, or by
//! stock DataFusion in the families that need nothing installed.
//!
//! The first seed is played again on streams whose events expire at each full run, which no view may show.
//!
//! `DOVETAIL_TEST_SEEDS=100..200` runs those seeds in place of the fixed one, and `=137` replays one.

mod aggregates;
mod dice;
mod history;
mod in_datafusion;
mod in_postgres;
mod joins;
mod keyed;
mod layered;
mod operators;
mod routing;
mod streams;
mod windows;

use std::ops::Range;

use arrow::array::RecordBatch;
use history::History;
use in_datafusion::InDataFusion;
use in_postgres::InPostgres;
use serde_json::Value;
use streams::Stream;

use crate::harness::{Cluster, Launch};
use crate::simulation::seeds;

/// What computes the batch views.
enum Engine {
    InProcess,
    Ballista,
}

/// Makes each family of views a test on each engine.
macro_rules! families {
    ($($(#[$needs:meta])* $module:ident::$family:ident,)*) => {
        $(#[test]
        $(#[$needs])*
        fn $family() {
            $module::$family(Engine::InProcess);
        })*

        mod on_ballista {
            $(#[test]
            #[ignore = "needs MinIO"]
            fn $family() {
                super::$module::$family(super::Engine::Ballista);
            })*
        }
    };
}

families! {
    aggregates::every_kind_of_aggregate_stays_exact,
    aggregates::every_shape_of_query_stays_exact,
    joins::joins_to_changing_tables_stay_exact,
    joins::window_joins_stay_exact,
    keyed::corrections_cancellations_and_duplicates_stay_exact,
    layered::views_on_views_stay_exact,
    #[ignore = "needs PostgreSQL's server"]
    operators::joins_of_every_kind_stay_exact,
    #[ignore = "needs PostgreSQL's server"]
    operators::subqueries_and_set_operations_stay_exact,
    #[ignore = "needs PostgreSQL's server"]
    operators::what_stands_above_an_aggregate_stays_exact,
    windows::sessions_and_windows_stay_exact,
}

/// Another database, which holds the events that were sent.
trait Reference {
    fn append(&mut self, stream: &Stream, events: &[Value]);

    /// Forgets the events that meet `condition`, and returns their number.
    fn erase(&mut self, stream: &Stream, condition: &str) -> usize;

    fn query(&self, sql: &str) -> RecordBatch;

    /// Runs a query, and keeps its answer as a table for later ones.
    fn materialize(&self, name: &str, sql: &str) -> RecordBatch;
}

/// A materialized view, and how to compute it without Dovetail.
///
/// `{n}` in its SQL stands for a small number, which changes when the view is replaced.
struct View {
    name: &'static str,
    sql: String,
    reference: String,
}

impl View {
    /// A view whose SQL the reference understands as it is.
    fn plain(name: &'static str, sql: &str) -> Self {
        Self::new(name, sql, sql)
    }

    /// In `reference`, each stream has a further column, `arrival`, that numbers its events.
    fn new(name: &'static str, sql: &str, reference: &str) -> Self {
        Self { name, sql: sql.into(), reference: reference.into() }
    }

    fn reads(&self, name: &str) -> bool {
        self.sql.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
    }
}

/// Plays random histories. A view must be listed after the views that it reads.
fn holds(engine: Engine, fixed_seed: u64, streams: &[Stream], views: &[View]) {
    play(engine, fixed_seed..fixed_seed + 1, || Box::new(InDataFusion::new(streams)), streams, views);
}

/// Likewise against Postgres, with three seeds in process and a fourth on Ballista.
fn holds_in_postgres(engine: Engine, first_seed: u64, streams: &[Stream], views: &[View]) {
    let usual = match engine {
        Engine::InProcess => first_seed..first_seed + 3,
        Engine::Ballista => first_seed + 3..first_seed + 4,
    };
    play(engine, usual, || Box::new(InPostgres::new(streams)), streams, views);
}

fn play(
    engine: Engine,
    usual: Range<u64>,
    reference: impl Fn() -> Box<dyn Reference>,
    streams: &[Stream],
    views: &[View],
) {
    let cluster = matches!(engine, Engine::Ballista).then(|| Cluster::start(2));
    for (number, seed) in seeds(usual).enumerate() {
        let launch = cluster.as_ref().map_or_else(Launch::serve, Cluster::server);
        History::new(launch, reference(), seed, streams, views).play();
        if number == 0 && cluster.is_none() {
            History::new(Launch::serve(), reference(), seed, streams, views).expiring().play();
        }
    }
}
