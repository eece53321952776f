//! Compiling joins of every kind from three operators: the inner join, the semi join and the as-of join.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::{DFSchema, NullEquality};
use datafusion::logical_expr::{self, Expr, ExprSchemable, JoinType, LogicalPlan, Operator, lit};
use itertools::Itertools;

use super::bounds::{Comparison, Ranges};
use super::input::{Arranged, column, null};
use super::order::options;
use super::{Compiler, Input, names, types};
use crate::Result;
use crate::meaning::compile;
use crate::operators::{AsOf, Condition, Join, SemiJoin, Side, Test};
use crate::plan::AsOfJoin;
use crate::state::Multiset;

const SIDES: [&str; 2] = ["left", "right"];

/// A join whose left side is the one that a semi or an anti join keeps.
struct Sides<'a> {
    plans: [&'a LogicalPlan; 2],
    keys: [Vec<Expr>; 2],
    filter: Option<&'a Expr>,
    nulls_match: bool,
}

impl<'a> Sides<'a> {
    fn of(join: &'a logical_expr::Join) -> Result<Self> {
        let mut keys = [Vec::new(), Vec::new()];
        for (left, right) in &join.on {
            keys[0].push(left.clone());
            keys[1].push(right.clone().cast_to(&left.get_type(join.left.schema())?, join.right.schema())?);
        }
        let mut plans = [&*join.left, &*join.right];
        if matches!(join.join_type, JoinType::RightSemi | JoinType::RightAnti) {
            plans.reverse();
            keys.reverse();
        }
        let filter = join.filter.as_ref().filter(|filter| **filter != lit(true));
        Ok(Self { plans, keys, filter, nulls_match: join.null_equality == NullEquality::NullEqualsNull })
    }

    fn schemas(&self) -> [&DFSchema; 2] {
        self.plans.map(|plan| plan.schema().as_ref())
    }
}

fn is_anti(kind: JoinType) -> Option<bool> {
    match kind {
        JoinType::LeftSemi | JoinType::RightSemi => Some(false),
        JoinType::LeftAnti | JoinType::RightAnti => Some(true),
        _ => None,
    }
}

/// The comparison of a semi or an anti join that has no other condition beside its keys.
pub(super) fn threshold(join: &logical_expr::Join) -> Option<Comparison> {
    let sides = is_anti(join.join_type).and(Sides::of(join).ok())?;
    Comparison::of(sides.filter?, sides.schemas())
}

impl Compiler<'_> {
    pub(super) fn join(&mut self, join: &logical_expr::Join) -> Result<Input> {
        let (sides, threshold) = (Sides::of(join)?, threshold(join));
        if let Some(is_anti) =
            is_anti(join.join_type).filter(|_| sides.filter.is_none() || threshold.is_some())
        {
            return self.semi_join(&sides, threshold, is_anti);
        }
        let ranges = Ranges::of(sides.filter, sides.schemas())?;
        let (left, right) = (self.side(&sides, &ranges, 0)?, self.side(&sides, &ranges, 1)?);
        let (parts, rows) = ([left.0, right.0], [left.1, right.1]);
        let pairs = self.pairs(&sides, &ranges, parts, &rows)?;
        let widths = rows.each_ref().map(|side| side.input.types.len());

        // The rows of one side that have a match, or that have none.
        let mut alone = |side: usize, is_anti: bool| -> Result<Input> {
            let (mut witnesses, mut key_columns, mut nulls_match) =
                (parts[1 - side], join.on.len(), sides.nulls_match);
            if sides.filter.is_some() {
                let own = pairs.clone().select(&(side * widths[0]..).take(widths[side]).collect_vec());
                let holds = format!("how many matches each row of the {} side has", SIDES[side]);
                witnesses =
                    self.multiset(&own, &[], holds, "one lookup for each row that gains or loses a match")?;
                (key_columns, nulls_match) = (widths[side], true);
            }
            let operator = SemiJoin {
                rows: parts[side],
                witnesses,
                key_columns,
                nulls_match,
                test: Test::Exists,
                is_anti,
            };
            let (types, retracts) = (rows[side].input.types.clone(), is_anti || pairs.retracts);
            Ok(self
                .operator(operator, &[parts[side], witnesses], types, retracts)
                .select(&rows[side].columns))
        };
        if let Some(is_anti) = is_anti(join.join_type) {
            return alone(0, is_anti);
        }
        let columns =
            rows[0].columns.iter().copied().chain(rows[1].columns.iter().map(|index| widths[0] + index));
        let mut all = pairs.clone().select(&columns.collect_vec());
        for (side, kept) in [JoinType::Left, JoinType::Right].into_iter().enumerate() {
            if join.join_type == kept || join.join_type == JoinType::Full {
                let mut padded: Vec<_> = types(sides.schemas()[1 - side]).iter().map(null).try_collect()?;
                let at = side * padded.len();
                padded.splice(at..at, (0..rows[side].columns.len()).map(column));
                let unmatched = alone(side, true)?.expand(vec![padded], all.types.clone());
                all = all.union(unmatched);
            }
        }
        Ok(all)
    }

    fn side(&mut self, sides: &Sides, ranges: &Ranges, side: usize) -> Result<(usize, Arranged)> {
        let leading = [&sides.keys[side][..], ranges.sorted_by[side].as_slice()].concat();
        let rows =
            self.input(sides.plans[side])?.arrange(sides.schemas()[side], &leading, &[], SIDES[side])?;
        let holds = format!("the {} side of a join, by ({})", SIDES[side], names::listed(&leading));
        let cost = match (sides.keys[side].is_empty(), ranges.sorted_by[1 - side].is_some()) {
            (true, false) => "each row that arrives or changes meets every row of the other side",
            (true, true) => "each row that arrives or changes meets the other side's rows within its bounds",
            (false, false) => "each row that arrives or changes meets the other side's rows of its key",
            (false, true) => {
                "each row that arrives or changes meets the other side's rows of its key, within its bounds"
            }
        };
        Ok((self.multiset(&rows.input, &[], holds, cost)?, rows))
    }

    /// The inner join, with all the columns that its sides keep.
    fn pairs(
        &mut self,
        sides: &Sides,
        ranges: &Ranges,
        parts: [usize; 2],
        rows: &[Arranged; 2],
    ) -> Result<Input> {
        let both = rows[0].schema.join(&rows[1].schema)?;
        let condition = |filter: &Expr| -> Result<Condition> {
            let columns: Vec<_> =
                filter.column_refs().into_iter().map(|name| both.index_of_column(name)).try_collect()?;
            let fields = columns.iter().map(|&index| both.qualified_field(index));
            let fields = fields.map(|(relation, field)| (relation.cloned(), field.clone())).collect();
            Ok(Condition {
                test: compile(filter, &DFSchema::new_with_metadata(fields, Default::default())?)?,
                columns,
            })
        };
        let side = |side: usize| -> Result<Side> {
            let bound = |end: usize| {
                ranges.bounds[side][end].as_ref().map(|bound| compile(bound, &rows[side].schema)).transpose()
            };
            Ok(Side { part: parts[side], bounds: [bound(0)?, bound(1)?] })
        };
        let operator = Join {
            sides: [side(0)?, side(1)?],
            key_columns: sides.keys[0].len(),
            nulls_match: sides.nulls_match,
            condition: sides.filter.map(condition).transpose()?,
        };
        Ok(self.operator(operator, &parts, types(&both), rows.iter().any(|side| side.input.retracts)))
    }

    fn semi_join(&mut self, sides: &Sides, threshold: Option<Comparison>, is_anti: bool) -> Result<Input> {
        let (mut leading, key_columns) = (sides.keys.clone(), sides.keys[0].len());
        let (mut order, mut test) = (vec![SortOptions::default(); key_columns], Test::Exists);
        if let Some(Comparison { values, op }) = threshold {
            leading.iter_mut().zip(values).for_each(|(leading, value)| leading.push(value));
            order.push(SortOptions {
                descending: matches!(op, Operator::Lt | Operator::LtEq),
                nulls_first: true,
            });
            test = if matches!(op, Operator::Lt | Operator::Gt) { Test::After } else { Test::AtOrAfter };
        }
        let kind = if is_anti { "an anti" } else { "a semi" };
        let rows = self.input(sides.plans[0])?.arrange(sides.schemas()[0], &leading[0], &[], "key")?;
        let holds = format!("the rows of {kind} join, by ({})", names::listed(&leading[0]));
        let kept = self.multiset(&rows.input, &order, holds, "one lookup for each key that changes")?;

        let witnesses = self.input(sides.plans[1])?.project(&leading[1], sides.schemas()[1])?;
        let witnesses = witnesses.without_nulls(key_columns..leading[1].len())?;
        let mut stored = Multiset::new(witnesses.types.clone(), &order)?;
        if !witnesses.retracts && test != Test::Exists {
            stored = stored.keeping_heads(key_columns, 1);
        }
        let cost = match test {
            Test::Exists => "a key that comes or goes restates its rows",
            _ => "restates the rows between the old and the new threshold",
        };
        let holds = format!("what {kind} join looks for: ({})", names::listed(&leading[1]));
        let sought = self.part(Arc::new(stored), &witnesses, holds, cost);
        let operator = SemiJoin {
            rows: kept,
            witnesses: sought,
            key_columns,
            nulls_match: sides.nulls_match,
            test,
            is_anti,
        };
        let retracts = is_anti || rows.input.retracts || witnesses.retracts;
        Ok(self.operator(operator, &[kept, sought], rows.input.types, retracts).select(&rows.columns))
    }

    pub(super) fn as_of(&mut self, join: &AsOfJoin) -> Result<Input> {
        let key_columns = join.keys.len();
        let mut order = vec![SortOptions::default(); key_columns];
        order.push(SortOptions { descending: join.looks_back(), nulls_first: false });
        let mut leading = <[Vec<Expr>; 2]>::from(join.keys.iter().chain([&join.times]).cloned().unzip());
        let left = self.input(&join.left)?.arrange(join.left.schema(), &leading[0], &[], "key")?;
        let holds = format!("the left side of an as-of join, by ({})", names::listed(&leading[0]));
        let left_part =
            self.multiset(&left.input, &order, holds, "one lookup for each row that arrives or changes")?;

        let holds = format!("the right side of an as-of join, by ({})", names::listed(&leading[1]));
        // Of right rows with one time, the last counts.
        leading[1].extend(join.ties.iter().map(|key| key.expr.clone()));
        order.extend(join.ties.iter().map(|key| !options(key)));
        let right = self.input(&join.right)?.arrange(join.right.schema(), &leading[1], &[], "key")?;
        let cost = "each row that arrives or changes restates the left rows up to the next right row";
        let right_part =
            self.multiset(&right.input.clone().without_nulls(0..=key_columns)?, &order, holds, cost)?;

        let is_strict = matches!(join.op, Operator::Lt | Operator::Gt);
        let operator =
            AsOf { left: left_part, right: right_part, key_columns, is_strict, is_outer: join.is_outer };
        let columns = left
            .columns
            .iter()
            .copied()
            .chain(right.columns.iter().map(|index| left.input.types.len() + index));
        let (columns, types) = (columns.collect_vec(), [left.input.types, right.input.types].concat());
        Ok(self.operator(operator, &[left_part, right_part], types, true).select(&columns))
    }
}
