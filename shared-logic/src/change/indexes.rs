//! Planning `CREATE INDEX` and `DROP INDEX`.
//!
//! An index is a part of its view's state, so the view gets a new id and is computed again. Its meaning stays, and so do
//! the views that read it.

use std::sync::Arc;

use itertools::Itertools;

use super::edit::{Edit, Object};
use super::validate;
use crate::catalog::{Catalog, Index, Mode, View, ViewId};
use crate::{Environment, Error, Result};

impl Catalog {
    /// The index of this name, with its view.
    pub(super) fn index(&self, name: &str) -> Option<(&Arc<View>, &Index)> {
        self.views
            .values()
            .find_map(|view| Some((view, view.indexes.iter().find(|index| index.name == name)?)))
    }

    pub(super) fn create_index(
        &self,
        environment: &Environment,
        view: &str,
        index: &Index,
        if_not_exists: bool,
    ) -> Result<Vec<Edit>> {
        let name = &index.name;
        match self.index(name) {
            Some(_) if if_not_exists => return Ok(Vec::new()),
            Some((view, _)) => {
                return Err(Error::conflict(format!(
                    "{} has an index named {name}: choose another name",
                    view.name
                )));
            }
            None => validate::object_name(name)?,
        }
        let view = self.views.get(view).ok_or_else(|| self.missing("view", view))?;
        if !matches!(view.mode, Some(Mode::Lambda | Mode::Kappa)) {
            return Err(Error::invalid("only a materialized view that is kept current can have an index"));
        }
        if index.columns.is_empty() || !index.columns.iter().all_unique() {
            return Err(Error::invalid(format!("the index {name} needs some columns, each named once")));
        }
        self.with_indexes(environment, view, view.indexes.iter().chain([index]).cloned().collect())
    }

    pub(super) fn drop_index(
        &self,
        environment: &Environment,
        name: &str,
        if_exists: bool,
    ) -> Result<Vec<Edit>> {
        match self.index(name) {
            Some((view, _)) => self.with_indexes(
                environment,
                view,
                view.indexes.iter().filter(|index| index.name != name).cloned().collect(),
            ),
            None if if_exists => Ok(Vec::new()),
            None => Err(Error::invalid(format!(
                "there is no index named {name}: EXPLAIN VIEW lists those of a view"
            ))),
        }
    }

    fn with_indexes(&self, environment: &Environment, view: &View, indexes: Vec<Index>) -> Result<Vec<Edit>> {
        let view = Arc::new(View { id: ViewId(self.last_id + 1), indexes, ..view.clone() });
        self.compiles(environment, &view)?;
        Ok(vec![self.edit(&view.name, Some(Object::View(view.clone())))])
    }
}
