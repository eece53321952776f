//! Which entries merge with which.

use arrow::array::UInt32Array;

use crate::state::Sorted;

/// An entry adds to the older entries of its key.
pub(super) const MERGE: i8 = 0;
/// An entry stands in place of the older entries of its key.
pub(super) const REPLACE: i8 = 1;
/// A tombstone: an entry that removes the older entries of its key, and has no state itself.
pub(super) const DELETE: i8 = 2;

/// The first and last event time of an entry. Events without a time form one session of their own.
pub(super) type Span = Option<(i64, i64)>;

/// The groups that a set of entries merges into, in key order.
#[derive(Default)]
pub(super) struct Grouping {
    /// For each entry, its group, or `None` if it is superseded or a tombstone.
    pub group_of: Vec<Option<u32>>,
    /// For each group, one of its entries.
    pub leaders: Vec<u32>,
    /// For each group, whether it merges with or replaces what came before all these entries.
    pub effects: Vec<i8>,
    /// For each group, its session. Empty without sessions.
    pub spans: Vec<Span>,
    /// The tombstones of the keys that have no group left.
    pub tombstones: Vec<u32>,
}

impl Grouping {
    /// `sessions` holds the gap and each entry's span.
    pub fn new(sorted: &Sorted, effects: &[i8], sessions: Option<(i64, &[Span])>) -> Self {
        let mut grouping = Self { group_of: vec![None; effects.len()], ..Self::default() };
        let mut by_start = Vec::new();
        for rows in sorted.groups() {
            let (live, effect) = match rows.iter().rposition(|&row| effects[row as usize] != MERGE) {
                None => (rows, MERGE),
                Some(last) if effects[rows[last] as usize] == REPLACE => (&rows[last..], REPLACE),
                Some(last) => (&rows[last + 1..], REPLACE),
            };
            match (live.first(), sessions) {
                (None, _) => grouping.tombstones.extend(rows.last()),
                (Some(&leader), None) => {
                    grouping.open(leader, effect);
                    live.iter().for_each(|&row| grouping.join(row));
                }
                (Some(_), Some((gap, spans))) => {
                    by_start.clear();
                    by_start.extend(live.iter().map(|&row| (spans[row as usize], row)));
                    by_start.sort_unstable();
                    grouping.sweep(&by_start, gap, effect);
                }
            }
        }
        grouping
    }

    fn open(&mut self, leader: u32, effect: i8) {
        self.leaders.push(leader);
        self.effects.push(effect);
    }

    fn join(&mut self, row: u32) {
        self.group_of[row as usize] = Some(self.leaders.len() as u32 - 1);
    }

    /// Joins the spans of one key that are at most `gap` apart. Only the key's first session replaces, since
    /// a second replacement would remove the first.
    fn sweep(&mut self, by_start: &[(Span, u32)], gap: i64, effect: i8) {
        for (place, &(span, row)) in by_start.iter().enumerate() {
            match (self.spans.last_mut().filter(|_| place > 0), span) {
                (Some(None), None) => {}
                (Some(Some((_, last))), Some((start, end))) if start.saturating_sub(*last) <= gap => {
                    *last = end.max(*last);
                }
                _ => {
                    self.open(row, if place == 0 { effect } else { MERGE });
                    self.spans.push(span);
                }
            }
            self.join(row);
        }
    }

    /// The entries that count, unless all do, and the group of each.
    pub fn live(&self) -> (Option<UInt32Array>, Vec<usize>) {
        let groups: Vec<usize> = self.group_of.iter().flatten().map(|&group| group as usize).collect();
        let rows = (0..).zip(&self.group_of).filter_map(|(row, group)| group.map(|_| row));
        ((groups.len() < self.group_of.len()).then(|| UInt32Array::from_iter_values(rows)), groups)
    }
}
