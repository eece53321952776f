//! Planning `CREATE POLICY`, `ALTER POLICY` and `DROP POLICY`. A policy belongs to its stream or view, whose id and state stay as they are.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast;

use super::edit::{Edit, Object};
use super::{Change, validate};
use crate::catalog::{Catalog, Policy};
use crate::meaning::query::claimed;
use crate::sql::Planner;
use crate::{Environment, Error, Result, statement};

impl Catalog {
    pub(super) fn create_policy(
        &self,
        name: &str,
        on: &str,
        condition: &str,
        replaces: bool,
    ) -> Result<Vec<Edit>> {
        validate::object_name(name)?;
        match (self.policies_on(on).iter().any(|policy| policy.name == name), replaces) {
            (true, false) => {
                return Err(Error::conflict(format!(
                    "{on} already has a policy named {name}: use ALTER POLICY"
                )));
            }
            (false, true) => return Err(no_policy(name, on)),
            _ => {}
        }
        let mut claims = BTreeSet::new();
        let _: ControlFlow<()> = ast::visit_expressions(&statement::parse_expr(condition)?, |part| {
            claims.extend(if let ast::Expr::Function(call) = part { claimed(call) } else { None });
            ControlFlow::Continue(())
        });
        self.with_policies(on, |policies| {
            policies.retain(|policy| policy.name != name);
            policies.push(Policy { name: name.into(), condition: condition.into(), claims });
        })
    }

    pub(super) fn drop_policy(&self, name: &str, on: &str, if_exists: bool) -> Result<Vec<Edit>> {
        match self.policies_on(on).iter().any(|policy| policy.name == name) {
            true => self.with_policies(on, |policies| policies.retain(|policy| policy.name != name)),
            false if if_exists => Ok(Vec::new()),
            false => Err(no_policy(name, on)),
        }
    }

    fn with_policies(&self, on: &str, change: impl FnOnce(&mut Vec<Policy>)) -> Result<Vec<Edit>> {
        let mut object = self.object(on);
        change(match &mut object {
            Some(Object::Stream(stream)) => &mut Arc::make_mut(stream).policies,
            Some(Object::View(view)) => &mut Arc::make_mut(view).policies,
            _ => return Err(self.missing("view", on)),
        });
        Ok(vec![self.edit(on, object)])
    }

    /// Fails if a policy would not compile after `change`.
    pub(super) fn check_policies(&self, environment: &Environment, change: &Change) -> Result<()> {
        let mut next = self.clone();
        change.edits.iter().for_each(|edit| next.perform(edit));
        let may_break = |on: &&str| change.edits(on) || change.edits.iter().any(Edit::is_of_function);
        for on in next.policies().map(|(on, _)| on).filter(may_break).collect::<BTreeSet<_>>() {
            let checked = Planner::inlining(environment, &next).check_policies(on);
            checked.map_err(|error| {
                error.at(None).within(format!("a policy on {on} would not work, so change or drop that"))
            })?;
        }
        Ok(())
    }
}

fn no_policy(name: &str, on: &str) -> Error {
    Error::invalid(format!("{on} has no policy named {name}: SHOW POLICIES lists them"))
}
