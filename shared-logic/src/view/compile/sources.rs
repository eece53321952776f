//! The leaves of a view's plan: events, the current rows of keyed streams, and constants.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{LogicalPlan, Operator};
use datafusion::physical_expr::expressions::{binary, lit};
use itertools::Itertools;

use super::input::column;
use super::{Compiler, Input, types};
use crate::Result;
use crate::catalog::{Stream, StreamId, hidden};
use crate::operators::pipeline::{Origin, Step};
use crate::operators::{Constant, Current};
use crate::plan::{Source, Table};
use crate::state::{Latest, nullable_schema};

/// A keyed stream has one part, however often the view names it.
#[derive(Default)]
pub(super) struct Keyed {
    /// Each column that the view reads.
    wanted: BTreeMap<String, DataType>,
    /// Its current rows, and the names of their columns.
    rows: Option<(Input, Vec<String>)>,
    /// The part that finds them.
    pub part: Option<usize>,
}

impl Compiler<'_> {
    /// Notes what the plan reads of keyed streams.
    pub(super) fn survey(&mut self, plan: &LogicalPlan) -> Result<()> {
        plan.apply(|plan| {
            if let LogicalPlan::TableScan(scan) = plan
                && let Some(Table::Current(stream)) = Source::of(scan).map(|source| &source.table)
            {
                let fields = scan.projected_schema.fields().iter();
                let wanted = &mut self.keyed.entry(stream.id).or_default().wanted;
                wanted.extend(fields.map(|field| (field.name().clone(), field.data_type().clone())));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(())
    }

    pub(super) fn source(&mut self, leaf: &LogicalPlan) -> Result<Input> {
        let wanted = leaf.schema().fields().iter().map(|field| field.name().clone()).collect_vec();
        let table = match leaf {
            LogicalPlan::TableScan(scan) => Source::of(scan).map(|source| &source.table),
            _ => None,
        };
        match table {
            Some(Table::Events(stream)) => Ok(self.events(stream.id, wanted, types(leaf.schema()))),
            Some(Table::Current(stream)) => {
                let (rows, stored) = self.current(stream)?;
                let indexes = wanted.iter().filter_map(|name| stored.iter().position(|known| known == name));
                Ok(rows.select(&indexes.collect_vec()))
            }
            _ => {
                let session = self.environment.narrow_session();
                let plan =
                    futures::executor::block_on(session.query_planner().create_physical_plan(leaf, session))?;
                Ok(self.operator(Constant(plan), &[], types(leaf.schema()), false))
            }
        }
    }

    fn events(&mut self, stream: StreamId, columns: Vec<String>, types: Vec<DataType>) -> Input {
        self.inputs.entry(stream).or_default().extend(columns.clone());
        Input { routes: vec![(Origin::Events(stream), Vec::new())], types, retracts: false }
            .then(Step::Pick(columns))
    }

    /// A unique key can retract a row too: a load may land after an event that arrived later than it did.
    fn current(&mut self, stream: &Stream) -> Result<(Input, Vec<String>)> {
        let keyed = self.keyed.entry(stream.id).or_default();
        if let Some(known) = &keyed.rows {
            return Ok(known.clone());
        }
        let ((ranking, highest_wins), schema) = (stream.ranking(), stream.schema_with(&hidden::ALL));
        let key = stream.key().iter().map(String::as_str);
        let mut stored = key.chain([hidden::PARTITION]).chain(ranking.iter().copied()).collect_vec();
        // In the stream's order, which a change of names leaves as it is.
        let wanted = keyed.wanted.keys().map(String::as_str).sorted_by_key(|name| schema.index_of(name).ok());
        let others = stream.deletion().map(|(name, _)| name).into_iter().chain(wanted);
        stored.extend(others.unique().filter(|name| !stored.contains(name)).collect_vec());
        let kind = |name: &&str| match keyed.wanted.get(*name) {
            Some(kind) => Ok(kind.clone()),
            None => schema.field_with_name(name).map(|field| field.data_type().clone()),
        };
        let types: Vec<_> = stored.iter().map(kind).try_collect()?;
        let stored = stored.into_iter().map(str::to_owned).collect_vec();

        let events = self.events(stream.id, stored.clone(), types.clone());
        let latest = Arc::new(Latest::new(types.clone(), stream.key().len(), ranking.len(), highest_wins)?);
        let holds = format!("the row of {} that counts for each ({})", stream.name, stream.key().join(", "));
        let part = self.part(latest.clone(), &events, holds, "one key lookup for each event");
        self.keyed.entry(stream.id).or_default().part = Some(part);
        let mut rows = self.operator(Current { part, latest }, &[part], types.clone(), true);
        if let Some((name, mark)) = stream.deletion()
            && let Some(deleted) = stored.iter().position(|known| known == name)
        {
            let kept = binary(column(deleted), Operator::IsDistinctFrom, lit(mark), &nullable_schema(types))?;
            rows = rows.then(Step::Filter(kept));
        }
        Ok(self.keyed.entry(stream.id).or_default().rows.insert((rows, stored)).clone())
    }
}
