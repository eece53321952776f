//! The rows of a live plan, as routes from events and operators that still have no part to end in.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, DFSchemaRef, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Unnest};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, lit};
use datafusion::physical_plan::unnest::ListUnnest;
use itertools::Itertools;

use super::order::Ranked;
use super::{Compiler, types};
use crate::meaning::compile;
use crate::operators::pipeline::{self, Route, Step};
use crate::plan::AsOfJoin;
use crate::state::nullable_schema;
use crate::{Error, Result};

/// The union of the rows that come by some routes.
#[derive(Clone)]
pub(super) struct Input {
    pub routes: Vec<Route>,
    pub types: Vec<DataType>,
    /// Whether a row, once given, may be retracted.
    pub retracts: bool,
}

/// Rows as an operator keeps them: some chosen values first, and then the other columns of their plan.
pub(super) struct Arranged {
    pub input: Input,
    /// With the plan's names for its columns.
    pub schema: DFSchemaRef,
    /// Where the plan's columns are.
    pub columns: Vec<usize>,
}

pub(super) fn column(index: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(&format!("c{index}"), index))
}

pub(super) fn null(kind: &DataType) -> Result<Arc<dyn PhysicalExpr>> {
    Ok(lit(ScalarValue::try_new_null(kind)?))
}

impl Input {
    pub fn nothing(types: Vec<DataType>) -> Self {
        Self { routes: Vec::new(), types, retracts: false }
    }

    pub fn then(mut self, step: Step) -> Self {
        let step = Arc::new(step);
        self.routes.iter_mut().for_each(|(_, steps)| steps.push(step.clone()));
        self
    }

    /// `other` has the same types.
    pub fn union(mut self, other: Self) -> Self {
        self.routes.extend(other.routes);
        Self { retracts: self.retracts || other.retracts, ..self }
    }

    /// Gives one row of `types` for each list of expressions.
    pub fn expand(self, lists: Vec<Vec<Arc<dyn PhysicalExpr>>>, types: Vec<DataType>) -> Self {
        let step = Step::Project(lists, nullable_schema(types.clone()));
        Self { types, ..self.then(step) }
    }

    pub fn filter(self, condition: &Expr, schema: &DFSchema) -> Result<Self> {
        Ok(self.then(Step::Filter(compile(condition, schema)?)))
    }

    pub fn project(self, exprs: &[Expr], schema: &DFSchema) -> Result<Self> {
        let types = exprs.iter().map(|expr| expr.get_type(schema)).try_collect()?;
        Ok(self.expand(vec![exprs.iter().map(|expr| compile(expr, schema)).try_collect()?], types))
    }

    pub fn select(self, indexes: &[usize]) -> Self {
        if indexes.iter().copied().eq(0..self.types.len()) {
            return self;
        }
        let types = indexes.iter().map(|&index| self.types[index].clone()).collect();
        self.expand(vec![indexes.iter().map(|&index| column(index)).collect()], types)
    }

    /// The rows in which none of these columns is NULL.
    pub fn without_nulls(self, indexes: impl IntoIterator<Item = usize>) -> Result<Self> {
        let schema = DFSchema::try_from(nullable_schema(self.types.clone()))?;
        let known = indexes.into_iter().map(|index| Expr::from(schema.qualified_field(index)).is_not_null());
        match known.reduce(Expr::and) {
            Some(known) => self.filter(&known, &schema),
            None => Ok(self),
        }
    }

    /// Puts `leading` before the columns of `schema`, and `trailing` after them. `tag` tells the names that these get
    /// from those of any other rows.
    pub fn arrange(
        self,
        schema: &DFSchema,
        leading: &[Expr],
        trailing: &[Expr],
        tag: &str,
    ) -> Result<Arranged> {
        let own = schema.columns().into_iter().map(Expr::from).collect_vec();
        let stored =
            leading.iter().chain(own.iter().filter(|column| !leading.contains(column))).chain(trailing);
        let stored = stored.cloned().collect_vec();
        let columns =
            own.iter().filter_map(|column| stored.iter().position(|known| known == column)).collect_vec();
        let input = self.project(&stored, schema)?;
        let fields = input.types.iter().enumerate().map(|(index, kind)| {
            let (relation, name) = match columns.iter().position(|&column| column == index) {
                Some(own) => (schema.qualified_field(own).0.cloned(), schema.field(own).name().clone()),
                None => (None, format!("{tag} {index}")),
            };
            (relation, Arc::new(Field::new(name, kind.clone(), true)))
        });
        let schema = Arc::new(DFSchema::new_with_metadata(fields.collect(), Default::default())?);
        Ok(Arranged { input, schema, columns })
    }
}

impl Compiler<'_> {
    #[recursive::recursive]
    pub(super) fn input(&mut self, plan: &LogicalPlan) -> Result<Input> {
        match plan {
            LogicalPlan::TableScan(_) | LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => {
                self.source(plan)
            }
            LogicalPlan::Sort(sort) => self.input(&sort.input),
            LogicalPlan::Projection(projection) => {
                self.input(&projection.input)?.project(&projection.expr, projection.input.schema())
            }
            LogicalPlan::Filter(filter) if Ranked::of(filter).is_none() => {
                self.input(&filter.input)?.filter(&filter.predicate, filter.input.schema())
            }
            LogicalPlan::Unnest(unnest) => Ok(Input {
                types: types(&unnest.schema),
                ..self.input(&unnest.input)?.then(unnest_step(unnest))
            }),
            LogicalPlan::Union(union) => {
                union.inputs.iter().try_fold(Input::nothing(types(&union.schema)), |all, branch| {
                    let (columns, types) =
                        (vec![(0..all.types.len()).map(column).collect()], all.types.clone());
                    Ok(all.union(self.input(branch)?.expand(columns, types)))
                })
            }
            _ => {
                if let Some(known) = self.known.get(plan) {
                    return Ok(known.clone());
                }
                let rows = self.stateful(plan)?;
                self.known.insert(plan.clone(), rows.clone());
                Ok(rows)
            }
        }
    }

    fn stateful(&mut self, plan: &LogicalPlan) -> Result<Input> {
        match plan {
            LogicalPlan::Aggregate(aggregate) => self.consumed(aggregate),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Limit(limit) => self.limit(limit),
            LogicalPlan::Window(window) => self.window(window),
            LogicalPlan::Filter(filter) if let Some(ranked) = Ranked::of(filter) => {
                self.ranked(&ranked)?.filter(&filter.predicate, filter.input.schema())
            }
            _ if let Some(join) = AsOfJoin::of(plan) => self.as_of(join),
            _ => Err(not_live()),
        }
    }
}

pub(super) fn not_live() -> Error {
    Error::internal("the view's plan has a step that no operator keeps")
}

fn unnest_step(unnest: &Unnest) -> Step {
    let lists = unnest.list_type_columns.iter();
    Step::Unnest(pipeline::Unnest {
        lists: lists
            .map(|(index, list)| ListUnnest { index_in_input_schema: *index, depth: list.depth })
            .collect(),
        structs: unnest.struct_type_columns.clone(),
        schema: nullable_schema(types(&unnest.schema)),
        options: unnest.options.clone(),
        context: Arc::default(),
    })
}
