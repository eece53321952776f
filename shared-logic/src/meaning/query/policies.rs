//! What a signed token sees. Each stream or view that its query names is filtered by its policies, with the claims as constants:
//!
//! ```text
//! SELECT sum(total) FROM usage   ►   SELECT sum(total) FROM (SELECT * FROM usage WHERE tenant = 'a')
//! ```
//!
//! What has no policy is closed. Below a plain view that has one, it is open, and any further policies apply too. A
//! materialized view has the same rows however it is read, so none applies below it.

use std::collections::BTreeMap;

use arrow::datatypes::SchemaRef;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{EmptyRelation, Expr, LogicalPlan, ident, lit};
use datafusion::sql::sqlparser::ast;

use super::Resolver;
use super::functions::{function_name, plain_arguments};
use super::relation::{Named, Relation, Visibility, filter};
use super::scope::{Clause, Scope, Text};
use crate::catalog::Policy;
use crate::meaning::{Context, Output, Type, Typed, cannot_fail, refuse};
use crate::plan::Barrier;
use crate::{Result, statement};

/// The name in a call of `claim('name')`.
pub(crate) fn claimed(call: &ast::Function) -> Option<String> {
    match plain_arguments(call)?[..] {
        [ast::Expr::Value(name)] if function_name(&call.name).is_ok_and(|name| name == "claim") => {
            name.value.clone().into_string()
        }
        _ => None,
    }
}

/// A plan in which nothing above the policies can fail needs no barriers, and so may take every shortcut.
pub(super) fn without_idle_barriers(plan: LogicalPlan) -> Result<LogicalPlan> {
    let visit = plan.apply(|step| {
        Ok(match Barrier::below_policy(step) {
            Some(_) => TreeNodeRecursion::Jump,
            None if step.expressions().iter().all(cannot_fail) => TreeNodeRecursion::Continue,
            None => TreeNodeRecursion::Stop,
        })
    })?;
    Ok(if visit == TreeNodeRecursion::Stop { plan } else { Barrier::remove_all(plan)? })
}

impl Resolver<'_> {
    /// The test of `policies` over a view's rows as they are `shown`.
    pub fn policy_test(
        &self,
        context: &Context,
        policies: &[Policy],
        columns: &[Output],
        shown: &SchemaRef,
    ) -> Result<Expr> {
        let named = columns.iter().zip(shown.fields()).map(|(column, field)| {
            let kind = Some(column.kind.clone()).filter(|kind| kind.data == *field.data_type());
            Named::new(
                field.name(),
                Typed::new(
                    ident(field.name()),
                    kind.unwrap_or_else(|| Type::plain(field.data_type().clone())),
                ),
            )
        });
        let schema = DFSchema::try_from(shown.clone())?.into();
        let rows = Relation::new(
            LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: true, schema }),
            named.collect(),
        );
        self.any_of(context, policies, rows)
    }

    /// A policy means the same in every session.
    pub(super) fn any_of(&self, context: &Context, policies: &[Policy], mut rows: Relation) -> Result<Expr> {
        rows.columns.retain(|column| column.visibility == Visibility::Shown);
        rows.columns.iter_mut().for_each(|column| (column.table, column.also) = (None, None));
        let test = |policy: &Policy| {
            let (condition, pinned) = (statement::parse_expr(&policy.condition)?, BTreeMap::new());
            let text = Text::new(&condition, &pinned, 1);
            context.in_utc(|context| {
                let scope = Scope::new(self, context, &text, &rows)
                    .at(Clause { subqueries: false, ..Clause::row_wise("a policy") });
                let test = scope.condition(&condition, "a policy").map_err(|error| error.at(None))?;
                match context.unstable.take() {
                    Some(name) => refuse!(
                        "a policy must follow from the row and the claims alone, so it cannot call {name}()"
                    ),
                    None => Ok(test.expr),
                }
            })
        };
        Ok(policies
            .iter()
            .map(test)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .reduce(Expr::or)
            .unwrap_or(lit(false)))
    }
}

impl Scope<'_> {
    /// The `rows` of the stream or the view of this name, as far as the reader may see them.
    pub fn secured(&self, name: &str, rows: impl FnOnce() -> Result<Relation>) -> Result<Relation> {
        match self.resolver.catalog.policies_on(name) {
            _ if self.resolver.claims.is_none() || self.resolver.is_below_state.get() => rows(),
            [] if self.text.depth == 0 => Err(Policy::refusal(name)),
            [] => rows(),
            policies => {
                let rows = rows()?;
                let test = self.resolver.any_of(self.context, policies, rows.clone())?;
                Ok(Relation { plan: Barrier::above_policy(filter(rows.plan, test)?), ..rows })
            }
        }
    }

    /// `None` unless it is a call of `claim` where there are claims.
    pub fn claim(&self, call: &ast::Function) -> Option<Result<Typed>> {
        let value = self.resolver.claims?.get(&claimed(call)?);
        Some(value.map_or_else(|| Typed::null(&Type::TEXT), |text| Ok(Typed::literal(text.as_str()))))
    }
}
