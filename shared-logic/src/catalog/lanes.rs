//! Lanes: the sets of streams that must advance together.
//!
//! A live view stands at one position on all the streams that it reads, so it ties them together. Streams that
//! nothing ties may advance apart, since a position has an offset for each:
//!
//! ```text
//! revenue  = orders JOIN prices
//! cheapest = min over prices       ->   {orders, prices}, {clicks}
//! visits   = count over clicks
//! ```
//!
//! A stream that no live view reads is in no lane.

use std::collections::BTreeSet;

use super::{Catalog, Mode, StreamId, View, ViewId};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lane {
    pub streams: BTreeSet<StreamId>,
    /// The live views that read them.
    pub views: BTreeSet<ViewId>,
}

impl Lane {
    /// The lanes that hold for all of `catalogs` at once.
    pub fn all<'a>(catalogs: impl IntoIterator<Item = &'a Catalog>) -> Vec<Self> {
        let mut lanes: Vec<Self> = Vec::new();
        for catalog in catalogs {
            for view in catalog.materialized() {
                let streams = catalog.followed_by(view);
                if streams.is_empty() {
                    continue;
                }
                let mut lane = Self { streams: streams.clone(), views: [view.id].into() };
                for tied in lanes.extract_if(.., |other| !other.streams.is_disjoint(&streams)) {
                    lane.streams.extend(tied.streams);
                    lane.views.extend(tied.views);
                }
                lanes.push(lane);
            }
        }
        lanes
    }

    pub fn has(&self, stream: StreamId) -> bool {
        self.streams.contains(&stream)
    }
}

impl Catalog {
    /// The streams whose new events change a materialized view, also through the views that it reads. A view in
    /// batch mode has none.
    pub fn followed_by(&self, view: &View) -> BTreeSet<StreamId> {
        if view.mode == Some(Mode::Batch) { BTreeSet::new() } else { self.read_by(view) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Each view is its mode, the streams that it names, and the numbers of the views that it names.
    fn catalog(views: &[(Option<Mode>, &[u64], &[u64])]) -> Catalog {
        let views = views.iter().zip(0..).map(|(&(mode, streams, views), id)| {
            let view = View {
                id: ViewId(id),
                name: id.to_string(),
                query: String::new(),
                mode,
                streams: streams.iter().map(|&stream| (StreamId(stream), 1)).collect(),
                views: views.iter().map(u64::to_string).collect(),
                functions: Default::default(),
                sinks: Vec::new(),
                policies: Vec::new(),
                changelog: None,
                indexes: Vec::new(),
                reads_whole_views: false,
            };
            (view.name.clone(), Arc::new(view))
        });
        Catalog { views: views.collect(), ..Catalog::default() }
    }

    fn streams(lanes: Vec<Lane>) -> Vec<Vec<u64>> {
        lanes.iter().map(|lane| lane.streams.iter().map(|stream| stream.0).collect()).collect()
    }

    #[test]
    fn only_live_views_tie_streams_and_they_do_so_through_other_views() {
        let (live, batch) = (Some(Mode::Lambda), Some(Mode::Batch));
        let old = catalog(&[
            (live, &[1], &[]),
            (None, &[1, 2], &[]),
            (batch, &[3, 4], &[]),
            (batch, &[1, 5], &[]),
            (live, &[2], &[2]),
        ]);
        assert_eq!(streams(Lane::all([&old])), [vec![1], vec![2, 3, 4]]);
        let new = catalog(&[(Some(Mode::Kappa), &[1, 4], &[])]);
        assert_eq!(streams(Lane::all([&old, &new])), [[1, 2, 3, 4]]);
    }
}
