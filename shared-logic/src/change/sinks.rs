//! Planning `CREATE SINK` and `DROP SINK`. A sink belongs to its view, whose id and state stay as they are.

use std::sync::Arc;

use super::edit::{Edit, Object};
use super::validate;
use crate::catalog::{Catalog, Sink, Target, View};
use crate::{Environment, Error, Result, view};

impl Catalog {
    pub(super) fn sink(&self, name: &str) -> Option<(&Arc<View>, &Sink)> {
        self.sinks().find(|(_, sink)| sink.name == name)
    }

    pub(super) fn create_sink(
        &self,
        environment: &Environment,
        name: &str,
        view: &str,
        target: &Target,
        if_not_exists: bool,
    ) -> Result<Vec<Edit>> {
        match self.sink(name) {
            Some(_) if if_not_exists => return Ok(Vec::new()),
            Some(_) => {
                return Err(Error::conflict(format!("a sink named {name} already exists: drop it first")));
            }
            None => validate::object_name(name)?,
        }
        if let Some((_, rival)) = self.sinks().find(|(_, sink)| target.is_mirror() && sink.target == *target)
        {
            return Err(Error::conflict(format!("the sink {} writes there already", rival.name)));
        }
        let mut view = View::clone(self.views.get(view).ok_or_else(|| self.missing("view", view))?);
        view.sinks.push(Sink { id: self.last_id + 1, name: name.to_owned(), target: target.clone() });
        self.check_sinks(environment, &view)?;
        Ok(vec![self.edit(&view.name.clone(), Some(Object::View(Arc::new(view))))])
    }

    pub(super) fn drop_sink(&self, name: &str, if_exists: bool) -> Result<Vec<Edit>> {
        let Some((view, _)) = self.sink(name) else {
            let missing = Error::invalid(format!("there is no sink named {name}: SHOW SINKS lists them"));
            return if if_exists { Ok(Vec::new()) } else { Err(missing) };
        };
        let mut rest = View::clone(view);
        rest.sinks.retain(|sink| sink.name != name);
        Ok(vec![self.edit(&view.name, Some(Object::View(Arc::new(rest))))])
    }

    pub(super) fn check_sinks(&self, environment: &Environment, view: &View) -> Result<()> {
        for Sink { name, target, .. } in &view.sinks {
            if view.mode.is_none() {
                return Err(Error::invalid(format!(
                    "the sink {name} needs {} to be a materialized view",
                    view.name
                )));
            } else if target.is_mirror() {
                view::key_columns(environment, self, view)
                    .map_err(|error| error.within(format!("the sink {name}")))?;
            }
        }
        Ok(())
    }
}
