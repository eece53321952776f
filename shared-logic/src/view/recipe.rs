//! Recipes: what a part of state is made from, in terms that no name, alias or harmless change of the SQL alters.
//!
//! ```text
//! SELECT k, sum(v) AS total FROM e WHERE v > 0 GROUP BY k
//! SELECT x.k, sum(x.v) * 2 FROM e AS x WHERE x.v > 0 GROUP BY 1 ORDER BY 2
//!
//! both:   groups: sum   from the rows of stream 1 where ("v"@0 > 0), as ("k"@0, "v"@0)
//! ```
//!
//! Parts with one recipe hold the same entries of the same events. Expired history is filed by recipe, so it passes from
//! one definition to the next wherever it fits, and is never read where it does not. That makes the wording here a stored
//! format: `tests/fixtures/format-2` fails if it changes, or if the compiler comes to keep other parts.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::Array;
use datafusion::common::ScalarValue;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr, Literal,
    NegativeExpr, NotExpr, TryCastExpr,
};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use itertools::Itertools;

use super::{Node, Part};
use crate::catalog::{Stream, StreamId};
use crate::meaning::guarded;
use crate::operators::pipeline::{Origin, Route, Step};
use crate::state::LAYOUT_VERSION;

/// A part that takes the events of a stream with no operator between. Its entries for any two sets of events stack up to
/// those for both, so what expiring events add to it can be kept when they are gone.
#[derive(Clone, Copy, Debug)]
pub struct Intake {
    pub part: usize,
    pub stream: StreamId,
    pub recipe: u64,
}

pub(super) struct Recipes<'a> {
    pub streams: &'a BTreeMap<StreamId, Arc<Stream>>,
    /// Of the registered functions.
    pub versions: &'a BTreeMap<String, String>,
}

/// Rows on their way: the conditions that they have met, and what each column is. `None` stands for those of an operator.
#[derive(Clone, Default)]
struct Rows {
    conditions: Vec<String>,
    columns: Option<Vec<String>>,
}

fn hash(text: &str) -> u64 {
    twox_hash::XxHash3_64::oneshot(text.as_bytes())
}

impl Recipes<'_> {
    pub fn intakes(&self, parts: &[Part]) -> Vec<Intake> {
        let mut intakes = Vec::new();
        for (number, part) in parts.iter().enumerate() {
            for &stream in self.streams.keys() {
                let is_own = |route: &&Route| matches!(route.0, Origin::Events(origin) if origin == stream);
                let routes = part.routes.iter().filter(is_own).collect_vec();
                if !routes.is_empty() {
                    intakes.push(Intake { part: number, stream, recipe: hash(&self.part(part, routes)) });
                }
            }
        }
        intakes
    }

    /// Stands for all the state of a view.
    pub fn fingerprint(&self, parts: &[Part], nodes: &[Node]) -> u64 {
        let parts = parts.iter().map(|part| self.part(part, &part.routes)).join("\n");
        let inputs = nodes.iter().map(|node| &node.inputs).collect_vec();
        hash(&format!("{LAYOUT_VERSION} {:?} {inputs:?} {parts}", self.versions))
    }

    fn part<'r>(&self, part: &Part, routes: impl IntoIterator<Item = &'r Route>) -> String {
        let (merger, layout) = (&part.merger, part.merger.layout());
        let versions =
            merger.functions().into_iter().filter_map(|name| self.versions.get(name)).collect_vec();
        let types = layout.schema.fields().iter().map(|field| field.data_type()).join(", ");
        let routes = routes.into_iter().map(|route| self.route(route)).join("; ");
        format!("{} {versions:?} in ({types}) by {} from {routes}", merger.rules(), layout.key_columns)
    }

    fn route(&self, (origin, steps): &Route) -> String {
        let (source, stream) = match origin {
            Origin::Events(stream) => (format!("stream {stream}"), self.streams.get(stream)),
            Origin::Operator(node) => (format!("operator {node}"), None),
        };
        let mut branches = vec![Rows::default()];
        for step in steps {
            branches = branches.into_iter().flat_map(|rows| self.step(step, stream, rows)).collect();
        }
        let branch = |rows: &Rows| {
            format!("{:?} as {:?}", rows.conditions.iter().sorted().collect_vec(), rows.columns)
        };
        format!("{source}: {}", branches.iter().map(branch).join(" and "))
    }

    fn step(&self, step: &Step, stream: Option<&Arc<Stream>>, mut rows: Rows) -> Vec<Rows> {
        match step {
            Step::Pick(names) => {
                rows.columns = stream.map(|stream| names.iter().map(|name| stream.identity(name)).collect());
            }
            Step::Filter(condition) => rows.conditions.push(self.value(condition, rows.columns.as_deref())),
            Step::Project(lists, _) => {
                let project = |list: &Vec<_>| {
                    let columns = list.iter().map(|expr| self.value(expr, rows.columns.as_deref()));
                    Rows { conditions: rows.conditions.clone(), columns: Some(columns.collect()) }
                };
                return lists.iter().map(project).collect();
            }
            Step::Unnest(unnest) => {
                let lists =
                    unnest.lists.iter().map(|list| (list.index_in_input_schema, list.depth)).collect_vec();
                let (structs, nulls) = (&unnest.structs, unnest.options.null_handling);
                let made = hash(&format!("unnest {lists:?} {structs:?} {nulls:?} of {:?}", rows.columns));
                rows.conditions.push(made.to_string());
                rows.columns =
                    Some((0..unnest.schema.fields().len()).map(|index| format!("{made}.{index}")).collect());
            }
        }
        vec![rows]
    }

    /// A column's own description, or a hash for anything else, since nested projections can double a text at each level.
    #[recursive::recursive]
    fn value(&self, expr: &Arc<dyn PhysicalExpr>, columns: Option<&[String]>) -> String {
        if let Some(column) = expr.downcast_ref::<Column>() {
            let known = columns.and_then(|columns| columns.get(column.index()));
            return known.cloned().unwrap_or_else(|| format!("column {}", column.index()));
        }
        let mut operands =
            expr.children().into_iter().map(|operand| self.value(operand, columns)).collect_vec();
        let operation = match expr.downcast_ref::<ScalarFunctionExpr>() {
            Some(call) if let Some((is_or, inner)) = guarded(call.fun()) => {
                operands = inner.iter().map(|operand| self.value(operand, Some(&operands))).collect();
                format!("guarded {is_or}")
            }
            Some(call) => {
                format!("{} {:?} {}", call.name(), self.versions.get(call.name()), call.return_type())
            }
            None => operation(expr),
        };
        hash(&format!("{operation}{operands:?}")).to_string()
    }
}

/// What an expression does with its operands.
fn operation(expr: &Arc<dyn PhysicalExpr>) -> String {
    if let Some(literal) = expr.downcast_ref::<Literal>() {
        constant(literal.value())
    } else if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
        binary.op().to_string()
    } else if let Some(cast) = expr.downcast_ref::<CastExpr>() {
        format!("cast {}", cast.cast_type())
    } else if let Some(cast) = expr.downcast_ref::<TryCastExpr>() {
        format!("try cast {}", cast.cast_type())
    } else if let Some(case) = expr.downcast_ref::<CaseExpr>() {
        format!("case {} {}", case.expr().is_some(), case.else_expr().is_some())
    } else if let Some(list) = expr.downcast_ref::<InListExpr>() {
        format!("in {}", list.negated())
    } else if let Some(like) = expr.downcast_ref::<LikeExpr>() {
        format!("like {} {}", like.negated(), like.case_insensitive())
    } else if expr.is::<IsNullExpr>() {
        "is null".into()
    } else if expr.is::<IsNotNullExpr>() {
        "is not null".into()
    } else if expr.is::<NotExpr>() {
        "not".into()
    } else if expr.is::<NegativeExpr>() {
        "negative".into()
    } else {
        expr.to_string()
    }
}

/// Unlike a value's own text, this differs for any two values.
fn constant(value: &ScalarValue) -> String {
    let each = |values: &dyn Array| {
        let values = (0..values.len()).filter_map(|row| ScalarValue::try_from_array(values, row).ok());
        format!("{:?}", values.map(|value| constant(&value)).collect_vec())
    };
    let text = match value {
        ScalarValue::List(list) => each(&list.value(0)),
        ScalarValue::Struct(row) => row.columns().iter().map(|field| each(field)).join(""),
        ScalarValue::Binary(Some(bytes)) => format!("{bytes:?}"),
        _ => value.to_string(),
    };
    format!("{} {} {text}", value.data_type(), value.is_null())
}
