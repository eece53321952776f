//! Planning `ALTER STREAM`: the stream's next [revision](crate::catalog::Revision), and whether its events are rewritten.

use std::sync::Arc;

use itertools::Itertools;

use super::edit::{Edit, Object};
use super::follow::Moved;
use super::rewording::{mentions, with_column_renamed};
use super::{Change, validate};
use crate::catalog::{Catalog, Column, Revision, Step, Stream, StreamOptions};
use crate::statement::{self, Alteration};
use crate::{Environment, Error, Result};

impl Catalog {
    pub(super) fn add_column(&self, name: &str, column: &Column, if_not_exists: bool) -> Result<Vec<Edit>> {
        let stream = self.alterable(name)?;
        match stream.column(&column.name) {
            Some(_) if if_not_exists => Ok(Vec::new()),
            Some(_) => {
                Err(Error::conflict(format!("the stream {name} already has a column {}", column.name)))
            }
            None if column.not_null => Err(Error::invalid(format!(
                "the added column {} cannot be NOT NULL, because earlier events may have no value for it",
                column.name
            ))),
            None => {
                let mut new = Stream::clone(stream);
                new.columns.push(column.clone());
                Ok(vec![self.edit(name, Some(Object::Stream(validate::stream(new)?)))])
            }
        }
    }

    pub(super) fn alter_stream(
        &self,
        environment: &Environment,
        name: &str,
        alteration: &Alteration,
    ) -> Result<Change> {
        let old = self.alterable(name)?;
        let mut new = Stream::clone(old);
        let (step, moved) = alter(&mut new, alteration)?;
        let mut new = Arc::unwrap_or_clone(validate::stream(new)?);
        if new == **old && step == Step::Keep {
            return Ok(self.change(Vec::new()));
        }
        // Where events come from, and how long they are kept, has no bearing on how they are read.
        let for_reading = |stream: &Stream| StreamOptions {
            retention: None,
            postgres: None,
            table: None,
            ..stream.options.clone()
        };
        if step == Step::Keep && new.columns == old.columns && for_reading(&new) == for_reading(old) {
            return Ok(self.change(vec![self.edit(name, Some(Object::Stream(Arc::new(new))))]));
        }
        let rewrites = match alteration {
            Alteration::Rename { .. } => false,
            Alteration::Drop { .. } | Alteration::Retype { .. } => true,
            Alteration::Require { not_null, .. } => *not_null,
            Alteration::Set(_) => roles(&mut new.options) != roles(&mut old.options.clone()),
        };
        new.revisions.push(Revision { columns: old.columns.clone(), options: old.options.clone(), step });
        let altered = self.edit(name, Some(Object::Stream(Arc::new(new))));
        let edits = self.followed(environment, altered, moved, rewrites)?;
        Ok(Change { rewritten: rewrites.then_some(old.id), ..self.change(edits) })
    }

    pub(super) fn rename(
        &self,
        environment: &Environment,
        kind: &str,
        name: &str,
        to: &str,
    ) -> Result<Vec<Edit>> {
        // As in Postgres, `ALTER TABLE` renames a view too.
        let fits = |object: &Object| {
            object.kind().ends_with(kind) || kind == "table" && object.kind().ends_with("view")
        };
        let object = self.object(name).filter(fits);
        let mut object = object.ok_or_else(|| self.missing(kind, name))?;
        self.check_free(to)?;
        match &mut object {
            Object::Stream(stream) => {
                let stream = Arc::make_mut(stream);
                stream.former_names.push(std::mem::replace(&mut stream.name, to.to_owned()));
            }
            Object::View(view) => to.clone_into(&mut Arc::make_mut(view).name),
            Object::Function(_) => return Err(self.missing(kind, name)),
        }
        self.followed(environment, self.edit(name, Some(object)), Moved::Nothing, false)
    }

    fn alterable(&self, name: &str) -> Result<&Arc<Stream>> {
        self.streams
            .get(name)
            .filter(|stream| stream.frozen.is_none())
            .ok_or_else(|| self.missing("stream", name))
    }
}

fn alter(stream: &mut Stream, alteration: &Alteration) -> Result<(Step, Moved)> {
    let find = |stream: &Stream, name: &str| {
        stream.columns.iter().position(|column| column.name == name).ok_or_else(|| {
            let names = stream.columns.iter().map(|column| &column.name).join(", ");
            Error::invalid(format!(
                "the stream {} has no column {name}: its columns are {names}",
                stream.name
            ))
        })
    };
    match alteration {
        Alteration::Rename { column, to } => {
            let index = find(stream, column)?;
            to.clone_into(&mut stream.columns[index].name);
            let conditions = stream.policies.iter_mut().map(|policy| &mut policy.condition);
            for text in stream.columns.iter_mut().flat_map(|column| &mut column.computed).chain(conditions) {
                *text = with_column_renamed(text, column, to)?;
            }
            for name in roles(&mut stream.options).into_iter().flat_map(|(_, names)| names) {
                if name == column {
                    to.clone_into(name);
                }
            }
            return Ok((Step::Keep, Moved::Renamed(index)));
        }
        Alteration::Drop { column, if_exists: true } if stream.column(column).is_none() => {}
        Alteration::Drop { column, .. } => {
            let index = find(stream, column)?;
            if let Some((option, _)) =
                roles(&mut stream.options).iter().find(|(_, names)| names.contains(column))
            {
                return Err(Error::conflict(format!(
                    "the option {option} names {column}: change that option first"
                )));
            }
            stream.columns.remove(index);
            return Ok((Step::Drop { index }, Moved::Dropped(index)));
        }
        Alteration::Retype { column, kind, using } => {
            let index = find(stream, column)?;
            if std::mem::replace(&mut stream.columns[index].kind, *kind) != *kind || using.is_some() {
                for other in &stream.columns {
                    if let Some(text) = &other.computed
                        && !mentions(text, column)?.is_empty()
                    {
                        return Err(Error::conflict(format!(
                            "the column {} is computed from {column}: drop it first, and add it again afterwards",
                            other.name
                        )));
                    }
                }
                return Ok((Step::Retype { index, using: using.clone() }, Moved::Nothing));
            }
        }
        Alteration::Require { column, not_null } => {
            let index = find(stream, column)?;
            stream.columns[index].not_null = *not_null;
        }
        Alteration::Set(options) => {
            let origin = |options: &StreamOptions| {
                (options.topic.clone(), options.envelope, options.postgres.is_some())
            };
            let before = origin(&stream.options);
            for (name, value) in options {
                statement::set_option(&mut stream.options, name, value.clone())?;
            }
            if origin(&stream.options) != before {
                return Err(Error::invalid(
                    "a stream's topic or envelope cannot change, nor whether it follows Postgres: define a new stream, and copy this one with INSERT … SELECT",
                ));
            }
        }
    }
    Ok((Step::Keep, Moved::Nothing))
}

/// The options that name columns, and so say what stored events mean.
pub(super) fn roles(options: &mut StreamOptions) -> [(&'static str, &mut [String]); 5] {
    [
        ("event_time", options.event_time.as_mut_slice()),
        ("unique_key", &mut options.unique_key),
        ("primary_key", &mut options.primary_key),
        ("version", options.version.as_mut_slice()),
        ("deleted_when", options.deleted_when.as_mut_slice()),
    ]
}
