//! How views follow a stream that is altered, or a stream or a view that is renamed.
//!
//! Each is [reworded](super::rewording) if it must be, and compiled again. One whose state means what it did keeps its id,
//! and so its state. Any other gets a new id, and is backfilled before the change lands.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;
use itertools::Itertools;

use super::edit::{Edit, Object};
use super::rewording::Rewording;
use crate::catalog::{Catalog, Stream, View, ViewId};
use crate::plan::{Source, Table};
use crate::sql::Planner;
use crate::view::CompiledView;
use crate::{Environment, Error, Result};

/// What has happened to the stream's column of this index.
#[derive(Clone, Copy)]
pub(super) enum Moved {
    Nothing,
    Renamed(usize),
    Dropped(usize),
}

struct Following<'a> {
    environment: &'a Environment,
    before: &'a Catalog,
    after: Catalog,
    old: &'a Object,
    new: &'a Object,
    moved: Moved,
}

impl Catalog {
    /// `edit`, and then an edit for each view that depends on what it changes. `rewrites` says whether events may change.
    pub(super) fn followed(
        &self,
        environment: &Environment,
        edit: Edit,
        moved: Moved,
        rewrites: bool,
    ) -> Result<Vec<Edit>> {
        let (Some(old), Some(new)) = (&edit.old, &edit.new) else { return Ok(vec![edit]) };
        let mut following = Following { environment, before: self, after: self.clone(), old, new, moved };
        following.after.perform(&edit);
        let (mut edits, mut last_id) = (vec![edit.clone()], self.last_id);
        for view in self.dependants([old]) {
            let broken = |error: Error| {
                error
                    .at(None)
                    .within(format!("the change would break {}, so change or drop that first", view.name))
            };
            let mut next = Arc::new(following.reworded(&view).map_err(broken)?);
            following.after.compiles(environment, &next).map_err(broken)?;
            if view.mode.is_some() && !following.has_same_state(&view, &next, rewrites) {
                last_id += 1;
                Arc::make_mut(&mut next).id = ViewId(last_id);
            }
            let edit = self.edit(&view.name, Some(Object::View(next)));
            following.after.perform(&edit);
            edits.push(edit);
        }
        Ok(edits)
    }
}

impl Following<'_> {
    fn reworded(&self, view: &View) -> Result<View> {
        let mut next = view.clone();
        if !self.old.is_read_by(view) {
            return Ok(next);
        }
        let (name, new_name) = (self.old.name(), self.new.name());
        if next.views.remove(name) {
            next.views.insert(new_name.to_owned());
        }
        let planner = Planner::inlining(self.environment, self.before);
        let places = planner.definition(&view.query, &view.streams)?.mentions.places;
        let reword = |columns: &dyn Fn(&mut Vec<String>)| {
            Rewording { name, new_name, columns }.apply(&view.query, &places)
        };
        next.query = match (self.old, self.new, self.moved) {
            (Object::Stream(old), Object::Stream(new), Moved::Renamed(index)) => {
                let was_read = self.reads(self.before, view, old, index)?;
                if index >= view.streams[&old.id]
                    || !was_read && self.reads(&self.after, view, new, index) == Ok(false)
                {
                    return Ok(next);
                }
                reword(&|listed| {
                    let missing = old.columns.iter().take(index + 1).skip(listed.len());
                    listed.extend(missing.map(|column| column.name.clone()));
                })?
            }
            (Object::Stream(old), _, Moved::Dropped(index)) if index < view.streams[&old.id] => {
                if self.reads(self.before, view, old, index)? {
                    return Err(Error::conflict(format!("it reads the column {}", old.columns[index].name)));
                }
                next.streams.insert(old.id, view.streams[&old.id] - 1);
                reword(&|listed| {
                    if index < listed.len() {
                        listed.remove(index);
                    }
                })?
            }
            _ => reword(&|_| ())?,
        };
        let labels = |catalog: &Catalog, view: &View| -> Result<Vec<String>> {
            let columns = Planner::inlining(self.environment, catalog).view(view)?.columns;
            Ok(columns.into_iter().map(|column| column.label).collect())
        };
        let (old, new) = (labels(self.before, view)?, labels(&self.after, &next)?);
        match old == new {
            true => Ok(next),
            false => Err(Error::conflict(format!("its columns would become {}", new.iter().format(", ")))),
        }
    }

    /// Whether the rows of a view depend on the stream's column of this index.
    fn reads(&self, catalog: &Catalog, view: &View, stream: &Stream, index: usize) -> Result<bool> {
        let plan = Planner::inlining(self.environment, catalog).view(view)?.plan;
        let mut read = BTreeMap::new();
        self.environment.optimize_view(plan)?.apply(|plan| {
            if let LogicalPlan::TableScan(scan) = plan
                && let Some(Table::Events(own) | Table::Current(own)) =
                    Source::of(scan).map(|source| &source.table)
            {
                let names = scan.projected_schema.fields().iter().map(|field| field.name().clone());
                read.entry(own.id).or_insert_with(Vec::new).extend(names);
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(read.get(&stream.id).is_some_and(|names| names.contains(&stream.columns[index].name)))
    }

    fn has_same_state(&self, old: &Arc<View>, new: &Arc<View>, rewrites: bool) -> bool {
        let compile = |catalog, view| CompiledView::new(self.environment, catalog, view).ok();
        // The fingerprint of a view in batch mode does not say which columns it reads.
        compile(self.before, old)
            .zip(compile(&self.after, new))
            .is_some_and(|(old, new)| old.fingerprint == new.fingerprint && (new.is_live() || !rewrites))
    }
}
