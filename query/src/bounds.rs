//! The values of one column that filters let through.

use std::ops::RangeInclusive;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

/// Inclusive bounds. They may be wider than the filters, which are applied as well.
#[derive(Clone, Default)]
pub struct Bounds {
    pub low: Option<ScalarValue>,
    pub high: Option<ScalarValue>,
}

impl Bounds {
    /// The optimizer has moved casts off the column, so only comparisons with constants need be read.
    pub fn of(column: &arrow::datatypes::Field, filters: &[Expr]) -> Self {
        filters.iter().map(|filter| Self::of_one(column, filter)).fold(Self::default(), Self::and)
    }

    pub fn is_fixed(&self) -> bool {
        self.low.is_some() && self.low == self.high
    }

    /// Whether every value of `column` within these bounds meets `filter`, which is one of those that gave them.
    pub fn settle(&self, column: &arrow::datatypes::Field, filter: &Expr) -> bool {
        let own = Self::of_one(column, filter);
        let is_met = match filter {
            Expr::BinaryExpr(BinaryExpr { op: Operator::Eq, .. }) => self.is_fixed() && own.is_fixed(),
            // NULL sorts first, so only a lower bound keeps it out.
            Expr::BinaryExpr(BinaryExpr { op: Operator::GtEq | Operator::LtEq, .. }) => {
                self.low.is_some() && (own.low.is_some() || own.high.is_some())
            }
            _ => false,
        };
        is_met && !column.data_type().is_nested()
    }

    fn of_one(column: &arrow::datatypes::Field, filter: &Expr) -> Self {
        let is_column = |expr: &Expr| expr.try_as_col().is_some_and(|named| named.name() == column.name());
        // Floats are left out: NaN and the two zeros compare one way in filters and another in keys.
        let usable = |value: &&ScalarValue| {
            !value.is_null() && value.data_type() == *column.data_type() && !column.data_type().is_floating()
        };
        let compared = |op: Option<Operator>, value: &Expr| {
            let value = value.as_literal().filter(usable).cloned();
            match op {
                Some(Operator::Eq) => Self { low: value.clone(), high: value },
                Some(Operator::Gt | Operator::GtEq) => Self { low: value, high: None },
                Some(Operator::Lt | Operator::LtEq) => Self { low: None, high: value },
                _ => Self::default(),
            }
        };
        match filter {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
                Operator::And => Self::of_one(column, left).and(Self::of_one(column, right)),
                Operator::Or => Self::of_one(column, left).or(Self::of_one(column, right)),
                _ if is_column(left) => compared(Some(*op), right),
                _ if is_column(right) => compared(op.swap(), left),
                _ => Self::default(),
            },
            Expr::InList(list) if !list.negated && is_column(&list.expr) => list
                .list
                .iter()
                .map(|value| compared(Some(Operator::Eq), value))
                .reduce(Self::or)
                .unwrap_or_default(),
            _ => Self::default(),
        }
    }

    fn and(self, other: Self) -> Self {
        Self {
            low: self.low.into_iter().chain(other.low).reduce(greater),
            high: self.high.into_iter().chain(other.high).reduce(lesser),
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            low: self.low.zip(other.low).map(|(a, b)| lesser(a, b)),
            high: self.high.zip(other.high).map(|(a, b)| greater(a, b)),
        }
    }
}

/// The stretches of a timestamp column that filters let through, in microseconds. They may be wider too.
pub struct Times(Vec<RangeInclusive<i64>>);

impl Times {
    /// More stretches than this are taken as one, since `AND` multiplies their number.
    const MAX_STRETCHES: usize = 32;

    pub fn all() -> Self {
        Self(vec![i64::MIN..=i64::MAX])
    }

    pub fn of(column: &arrow::datatypes::Field, filters: &[Expr]) -> Self {
        filters.iter().map(|filter| Self::of_one(column, filter)).fold(Self::all(), Self::and)
    }

    fn of_one(column: &arrow::datatypes::Field, filter: &Expr) -> Self {
        match filter {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
                Self::of_one(column, left).and(Self::of_one(column, right))
            }
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
                Self([Self::of_one(column, left).0, Self::of_one(column, right).0].concat()).limited()
            }
            _ => {
                let micros = |bound, open| match bound {
                    Some(ScalarValue::TimestampMicrosecond(Some(micros), _)) => micros,
                    _ => open,
                };
                let bounds = Bounds::of_one(column, filter);
                Self(vec![micros(bounds.low, i64::MIN)..=micros(bounds.high, i64::MAX)])
            }
        }
    }

    fn and(self, other: Self) -> Self {
        let shared = itertools::iproduct!(&self.0, &other.0).map(|(a, b)| shared(a, b));
        Self(shared.filter(|stretch| !stretch.is_empty()).collect()).limited()
    }

    fn limited(self) -> Self {
        if self.0.len() > Self::MAX_STRETCHES { Self(vec![self.span()]) } else { self }
    }

    /// From the first time to the last.
    pub fn span(&self) -> RangeInclusive<i64> {
        let first = self.0.iter().map(|stretch| *stretch.start()).min();
        let last = self.0.iter().map(|stretch| *stretch.end()).max();
        first.unwrap_or(i64::MAX)..=last.unwrap_or(i64::MIN)
    }

    pub fn meet(&self, held: &RangeInclusive<i64>) -> bool {
        self.0.iter().any(|stretch| !shared(stretch, held).is_empty())
    }
}

fn shared(a: &RangeInclusive<i64>, b: &RangeInclusive<i64>) -> RangeInclusive<i64> {
    *a.start().max(b.start())..=*a.end().min(b.end())
}

fn lesser(a: ScalarValue, b: ScalarValue) -> ScalarValue {
    if b < a { b } else { a }
}

fn greater(a: ScalarValue, b: ScalarValue) -> ScalarValue {
    if b > a { b } else { a }
}
