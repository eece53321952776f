//! Taking stored events through one step of a stream's [revisions](dovetail_shared_logic::catalog::Revision).

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{Field, Schema};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::{Column, Step, Stream, hidden, of_revision};
use itertools::Itertools;
use serde_json::value::RawValue;

use super::Decoder;
use super::computed::Computed;
use super::convert::{convert, to_json};
use super::output::Faults;
use super::rows::Extra;

/// The revision before a decoder's own, and the step from it.
#[derive(Debug)]
pub struct Earlier {
    pub decoder: Decoder,
    step: Step,
    using: Option<Computed>,
}

impl Earlier {
    pub fn of(stream: &Stream) -> Result<Option<Self>> {
        let Some(step) = stream.revisions.last().map(|revision| revision.step.clone()) else {
            return Ok(None);
        };
        let before = stream.at(stream.revision() - 1);
        let using = match &step {
            Step::Retype { index, using: Some(text) } => Some(Computed::new(
                &before,
                (0..before.columns.len()).collect(),
                *index,
                &stream.columns[*index],
                text,
            )),
            _ => None,
        };
        Ok(Some(Self { decoder: Decoder::new(Arc::new(before))?, step, using }))
    }

    pub fn check(&self) -> Result<()> {
        self.using.iter().try_for_each(|using| using.expression.clone().map(drop))
    }

    /// `events` have every column of this revision. A value that does not convert becomes NULL: its row is added to
    /// `faults`, and the value to `_extra`.
    pub fn advance(&self, next: &Decoder, events: &RecordBatch, faults: &mut Faults) -> Result<RecordBatch> {
        let before = &self.decoder.stream.columns;
        let mut values = before.iter().map(|column| events[column.name.as_str()].clone()).collect_vec();
        let mut extra = events.column_by_name(hidden::EXTRA).cloned();
        match self.step {
            Step::Keep => {}
            Step::Drop { index } => {
                values.remove(index);
                // Events from before the column was added have it as an undeclared field.
                extra = extra.map(|extra| without_field(&extra, &before[index].name));
            }
            Step::Retype { index, .. } => {
                let (column, mut failed) = (&next.stream.columns[index], Faults::new());
                let converted = match &self.using {
                    Some(using) => using.evaluate(next, &values, &mut failed)?,
                    None => convert(&values[index], column, &next.time, &mut failed)?,
                };
                let old = std::mem::replace(&mut values[index], converted);
                if let Some(extra) = extra.as_mut().filter(|_| !failed.is_empty()) {
                    *extra = with_field(extra, column, &old, &failed)?;
                }
                faults.extend(failed);
            }
        }
        let declared = next.stream.columns.iter().map(Column::field).zip(values);
        let others = events.schema_ref().fields().iter().zip(events.columns());
        let others = others.filter(|(field, _)| hidden::ALL.contains(&field.name().as_str()));
        let others = others.map(|(field, values)| {
            let values = extra.as_ref().filter(|_| field.name() == hidden::EXTRA).unwrap_or(values);
            (Field::clone(field), values.clone())
        });
        let (fields, values): (Vec<_>, Vec<_>) = declared.chain(others).unzip();
        Ok(RecordBatch::try_new(of_revision(&Schema::new(fields), next.stream.revision()), values)?)
    }
}

/// `extra` with one more field in the `chosen` rows.
fn with_field(extra: &ArrayRef, column: &Column, values: &ArrayRef, chosen: &Faults) -> Result<ArrayRef> {
    let (key, json) = (Extra::key(&column.name), to_json(values)?);
    let extended = extra.as_string::<i32>().iter().enumerate().map(|(row, extra)| {
        if !chosen.contains_key(&row) || json.is_null(row) {
            return extra.map(str::to_owned);
        }
        let others =
            extra.and_then(|extra| extra.strip_suffix('}')).map_or("{".into(), |open| format!("{open},"));
        Some(format!("{others}{key}{}}}", json.value(row)))
    });
    Ok(Arc::new(extended.collect::<StringArray>()))
}

fn without_field(extra: &ArrayRef, name: &str) -> ArrayRef {
    let key = Extra::key(name);
    let rest = extra.as_string::<i32>().iter().map(|extra| {
        let extra = extra?;
        let fields = extra.contains(&key).then(|| serde_json::from_str::<BTreeMap<String, &RawValue>>(extra));
        let Some(Ok(mut fields)) = fields else { return Some(Cow::Borrowed(extra)) };
        fields.remove(name);
        serde_json::to_string(&fields).ok().filter(|_| !fields.is_empty()).map(Cow::Owned)
    });
    Arc::new(rest.collect::<StringArray>())
}
