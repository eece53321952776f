//! What clients have asked for and been told, and so what queries may show. It shares no logic with Dovetail.

use std::collections::{BTreeMap, BTreeSet};

use dovetail_serving_layer::ReplyPosition;
use itertools::Itertools;
use serde_json::{Value, json};

pub const STREAMS: [&str; 2] = ["sales", "returns"];
pub const VIEWS: [&str; 2] = ["first_view", "second_view"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Event {
    pub id: i64,
    pub item: i64,
    pub units: i64,
}

impl Event {
    pub const OLD_UNITS: i64 = 8;

    /// Whether it is dated so long ago that a retention removes it.
    pub fn is_old(&self) -> bool {
        self.units == Self::OLD_UNITS
    }
}

pub type Row = Vec<Value>;

pub struct Definition {
    pub mode: &'static str,
    pub query: &'static str,
    rows: fn(&[Vec<Event>; 2]) -> Vec<Row>,
}

pub static DEFINITIONS: [Definition; 9] = [
    Definition {
        mode: "lambda",
        query: "SELECT item, sum(units) AS units FROM sales GROUP BY item",
        rows: |[sales, _]| {
            let groups = sales.iter().map(|sale| (sale.item, sale.units)).into_grouping_map().sum();
            groups.into_iter().map(|(item, units)| vec![json!(item), json!(units)]).collect()
        },
    },
    Definition {
        mode: "kappa",
        query: "SELECT item, count(*) AS events FROM sales GROUP BY item",
        rows: |[sales, _]| {
            let counts = sales.iter().counts_by(|sale| sale.item);
            counts.into_iter().map(|(item, events)| vec![json!(item), json!(events)]).collect()
        },
    },
    Definition {
        mode: "lambda",
        query: "SELECT units FROM sales",
        rows: |[sales, _]| sales.iter().map(|sale| vec![json!(sale.units)]).collect(),
    },
    Definition {
        mode: "lambda",
        query: "SELECT id, item FROM returns",
        rows: |[_, returns]| returns.iter().map(|event| vec![json!(event.id), json!(event.item)]).collect(),
    },
    Definition {
        mode: "lambda",
        query: "SELECT s.id, r.id AS back FROM sales s LEFT JOIN returns r ON r.item = s.item AND r.units <> s.units",
        rows: |[sales, returns]| {
            let pairs = |sale: &Event| {
                let matches =
                    returns.iter().filter(|back| back.item == sale.item && back.units != sale.units);
                matches
                    .map(|back| json!(back.id))
                    .pad_using(1, |_| Value::Null)
                    .map(|back| vec![json!(sale.id), back])
                    .collect_vec()
            };
            sales.iter().flat_map(pairs).collect()
        },
    },
    Definition {
        mode: "kappa",
        query: "SELECT item, count(DISTINCT units) AS sizes FROM sales GROUP BY item ORDER BY 2 DESC, 1 LIMIT 2",
        rows: |[sales, _]| {
            let sizes = sales.iter().map(|sale| (sale.item, sale.units)).unique().counts_by(|(item, _)| item);
            let best =
                sizes.into_iter().sorted_by_key(|&(item, sizes)| (std::cmp::Reverse(sizes), item)).take(2);
            best.map(|(item, sizes)| vec![json!(item), json!(sizes)]).collect()
        },
    },
    Definition {
        mode: "lambda",
        query: "SELECT id, lag(id) OVER (PARTITION BY item ORDER BY id) AS before FROM sales",
        rows: |[sales, _]| {
            sales.iter().map(|sale| vec![json!(sale.id), json!(last_before(sales, sale))]).collect()
        },
    },
    Definition {
        mode: "kappa",
        query: "SELECT r.id, s.id AS sale FROM returns r ASOF LEFT JOIN sales s ON s.item = r.item AND s.id < r.id",
        rows: |[sales, returns]| {
            returns.iter().map(|back| vec![json!(back.id), json!(last_before(sales, back))]).collect()
        },
    },
    Definition {
        mode: "lambda",
        query: "SELECT id FROM sales WHERE id > (SELECT coalesce(max(id), -1) FROM returns)",
        rows: |[sales, returns]| {
            let is_later = |sale: &&Event| returns.iter().all(|back| back.id < sale.id);
            sales.iter().filter(is_later).map(|sale| vec![json!(sale.id)]).collect()
        },
    },
];

/// The highest id below that of `event`, among the sales of its item.
fn last_before(sales: &[Event], event: &Event) -> Option<i64> {
    sales.iter().filter(|sale| sale.item == event.item && sale.id < event.id).map(|sale| sale.id).max()
}

/// Streams, views and definitions are named by their places in the lists above.
#[derive(Clone, Debug)]
pub enum Effect {
    Ingest {
        stream: usize,
        events: Vec<Event>,
    },
    Load {
        stream: usize,
        events: Vec<Event>,
    },
    Erase {
        stream: usize,
        ids: Vec<i64>,
    },
    /// No definition drops the view.
    Define {
        view: usize,
        definition: Option<usize>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    /// There is no reply yet. The change may show, but only whole.
    Open,
    /// The reply was lost, or said that the outcome is unknown, in the process of this number.
    Doubtful(usize),
    /// It shows from exactly this position on.
    Promised(ReplyPosition),
    /// A query has shown it, so every later one must.
    Shown,
    /// It must never show.
    Void,
}

#[derive(Debug)]
pub struct Change {
    pub effect: Effect,
    pub fate: Fate,
}

/// What queries say, at one position.
pub struct Answers {
    pub position: ReplyPosition,
    /// Each stream's offset in that position.
    pub offsets: [u64; 2],
    pub events: [Vec<Event>; 2],
    /// Each view's definition and rows, if it exists.
    pub views: [Option<(usize, Vec<Row>)>; 2],
}

#[derive(Default)]
pub struct Model {
    pub changes: Vec<Change>,
    /// The sum of the changes that have been shown.
    events: [BTreeMap<i64, Event>; 2],
    offsets: [u64; 2],
    pub views: [Option<usize>; 2],
    /// Whether the streams have a retention. From then on, no view changes and no old event is erased.
    pub has_retention: bool,
    /// The events that have left their stream for their age. Views go on counting them.
    expired: BTreeSet<i64>,
}

impl Model {
    /// The changes that may yet show.
    fn unsettled(&self) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(|change| !matches!(change.fate, Fate::Shown | Fate::Void))
    }

    pub fn is_changing(&self, wanted: usize) -> bool {
        self.unsettled().any(|change| matches!(change.effect, Effect::Define { view, .. } if view == wanted))
    }

    /// The events of a stream that have been shown, and that no erasure is after.
    pub fn erasable(&self, stream: usize) -> Vec<i64> {
        let is_doomed = |id: &i64| {
            self.unsettled()
                .any(|change| matches!(&change.effect, Effect::Erase { ids, .. } if ids.contains(id)))
        };
        let lasting = self.events[stream].values().filter(|event| !(self.has_retention && event.is_old()));
        lasting.map(|event| event.id).filter(|id| !is_doomed(id)).collect()
    }

    /// Checks the guarantee, and notes which changes have now been shown.
    pub fn check(&mut self, answers: &Answers) {
        let holds = |stream: usize, id: i64| answers.events[stream].iter().any(|event| event.id == id);
        for change in self.changes.iter_mut().filter(|change| change.fate != Fate::Shown) {
            // One sign is enough: if the rest is missing, the comparison below fails.
            let shows = match &change.effect {
                _ if change.fate == Fate::Void => false,
                Effect::Ingest { stream, events } | Effect::Load { stream, events } => {
                    holds(*stream, events[0].id)
                }
                Effect::Erase { stream, ids } => !holds(*stream, ids[0]),
                Effect::Define { view, definition } => {
                    answers.views[*view].as_ref().map(|(found, _)| *found) == *definition
                }
            };
            if let Fate::Promised(from) = &change.fate {
                let at = &answers.position;
                let is_due = at.manifest >= from.manifest && at.position.covers(&from.position);
                assert_eq!(shows, is_due, "whether {change:?} shows at {at}");
            }
            if shows {
                change.fate = Fate::Shown;
                match &change.effect {
                    Effect::Ingest { stream, events } | Effect::Load { stream, events } => {
                        self.events[*stream].extend(events.iter().map(|event| (event.id, event.clone())));
                    }
                    Effect::Erase { stream, ids } => self.events[*stream].retain(|id, _| !ids.contains(id)),
                    Effect::Define { view, definition } => self.views[*view] = *definition,
                }
                if let Effect::Ingest { stream, events } = &change.effect {
                    self.offsets[*stream] += events.len() as u64;
                }
            }
        }

        let events = self.events.each_ref().map(|events| events.values().cloned().collect_vec());
        let is_gone = |&(stream, event): &(usize, &Event)| event.is_old() && !holds(stream, event.id);
        let all =
            events.iter().enumerate().flat_map(|(stream, events)| events.iter().map(move |it| (stream, it)));
        self.expired.extend(all.filter(|_| self.has_retention).filter(is_gone).map(|(_, event)| event.id));
        let mut retained = events.clone();
        retained.iter_mut().for_each(|events| events.retain(|event| !self.expired.contains(&event.id)));
        assert_eq!(answers.events, retained, "the events that queries show, and those that they should");
        assert_eq!(answers.offsets, self.offsets, "the position, and the number of events logged");
        let sorted = |rows: &[Row]| rows.iter().map(|row| json!(row).to_string()).sorted().collect_vec();
        for ((name, served), definition) in VIEWS.iter().zip(&answers.views).zip(self.views) {
            let served = served.as_ref().map(|(definition, rows)| (*definition, sorted(rows)));
            let expected = definition.map(|number| (number, sorted(&(DEFINITIONS[number].rows)(&events))));
            assert_eq!(served, expected, "the definition and rows of {name}");
        }
    }

    /// For when a full run has landed since the last event.
    pub fn check_expired(&self) {
        let mut old = self.events.iter().flat_map(BTreeMap::values).filter(|event| event.is_old());
        assert!(old.all(|event| self.expired.contains(&event.id)), "an old event is still in its stream");
    }

    /// For when the speed layer has caught up.
    pub fn check_promises_kept(&self) {
        let lost = self.unsettled().filter(|change| matches!(change.fate, Fate::Promised(_))).collect_vec();
        assert!(lost.is_empty(), "acknowledged, and lost: {lost:?}");
    }
}
