//! Compiling a join of row-wise plans, or refusing it.

use std::sync::Arc;

use datafusion::common::NullEquality;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{self, Expr, ExprSchemable, JoinType, LogicalPlan};
use itertools::Itertools;

use super::bounds::{TimeBound, is_time};
use super::input::Input;
use super::{Compiler, types};
use crate::sql::{Source, Table};
use crate::state::nullable_schema;
use crate::view::feed::Origin;
use crate::view::join::Join;
use crate::view::update::Derived;
use crate::{Error, Result};

const BATCH_MODE: &str = "or create the view WITH (mode = 'batch'), which allows any join";

impl Compiler {
    pub(super) fn join(&mut self, join: &logical_expr::Join) -> Result<Input> {
        let (mut sides, mut keys) =
            ([&join.left, &join.right], <[Vec<Expr>; 2]>::from(join.on.iter().cloned().unzip()));
        match join.join_type {
            JoinType::Inner | JoinType::Left => {}
            JoinType::Right => {
                sides.reverse();
                keys.reverse();
            }
            other => {
                let written =
                    if other == JoinType::Full { "a FULL JOIN" } else { "IN, EXISTS, INTERSECT or EXCEPT" };
                return Err(Error::invalid(format!(
                    "{written} between streams cannot be kept exact as events arrive. \
                     Write an inner or a left join, {BATCH_MODE}"
                )));
            }
        }
        if join.on.is_empty() {
            return Err(Error::invalid(format!(
                "a join with no equal keys would compare every event with all history. \
                 Add a condition such as a.key = b.key, {BATCH_MODE}"
            )));
        }
        let [left, right] = sides.map(|side| side.schema());
        let both = Arc::new(left.join(right)?);
        let bound = join.filter.as_ref().and_then(|filter| TimeBound::find(filter, &both, left, right));
        let buckets = bound.as_ref().and_then(TimeBound::buckets);
        // Equal times, or equal tumbling windows, bound a join as well.
        let has_equal_times = keys[0].iter().any(|key| is_time(key, left));
        if buckets.is_none() && !has_equal_times && !sides.iter().any(|side| is_table(side)) {
            return Err(Error::invalid(format!(
                "a join between streams must be bounded in time on both ends, or each event could match all \
                 history. Add a bound such as b.ts BETWEEN a.ts AND a.ts + INTERVAL '1 hour', give one stream a \
                 primary_key, {BATCH_MODE}"
            )));
        }

        let (by, cost) = match bound.and_then(|bound| bound.width()) {
            Some(width) => (
                format!(" and time buckets of {} s", width / 1_000_000),
                "each row is compared with the other side's rows of its key in two buckets",
            ),
            None => {
                (String::new(), "each row that arrives or changes meets the other side's rows of its key")
            }
        };
        let (mut parts, mut retracts) = ([0; 2], join.join_type != JoinType::Inner);
        for (place, name) in ["left", "right"].into_iter().enumerate() {
            let schema = sides[place].schema();
            let mut columns = buckets.iter().map(|buckets| buckets[place].clone()).collect_vec();
            for (key, left_key) in keys[place].iter().zip(&keys[0]) {
                columns.push(key.clone().cast_to(&left_key.get_type(left)?, schema)?);
            }
            columns.extend(schema.columns().into_iter().map(Expr::from));
            let input = self.input(sides[place])?.project(&columns, schema)?;
            retracts |= input.retracts;
            let holds = format!("the {name} side of a join, by ({}){by}", keys[place].iter().format(", "));
            parts[place] = self.bag(input, holds, cost)?;
        }
        self.derived.push(Derived::Join(Join {
            parts,
            key_columns: join.on.len() + usize::from(buckets.is_some()),
            bucketed: buckets.is_some(),
            nulls_match: join.null_equality == NullEquality::NullEqualsNull,
            outer: join.join_type != JoinType::Inner,
            filter: join.filter.as_ref().map(|filter| crate::meaning::compile(filter, &both)).transpose()?,
            schema: nullable_schema(types(&both)),
        }));
        let rows = Input { retracts, ..Input::new(Origin::Derived(self.derived.len() - 1), types(&both)) };
        let mut places = (0..rows.types.len()).collect_vec();
        if join.join_type == JoinType::Right {
            places.rotate_left(left.fields().len());
        }
        Ok(rows.select(&places))
    }
}

/// Whether every row comes from streams with a primary key, which grow with their keys and not with time.
fn is_table(plan: &LogicalPlan) -> bool {
    let has_events = plan.exists(|plan| {
        let LogicalPlan::TableScan(scan) = plan else { return Ok(false) };
        let table = Source::of(scan).map(|source| &source.table);
        Ok(!matches!(table, Some(Table::Current(stream)) if !stream.options.primary_key.is_empty()))
    });
    has_events.is_ok_and(|found| !found)
}
