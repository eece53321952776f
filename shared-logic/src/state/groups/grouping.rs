//! Which entries merge with which.

use crate::state::Sorted;

/// The first and last event time of an entry. Events without a time form one session of their own.
pub(super) type Span = Option<(i64, i64)>;

/// The groups that a set of entries merges into, in key order.
#[derive(Default)]
pub(super) struct Grouping {
    /// For each entry, its group.
    pub group_of: Vec<usize>,
    /// For each group, one of its entries.
    pub leaders: Vec<u32>,
    /// For each group, its session. Empty without sessions.
    pub spans: Vec<Span>,
}

impl Grouping {
    /// `sessions` holds the gap and each entry's span.
    pub fn new(sorted: &Sorted, sessions: Option<(i64, &[Span])>) -> Self {
        let mut grouping = Self { group_of: vec![0; sorted.rows.len()], ..Self::default() };
        let mut by_start = Vec::new();
        for rows in sorted.groups() {
            if let Some((gap, spans)) = sessions {
                by_start.clear();
                by_start.extend(rows.iter().map(|&row| (spans[row as usize], row)));
                by_start.sort_unstable();
                grouping.sweep(&by_start, gap);
            } else {
                grouping.leaders.push(rows[0]);
                rows.iter().for_each(|&row| grouping.join(row));
            }
        }
        grouping
    }

    fn join(&mut self, row: u32) {
        self.group_of[row as usize] = self.leaders.len() - 1;
    }

    /// Joins the spans of one key that are at most `gap` apart.
    fn sweep(&mut self, by_start: &[(Span, u32)], gap: i64) {
        for (index, &(span, row)) in by_start.iter().enumerate() {
            match (self.spans.last_mut().filter(|_| index > 0), span) {
                (Some(None), None) => {}
                (Some(Some((_, last))), Some((start, end))) if start.saturating_sub(*last) <= gap => {
                    *last = end.max(*last);
                }
                _ => {
                    self.leaders.push(row);
                    self.spans.push(span);
                }
            }
            self.join(row);
        }
    }

    /// For each group, the sum of its entries' `counts`.
    pub fn totals(&self, counts: &[i64]) -> Vec<i64> {
        let mut totals = vec![0; self.leaders.len()];
        self.group_of.iter().zip(counts).for_each(|(&group, count)| totals[group] += count);
        totals
    }
}
