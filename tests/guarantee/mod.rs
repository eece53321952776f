//! The guarantee as a seeded property: whatever has happened, each view equals its SQL over all events.
//!
//! A history is a shuffled deck of sends, loads, erasures, runs, kills and view changes. After each
//! step every view is compared with a recomputation by stock DataFusion over the events sent.
//!
//! `DOVETAIL_TEST_SEEDS=100..200` runs those seeds in place of the fixed one, and `=137` replays one.

mod aggregates;
mod dice;
mod history;
mod joins;
mod keyed;
mod layered;
mod reference;
mod routing;
mod streams;
mod windows;

use history::History;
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
    ($($module:ident::$family:ident,)*) => {
        $(#[test]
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
    windows::sessions_and_windows_stay_exact,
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
    /// A view whose SQL stock DataFusion understands as it is.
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
    let cluster = matches!(engine, Engine::Ballista).then(|| Cluster::start(2));
    for seed in seeds(fixed_seed..fixed_seed + 1) {
        let launch = cluster.as_ref().map_or_else(Launch::serve, Cluster::server);
        History::new(launch, seed, streams, views).play();
    }
}
