//! Compiling row-wise plans into feeds.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::DFSchemaRef;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::Operator;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, TableScan, Unnest};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, binary, lit};
use datafusion::physical_plan::unnest::ListUnnest;
use itertools::Itertools;

use super::{Compiler, types};
use crate::catalog::{Stream, hidden};
use crate::sql::{Source, Table};
use crate::state::{Latest, nullable_schema};
use crate::view::feed::{self, Feed, Origin, Step};
use crate::view::update::Derived;
use crate::{Error, Result};

/// The union of some feeds.
#[derive(Clone)]
pub(super) struct Input {
    pub feeds: Vec<Feed>,
    pub types: Vec<DataType>,
    /// Whether a row, once given, may be taken back.
    pub retracts: bool,
}

impl Input {
    pub fn new(origin: Origin, types: Vec<DataType>) -> Self {
        let retracts = matches!(origin, Origin::Derived(_));
        Self { feeds: vec![Feed { origin, steps: Vec::new() }], types, retracts }
    }

    fn then(mut self, step: Step) -> Self {
        self.feeds.iter_mut().for_each(|feed| feed.steps.push(step.clone()));
        self
    }

    /// Gives one row of `types` for each list of expressions.
    pub fn expand(self, lists: Vec<Vec<Arc<dyn PhysicalExpr>>>, types: Vec<DataType>) -> Self {
        let step = Step::Project(lists, nullable_schema(types.clone()));
        Self { types, ..self.then(step) }
    }

    pub fn project(self, exprs: &[Expr], schema: &DFSchemaRef) -> Result<Self> {
        let types = exprs.iter().map(|expr| expr.get_type(schema)).try_collect()?;
        Ok(self.expand(
            vec![exprs.iter().map(|expr| crate::meaning::compile(expr, schema)).try_collect()?],
            types,
        ))
    }

    pub fn select(self, places: &[usize]) -> Self {
        let types = places.iter().map(|&place| self.types[place].clone()).collect();
        self.expand(vec![places.iter().map(|&place| column(place)).collect()], types)
    }
}

fn column(place: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(&format!("c{place}"), place))
}

/// Whether each row of `plan` comes from one event of each stream that it reads, and from nothing else.
pub(super) fn is_row_wise(plan: &LogicalPlan) -> bool {
    let reads_other_rows = |expr: &Expr| {
        let found = expr.exists(|expr| {
            Ok(matches!(
                expr,
                Expr::ScalarSubquery(_)
                    | Expr::InSubquery(_)
                    | Expr::Exists(_)
                    | Expr::SetComparison(_)
                    | Expr::OuterReferenceColumn(..)
            ))
        });
        found.unwrap_or(true)
    };
    match plan {
        LogicalPlan::TableScan(scan) => Source::of(scan).is_some(),
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Unnest(_)
        | LogicalPlan::Union(_)
        | LogicalPlan::Join(_) => {
            !plan.expressions().iter().any(reads_other_rows) && plan.inputs().into_iter().all(is_row_wise)
        }
        _ => false,
    }
}

impl Compiler {
    /// The feeds that give the rows of a row-wise plan.
    pub(super) fn input(&mut self, plan: &LogicalPlan) -> Result<Input> {
        match plan {
            LogicalPlan::TableScan(scan) => self.table(scan),
            LogicalPlan::Projection(projection) => {
                self.input(&projection.input)?.project(&projection.expr, projection.input.schema())
            }
            LogicalPlan::Filter(filter) => {
                let predicate = crate::meaning::compile(&filter.predicate, filter.input.schema())?;
                Ok(self.input(&filter.input)?.then(Step::Filter(predicate)))
            }
            LogicalPlan::Unnest(unnest) => Ok(Input {
                types: types(&unnest.schema),
                ..self.input(&unnest.input)?.then(unnest_step(unnest))
            }),
            LogicalPlan::Union(union) => {
                let mut all = Input { feeds: Vec::new(), types: types(&union.schema), retracts: false };
                for branch in &union.inputs {
                    let columns = vec![(0..all.types.len()).map(column).collect()];
                    let branch = self.input(branch)?.expand(columns, all.types.clone());
                    all.feeds.extend(branch.feeds);
                    all.retracts |= branch.retracts;
                }
                Ok(all)
            }
            LogicalPlan::Join(join) => self.join(join),
            other => Err(Error::internal(format!("{} is not row-wise", other.display()))),
        }
    }

    fn table(&mut self, scan: &TableScan) -> Result<Input> {
        let wanted = scan.projected_schema.fields().iter().map(|field| field.name().as_str()).collect_vec();
        match Source::of(scan).map(|source| &source.table) {
            Some(Table::Events(stream)) => self.events(stream, &wanted),
            Some(Table::Current(stream)) => self.current(stream, &wanted),
            _ => Err(Error::internal(format!("{} is not a stream", scan.table_name))),
        }
    }

    fn events(&mut self, stream: &Stream, columns: &[&str]) -> Result<Input> {
        let schema = stream.schema_with(&hidden::ALL);
        let types = columns.iter().map(|name| schema.field_with_name(name).map(|f| f.data_type().clone()));
        let columns = columns.iter().map(|&name| name.to_owned()).collect_vec();
        self.inputs.entry(stream.id).or_default().extend(columns.clone());
        Ok(Input::new(Origin::Events { stream: stream.id, columns }, types.try_collect()?))
    }

    /// The current rows of a keyed stream. A unique key can take a row back too: a load may land after an
    /// event that arrived later than it did.
    fn current(&mut self, stream: &Stream, wanted: &[&str]) -> Result<Input> {
        let (ranking, highest_wins) = stream.ranking();
        let key = stream.key().iter().map(String::as_str);
        let mut stored = key.chain([hidden::PARTITION]).chain(ranking.iter().copied()).collect_vec();
        let mut place_of = |name| {
            stored.iter().position(|&column| column == name).unwrap_or_else(|| {
                stored.push(name);
                stored.len() - 1
            })
        };
        let deleted = stream.deletion().map(|(name, mark)| (place_of(name), mark));
        let places = wanted.iter().map(|name| place_of(name)).collect_vec();
        let events = self.events(stream, &stored)?;
        let types = events.types.clone();
        let keeper = Arc::new(Latest::new(types.clone(), stream.key().len(), ranking.len(), highest_wins)?);
        let holds = format!("the row of {} that counts for each ({})", stream.name, stream.key().join(", "));
        let part = self.add(keeper.clone(), events, holds, "one key lookup for each event");
        self.derived.push(Derived::Current { part, keeper });
        let mut rows = Input::new(Origin::Derived(self.derived.len() - 1), types.clone());
        if let Some((deleted, mark)) = deleted {
            let kept = binary(column(deleted), Operator::IsDistinctFrom, lit(mark), &nullable_schema(types))?;
            rows = rows.then(Step::Filter(kept));
        }
        Ok(rows.select(&places))
    }
}

fn unnest_step(unnest: &Unnest) -> Step {
    let lists = unnest.list_type_columns.iter();
    Step::Unnest(feed::Unnest {
        lists: lists
            .map(|(place, list)| ListUnnest { index_in_input_schema: *place, depth: list.depth })
            .collect(),
        structs: unnest.struct_type_columns.clone(),
        schema: nullable_schema(types(&unnest.schema)),
        options: unnest.options.clone(),
        context: Arc::default(),
    })
}
