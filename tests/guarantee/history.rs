//! One random history, played on a server and on the reference side by side.

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use serde_json::{Value, json};

use super::dice::Dice;
use super::streams::Stream;
use super::{Reference, View};
use crate::harness::{Launch, NDJSON, Server, difference, ndjson, rows_of};

#[derive(Clone, Copy, Debug)]
enum Step {
    Send,
    Load,
    Erase,
    FullRun,
    IncrementalRun,
    Kill,
    Replace,
}

/// A deck rather than independent draws, so that every seed takes every kind of step.
const DECK: [(Step, usize); 7] = [
    (Step::Send, 13),
    (Step::Load, 1),
    (Step::Erase, 1),
    (Step::FullRun, 2),
    (Step::IncrementalRun, 3),
    (Step::Kill, 2),
    (Step::Replace, 2),
];

/// A view's life in one history.
struct Slot<'a> {
    view: &'a View,
    /// The step before which it is created.
    birth: usize,
    /// The present value of `{n}`.
    n: i64,
    /// Its rows, unless something that it reads has changed since they were computed.
    expected: Option<RecordBatch>,
}

impl Slot<'_> {
    fn fill(&self, sql: &str) -> String {
        sql.replace("{n}", &self.n.to_string())
    }
}

pub struct History<'a> {
    seed: u64,
    step: usize,
    /// What has happened so far, printed on failure.
    journal: Vec<String>,
    dice: Dice,
    server: Server,
    reference: Box<dyn Reference>,
    streams: &'a [Stream],
    slots: Vec<Slot<'a>>,
    /// Then every view is there from the start, and nothing is erased or replaced.
    expires: bool,
}

impl<'a> History<'a> {
    pub fn new(
        launch: Launch,
        reference: Box<dyn Reference>,
        seed: u64,
        streams: &'a [Stream],
        views: &'a [View],
    ) -> Self {
        let mut dice = Dice::new(seed);
        let mut slots: Vec<Slot> = Vec::new();
        for view in views {
            let wish = if dice.chance(0.7) { 0 } else { dice.index(12) };
            let read = slots.iter().filter(|slot| view.reads(slot.view.name));
            let birth = read.map(|slot| slot.birth).fold(wish, usize::max);
            slots.push(Slot { view, birth, n: 1, expected: None });
        }
        // Without a grace period, a file that is deleted while still needed fails the test.
        let server = launch.flag("--cleanup-grace", "0s").start();
        for stream in streams {
            server.define(&[&stream.definition()]);
        }
        Self { seed, step: 0, journal: Vec::new(), dice, server, reference, streams, slots, expires: false }
    }

    pub fn expiring(mut self) -> Self {
        for stream in self.streams {
            self.server.define(&[&format!("ALTER STREAM {} SET (retention = '1 second')", stream.name)]);
        }
        self.slots.iter_mut().for_each(|slot| slot.birth = 0);
        self.note("events expire".into());
        self.expires = true;
        self
    }

    pub fn play(mut self) {
        let mut steps: Vec<_> = DECK.iter().flat_map(|&(step, count)| vec![step; count]).collect();
        self.dice.shuffle(&mut steps);
        // Whatever the shuffle gave, end with events on top of a run, and then reconcile.
        steps.extend([Step::Send, Step::FullRun]);
        for (number, step) in steps.into_iter().enumerate() {
            self.step = number;
            for slot in 0..self.slots.len() {
                if self.slots[slot].birth == number {
                    self.define(slot);
                }
            }
            self.note(format!("{step:?}"));
            self.take(step);
            self.check();
        }
        for view in self.server.post("/v1/verify", json!({})).ok()["views"].as_array().unwrap() {
            assert_eq!((&view["differing_rows"], &view["error"]), (&json!(0), &Value::Null), "{view}");
        }
        let has_expired = |stream: &Stream| self.server.status("streams", stream.name)["expired_events"] != 0;
        assert_eq!(self.streams.iter().any(has_expired), self.expires);
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Send => {
                // Requests that do not wait may share a micro-batch with the last one.
                let earlier = self.dice.index(self.streams.len() + 2);
                let earlier: Vec<_> = (0..earlier).map(|_| self.send("durable")).collect();
                self.send("visible");
                // That says nothing about the streams of other lanes.
                earlier.iter().for_each(|position| self.reach(position));
            }
            Step::Load => {
                let (stream, events) = self.events();
                self.server.load(stream.name, &[NDJSON], events);
            }
            Step::Erase | Step::Replace if self.expires => drop(self.server.full_run()),
            Step::Erase => self.erase(),
            Step::FullRun => drop(self.server.full_run()),
            Step::IncrementalRun => drop(self.server.incremental_run()),
            Step::Kill => {
                let position = self.send("durable");
                self.server.restart();
                self.reach(&position);
            }
            Step::Replace => self.replace(),
        }
    }

    fn reach(&self, position: &Value) {
        self.server.post("/v1/sql", json!({"sql": "SELECT 1", "after": position})).ok();
    }

    fn note(&mut self, what: String) {
        self.journal.push(format!("step {}: {what}", self.step));
    }

    /// Draws a request's events, which the reference takes at once.
    fn events(&mut self) -> (&'a Stream, String) {
        let stream = self.dice.pick(self.streams);
        let most = *self.dice.pick(&[1, 3, 3, 8, 8, 30]);
        let mut events: Vec<Value> = Vec::new();
        for _ in 0..=self.dice.index(most) {
            let repeat = events.last().filter(|_| self.dice.chance(0.1)).cloned();
            events.push(repeat.unwrap_or_else(|| (stream.event)(&mut self.dice)));
        }
        self.note(format!("  {} events for {}", events.len(), stream.name));
        self.reference.append(stream, &events);
        self.outdate(stream.name);
        (stream, ndjson(&events))
    }

    fn send(&mut self, wait: &str) -> Value {
        let (stream, events) = self.events();
        self.server.upload(&format!("{}/events?wait={wait}", stream.name), &[NDJSON], events).ok()["position"]
            .take()
    }

    fn erase(&mut self) {
        let stream = self.dice.pick(self.streams);
        let condition = self.dice.pick(stream.erasures);
        let statement = format!("DELETE FROM {} WHERE {condition}", stream.name);
        self.note(format!("  {statement}"));
        let count = self.reference.erase(stream, condition);
        self.outdate(stream.name);
        self.server.assert(&statement, json!([[count]]));
    }

    fn replace(&mut self) {
        let can_change = |slot: &Slot| slot.birth <= self.step && slot.view.sql.contains("{n}");
        let slots: Vec<_> = (0..self.slots.len()).filter(|&slot| can_change(&self.slots[slot])).collect();
        if !slots.is_empty() {
            let slot = *self.dice.pick(&slots);
            self.slots[slot].n += 1;
            self.define(slot);
        }
    }

    fn define(&mut self, slot: usize) {
        let mode = if self.dice.chance(0.25) { "kappa" } else { "lambda" };
        let Slot { view, n, .. } = self.slots[slot];
        let sql = self.slots[slot].fill(&view.sql);
        self.note(format!("view {} in {mode} mode, with n = {n}", view.name));
        let name = view.name;
        self.server.define(&[&format!(
            "CREATE OR REPLACE MATERIALIZED VIEW {name} WITH (mode = '{mode}') AS {sql}"
        )]);
        self.outdate(name);
    }

    /// Forgets the expected rows of everything that is or reads `name`.
    fn outdate(&mut self, name: &'static str) {
        let mut changed = vec![name];
        for slot in &mut self.slots {
            if changed.iter().any(|name| slot.view.name == *name || slot.view.reads(name)) {
                slot.expected = None;
                changed.push(slot.view.name);
            }
        }
    }

    fn check(&mut self) {
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            if slot.birth > self.step {
                continue;
            }
            let (name, sql, reference) =
                (slot.view.name, slot.fill(&slot.view.sql), slot.fill(&slot.view.reference));
            let expected =
                slot.expected.get_or_insert_with(|| self.reference.materialize(name, &reference)).clone();
            self.compare(name, &format!("SELECT * FROM {name}"), &expected);
            if self.dice.chance(0.3) {
                let query = format!("SELECT * FROM {name} WHERE {}", filter(&mut self.dice, &expected));
                self.compare(name, &query, &self.reference.query(&query));
            }
            if self.dice.chance(0.1) && !self.expires {
                self.compare(name, &sql, &expected);
            }
        }
    }

    fn compare(&self, view: &str, sql: &str, expected: &RecordBatch) {
        let served = self.server.post("/v1/sql", json!({"sql": sql, "routing": false})).rows();
        if let Some(difference) = difference(&served, &rows_of(std::slice::from_ref(expected))) {
            panic!("seed {}, step {}, view {view}: {sql}\n{difference}", self.seed, self.step);
        }
    }
}

impl Drop for History<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}\nReplay with DOVETAIL_TEST_SEEDS={}", self.journal.join("\n"), self.seed);
        }
    }
}

/// One or two conditions on a view. They favour its leading columns, which are its keys.
fn filter(dice: &mut Dice, rows: &RecordBatch) -> String {
    let schema = rows.schema();
    let exact = |kind: &DataType| !kind.is_floating() && !kind.is_nested() && !kind.is_decimal();
    let columns: Vec<_> = (0..rows.num_columns()).filter(|&c| exact(schema.field(c).data_type())).collect();
    let mut conditions = Vec::new();
    for place in 0..=dice.index(2).min(columns.len() - 1) {
        let column = if dice.chance(0.75) { columns[place] } else { *dice.pick(&columns) };
        let values = rows_of(&[rows.project(&[column]).unwrap()]).concat();
        conditions.push(condition(dice, schema.field(column).name(), &values));
    }
    conditions.join(if dice.chance(0.8) { " AND " } else { " OR " })
}

fn condition(dice: &mut Dice, column: &str, values: &[Value]) -> String {
    let literal =
        |value: &Value| value.as_str().map_or_else(|| value.to_string(), |text| format!("'{text}'"));
    let literals: Vec<_> = values.iter().filter(|value| !value.is_null()).map(literal).collect();
    if literals.is_empty() {
        return format!("{column} IS NULL");
    }
    let (a, b) = (dice.pick(&literals), dice.pick(&literals));
    match dice.index(9) {
        0 | 1 => format!("{column} = {a}"),
        2 | 3 => format!("{column} {} {a}", dice.pick(&["<", "<=", ">", ">=", "<>"])),
        4 => format!("{column} BETWEEN {a} AND {b}"),
        5 => format!("{column} IN ({a}, {b})"),
        6 => format!("{column} IN ({a}, {b}, {}, {a}, NULL)", dice.pick(&literals)),
        7 => format!("{column} IS NULL"),
        _ => format!("{column} IS NOT NULL"),
    }
}
