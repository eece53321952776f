//! Ways of cutting time into buckets, and which of them nest. Times are microseconds since 1970, in UTC.

use std::ops::Range;

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime};

pub(super) const SECOND: i64 = 1_000_000;
pub(super) const DAY: i64 = 86_400 * SECOND;
/// The ends of this range stand for no bound.
pub(super) const ALWAYS: Range<i64> = i64::MIN..i64::MAX;

/// Buckets of a positive `width`, one of which starts at `origin`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Grid {
    Fixed {
        width: i64,
        origin: i64,
    },
    /// In calendar months since January 1970.
    Months {
        width: i64,
        origin: i64,
    },
}

impl Grid {
    pub const fn every(width: i64) -> Self {
        Self::Fixed { width, origin: 0 }
    }

    /// Buckets of `width` months, if `origin` is the start of a month.
    pub fn months(width: i64, origin: i64) -> Option<Self> {
        let month = month_of(origin)?;
        (month_start(month)? == origin).then_some(Self::Months { width, origin: month })
    }

    /// Whether each of these buckets lies within one of `coarser`.
    pub fn nests_in(self, coarser: Self) -> bool {
        match (self, coarser) {
            (Self::Fixed { width, origin }, Self::Fixed { width: wider, origin: other })
            | (Self::Months { width, origin }, Self::Months { width: wider, origin: other }) => {
                wider % width == 0 && origin.rem_euclid(width) == other.rem_euclid(width)
            }
            (Self::Fixed { .. }, Self::Months { .. }) => self.nests_in(Self::every(DAY)),
            (Self::Months { .. }, Self::Fixed { .. }) => false,
        }
    }

    /// About how long a bucket is.
    pub fn length(self) -> i64 {
        match self {
            Self::Fixed { width, .. } => width,
            Self::Months { width, .. } => width.saturating_mul(30 * DAY),
        }
    }

    pub fn starts_at(self, time: i64) -> bool {
        self.start(time, 0) == Some(time)
    }

    /// The stretch of the buckets that lie wholly within `range`, if there are any.
    pub fn within(self, range: &Range<i64>) -> Option<Range<i64>> {
        let start = if range.start == ALWAYS.start { range.start } else { self.start(range.start - 1, 1)? };
        let end = if range.end == ALWAYS.end { range.end } else { self.start(range.end, 0)? };
        (start < end).then_some(start..end)
    }

    /// The start of the bucket that is `later` buckets after that of `time`.
    fn start(self, time: i64, later: i64) -> Option<i64> {
        let step = |at: i64, width: i64, origin: i64| {
            at.checked_sub(at.checked_sub(origin)?.rem_euclid(width))?.checked_add(later * width)
        };
        match self {
            Self::Fixed { width, origin } => step(time, width, origin),
            Self::Months { width, origin } => month_start(step(month_of(time)?, width, origin)?),
        }
    }
}

pub(super) fn overlap(a: &Range<i64>, b: &Range<i64>) -> Range<i64> {
    a.start.max(b.start)..a.end.min(b.end)
}

fn month_of(time: i64) -> Option<i64> {
    let date = DateTime::from_timestamp_micros(time)?;
    Some(i64::from(date.year() - 1970) * 12 + i64::from(date.month0()))
}

fn month_start(month: i64) -> Option<i64> {
    let year = i32::try_from(1970 + month.div_euclid(12)).ok()?;
    let date = NaiveDate::from_ymd_opt(year, month.rem_euclid(12) as u32 + 1, 1)?;
    Some(date.and_time(NaiveTime::MIN).and_utc().timestamp_micros())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3600 * SECOND;

    #[test]
    fn a_grid_nests_exactly_if_it_has_every_boundary_of_the_other() {
        let mut grids = [1, 2, 5, 6, 24, 48].map(|hours| Grid::every(hours * HOUR)).to_vec();
        grids.extend(
            [(2, 1), (24, -6), (168, 96)]
                .map(|(width, origin)| Grid::Fixed { width: width * HOUR, origin: origin * HOUR }),
        );
        grids.extend([(1, 0), (3, 0), (3, 1), (12, 3)].map(|(width, origin)| Grid::Months { width, origin }));
        for (&fine, &coarse) in itertools::iproduct!(&grids, &grids) {
            let mut boundaries = (-20_000..20_000).map(|hour| hour * HOUR).filter(|&at| coarse.starts_at(at));
            assert_eq!(fine.nests_in(coarse), boundaries.all(|at| fine.starts_at(at)), "{fine:?} {coarse:?}");
        }
    }

    #[test]
    fn only_whole_buckets_lie_within_a_range() {
        let hours = Grid::every(HOUR);
        assert_eq!(hours.within(&(-HOUR..HOUR)), Some(-HOUR..HOUR));
        assert_eq!(hours.within(&(1 - HOUR..2 * HOUR - 1)), Some(0..HOUR));
        assert_eq!(hours.within(&(1..2 * HOUR - 1)), None);
        assert_eq!(hours.within(&(i64::MIN..1)), Some(i64::MIN..0));
        assert_eq!(hours.within(&(i64::MAX - 1..i64::MAX)), None);
        let months = Grid::Months { width: 1, origin: 0 };
        assert_eq!(months.within(&(-40 * DAY..60 * DAY)), Some(-31 * DAY..59 * DAY));
    }
}
