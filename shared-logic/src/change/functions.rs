//! Planning `CREATE FUNCTION` and `DROP FUNCTION`.
//!
//! A function's body is part of every view that calls it. So when it is replaced, those views are too, in one landing.

use std::sync::Arc;

use itertools::Itertools;

use super::edit::{Edit, Object};
use crate::catalog::{Catalog, Function};
use crate::sql::Planner;
use crate::{Environment, Error, Result, statement};

impl Catalog {
    pub(super) fn function(&self, name: &str) -> Option<Object> {
        self.functions.get(name).cloned().map(Object::Function)
    }

    pub(super) fn callers<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Arc<Function>> {
        self.functions.values().filter(move |function| function.calls.contains(name))
    }

    pub(super) fn create_function(
        &self,
        environment: &Environment,
        function: &Function,
        or_replace: bool,
    ) -> Result<Vec<Edit>> {
        let name = &function.name;
        match self.functions.get(name) {
            Some(_) if !or_replace => {
                return Err(Error::conflict(format!(
                    "a function named {name} already exists: choose another name, or write CREATE OR REPLACE"
                )));
            }
            Some(old) if is_alike(old, function)? => return Ok(Vec::new()),
            _ => {}
        }
        let mut changed = vec![function];
        for next in 0.. {
            let Some(callee) = changed.get(next) else { break };
            let callers =
                self.callers(&callee.name).filter(|it| changed.iter().all(|known| known.name != it.name));
            changed.extend(callers.map(Arc::as_ref).collect_vec());
        }
        let (mut next, mut edits) = (self.clone(), Vec::new());
        next.functions.insert(name.clone(), Arc::new(function.clone()));
        for (function, id) in changed.into_iter().zip(self.last_id + 1..) {
            let calls = Planner::inlining(environment, &next).function(function);
            let calls =
                calls.map_err(|error| error.at(None).within(format!("function {}", function.name)))?;
            let new = Some(Object::Function(Arc::new(Function { id, calls, ..function.clone() })));
            edits.push(Edit { name: function.name.clone(), old: self.function(&function.name), new });
        }
        let views = self.dependants(edits.iter().flat_map(|edit| &edit.old));
        self.with_renewed(environment, edits, views)
    }

    pub(super) fn drop_function(&self, name: &str, if_exists: bool) -> Result<Vec<Edit>> {
        let Some(function) = self.function(name) else {
            let missing =
                Error::invalid(format!("there is no function named {name}: SHOW FUNCTIONS lists them"));
            return if if_exists { Ok(Vec::new()) } else { Err(missing) };
        };
        let callers =
            self.readers(&function).map(|view| &view.name).chain(self.callers(name).map(|it| &it.name));
        match callers.collect_vec().into_iter().join(", ") {
            none if none.is_empty() => {
                Ok(vec![Edit { name: name.to_owned(), old: Some(function), new: None }])
            }
            callers => Err(Error::conflict(format!(
                "{name}() cannot be dropped while it is called: first drop {callers}"
            ))),
        }
    }
}

/// Compares syntax trees, so that layout and comments do not count.
fn is_alike(a: &Function, b: &Function) -> Result<bool> {
    Ok((&a.parameters, &a.returns, a.is_strict) == (&b.parameters, &b.returns, b.is_strict)
        && statement::parse_expr(&a.body)? == statement::parse_expr(&b.body)?)
}
