//! Compiling a view's plan into parts, operators and a finish.
//!
//! The plan is walked from the top. What is cheap to do on reading stays in the finish: sorting, and the row-wise steps
//! above an aggregate, which is then written blindly. So does any step that [is not worth keeping live](liveness), with
//! all above it. Below that, each step becomes a pipeline or an operator.

mod aggregate;
mod bounds;
mod calls;
mod input;
mod join;
mod liveness;
mod names;
mod order;
mod results;
mod sources;
mod time_bound;
mod window;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;
use input::Input;

use super::explain::Explanation;
use super::recipe::Recipes;
use super::{CompiledView, Node, Part, Role, Work};
use crate::catalog::{Mode, Stream, StreamId, View};
use crate::meaning::Resolved;
use crate::operators::Operator;
use crate::operators::pipeline::{Origin, Pipeline};
use crate::plan::{Source, Table};
use crate::sql::{self, Definition};
use crate::state::{Merger, Multiset};
use crate::{Environment, Error, Result};

pub(super) fn compile(
    environment: &Environment,
    definition: Definition,
    view: &Arc<View>,
) -> Result<CompiledView> {
    let advice = "a materialized view must not depend on when it is computed. \
        Keep the event time in the view, and use this function in the query or in a plain CREATE VIEW";
    sql::require_stable(definition.unstable, advice)?;
    let Resolved { plan, columns, keeps_arrival } = definition.resolved;
    let mut compiler = Compiler::new(environment, view);
    let mut streams = BTreeMap::new();
    plan.apply(|plan| {
        let LogicalPlan::TableScan(scan) = plan else { return Ok(TreeNodeRecursion::Continue) };
        match Source::of(scan).map(|source| &source.table) {
            Some(Table::Events(stream) | Table::Current(stream)) => {
                compiler.inputs.entry(stream.id).or_default();
                // Each view below has pinned its own number of columns.
                let known: &mut Arc<Stream> = streams.entry(stream.id).or_insert_with(|| stream.clone());
                if stream.columns.len() > known.columns.len() {
                    *known = stream.clone();
                }
            }
            Some(Table::System(table)) => {
                let name = table.name();
                Err(Error::invalid(format!(
                    "{name} has no events to follow: read it in a query or a plain view"
                )))?;
            }
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let (plan, indexes, plain) = if view.mode == Some(Mode::Batch) {
        (compiler.stored_result(&plan)?, Vec::new(), Some(plan))
    } else {
        let plan = environment.optimize_view(plan)?;
        compiler.survey(&plan)?;
        let finish = compiler.finish(&plan, &[])?;
        let indexes = view.indexes.iter().map(|index| compiler.index(&plan, &columns, index));
        (finish, indexes.collect::<Result<_>>()?, None)
    };
    let errors = Input::nothing(vec![DataType::Utf8]);
    let part = compiler.multiset(&errors, &[], "the errors of rows".into(), "follows the rows that fail")?;
    compiler.parts[part].role = Role::Errors;

    let Compiler { parts, nodes, events, inputs, keyed, .. } = compiler;
    let recipes = Recipes { streams: &streams, versions: &definition.versions };
    let mut intakes = recipes.intakes(&parts);
    // The current rows of a primary key never expire.
    intakes.retain(|intake| {
        streams[&intake.stream].options.primary_key.is_empty()
            || keyed.get(&intake.stream).is_none_or(|keyed| keyed.part != Some(intake.part))
    });
    let keeps_arrival = keeps_arrival && plain.is_none();
    let resolved = |plan| Resolved { plan, columns: columns.clone(), keeps_arrival };
    Ok(CompiledView {
        view: view.clone(),
        finish: resolved(plan),
        indexes: indexes.into_iter().map(resolved).collect(),
        fingerprint: recipes.fingerprint(&parts, &nodes),
        intakes,
        work: Work::default(),
        parts,
        plain,
        inputs,
        events,
        nodes,
    })
}

struct Compiler<'a> {
    environment: &'a Environment,
    view: &'a View,
    parts: Vec<Part>,
    nodes: Vec<Node>,
    events: BTreeMap<StreamId, Pipeline>,
    inputs: BTreeMap<StreamId, BTreeSet<String>>,
    /// The steps that have state already, for a plan that has them twice.
    known: HashMap<LogicalPlan, Input>,
    keyed: BTreeMap<StreamId, sources::Keyed>,
}

impl<'a> Compiler<'a> {
    fn new(environment: &'a Environment, view: &'a View) -> Self {
        let (parts, nodes, events, inputs, known, keyed) = Default::default();
        Self { environment, view, parts, nodes, events, inputs, known, keyed }
    }

    /// Adds a part that takes `input`.
    fn part(&mut self, merger: Arc<dyn Merger>, input: &Input, holds: String, cost: &str) -> usize {
        let part = self.parts.len();
        for (origin, steps) in &input.routes {
            let pipeline = match *origin {
                Origin::Events(stream) => self.events.entry(stream).or_default(),
                Origin::Operator(node) => {
                    self.nodes[node].first_reached.get_or_insert(part);
                    &mut self.nodes[node].pipeline
                }
            };
            pipeline.connect(steps, part);
        }
        let explanation = Explanation { holds, cost: cost.into() };
        self.parts.push(Part {
            merger,
            role: Role::Internal,
            explanation,
            summary: None,
            routes: input.routes.clone(),
        });
        part
    }

    /// Adds a part that holds the rows of `input`, whose leading columns sort as `order` says.
    fn multiset(&mut self, input: &Input, order: &[SortOptions], holds: String, cost: &str) -> Result<usize> {
        let rows = Multiset::new(input.types.clone(), order).map_err(|error| unstorable(&holds, error))?;
        Ok(self.part(Arc::new(rows), input, holds, cost))
    }

    /// Adds an operator that reads the parts `inputs`, and returns its rows.
    fn operator(
        &mut self,
        operator: impl Operator + 'static,
        inputs: &[usize],
        types: Vec<DataType>,
        retracts: bool,
    ) -> Input {
        let (operator, pipeline) = (Box::new(operator), Pipeline::default());
        self.nodes.push(Node { operator, inputs: inputs.to_vec(), pipeline, first_reached: None });
        Input { routes: vec![(Origin::Operator(self.nodes.len() - 1), Vec::new())], types, retracts }
    }
}

fn types(schema: &DFSchema) -> Vec<DataType> {
    schema.fields().iter().map(|field| field.data_type().clone()).collect()
}

fn unstorable(what: &str, error: Error) -> Error {
    Error::invalid(format!(
        "the view cannot keep {what}: {error}. Cast such a value to TEXT, or read JSON with ->>"
    ))
}
