//! Columns that are not read from the input: computed ones, and those added after an event was stored.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::physical_expr::PhysicalExpr;
use jiter::Jiter;

use super::column::{Builder, Value};
use super::convert::convert;
use super::dialect::Dialect;
use super::output::{Fault, Faults};
use super::{Decoder, object};
use dovetail_shared_logic::catalog::{Column, Stream, hidden, of_revision};
use dovetail_shared_logic::{Result, sql};

#[derive(Debug)]
pub struct Computed {
    pub index: usize,
    /// What the expression may read: the sent columns and the computed ones before it.
    inputs: Vec<usize>,
    schema: SchemaRef,
    /// An error here is of SQL that an earlier release took. It must not keep stored events from being read.
    pub expression: Result<Arc<dyn PhysicalExpr>>,
}

impl Computed {
    pub fn compile(stream: &Stream) -> Vec<Self> {
        let columns = &stream.columns;
        let compile = |index: usize, text: &str| {
            let inputs =
                (0..columns.len()).filter(|&input| input < index || columns[input].computed.is_none());
            Self::new(stream, inputs.collect(), index, &columns[index], text)
        };
        let computed = columns.iter().enumerate();
        computed.filter_map(|(index, column)| Some(compile(index, column.computed.as_ref()?))).collect()
    }

    /// `text` reads the columns of `stream` at `inputs`, and gives the values of `column`, which is to have `index`.
    pub fn new(stream: &Stream, inputs: Vec<usize>, index: usize, column: &Column, text: &str) -> Self {
        let schema =
            Arc::new(Schema::new(Vec::from_iter(inputs.iter().map(|&input| stream.columns[input].field()))));
        let expression = sql::row_expression(text, stream, &schema, &column.kind.data_type())
            .map_err(|error| error.within(format_args!("computed column \"{}\"", column.name)));
        Self { index, inputs, schema, expression }
    }

    /// Rows on which the expression fails become NULL, and are added to `faults`.
    pub fn evaluate(&self, decoder: &Decoder, columns: &[ArrayRef], faults: &mut Faults) -> Result<ArrayRef> {
        let column = &decoder.stream.columns[self.index];
        let inputs = self.inputs.iter().map(|&input| columns[input].clone()).collect();
        let mut parts = Vec::new();
        self.bisect(&RecordBatch::try_new(self.schema.clone(), inputs)?, 0, column, &mut parts, faults);
        let values = match &parts[..] {
            [only] => only.clone(),
            parts => concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
        };
        convert(&values, column, &decoder.time, faults)
    }

    /// An expression fails for a whole batch, so halving it is the way to the rows at fault.
    fn bisect(
        &self,
        batch: &RecordBatch,
        first: usize,
        column: &Column,
        parts: &mut Vec<ArrayRef>,
        faults: &mut Faults,
    ) {
        let rows = batch.num_rows();
        let values = self
            .expression
            .clone()
            .and_then(|expression| Ok(expression.evaluate(batch)?.into_array(rows)?));
        match values {
            Ok(values) => parts.push(values),
            Err(_) if rows > 1 => {
                let half = rows / 2;
                self.bisect(&batch.slice(0, half), first, column, parts, faults);
                self.bisect(&batch.slice(half, rows - half), first + half, column, parts, faults);
            }
            Err(error) => {
                if rows == 1 {
                    let message = format!("it cannot be computed ({error}): mend what it reads");
                    faults.entry(first).or_insert_with(|| Fault::in_column(column, message));
                }
                parts.push(new_null_array(&column.kind.data_type(), rows));
            }
        }
    }
}

pub fn complete(decoder: &Decoder, stored: &RecordBatch) -> Result<RecordBatch> {
    let declared = &decoder.stream.columns;
    let lacks = |index: &usize| stored.column_by_name(&declared[*index].name).is_none();
    let added: Vec<usize> = (0..declared.len()).filter(lacks).collect();
    if added.is_empty() {
        return Ok(stored.clone());
    }
    let mut columns = Vec::new();
    for (index, column) in declared.iter().enumerate() {
        columns.push(match (stored.column_by_name(&column.name), stored.column_by_name(hidden::EXTRA)) {
            (Some(values), _) => cast(values, &column.kind.data_type())?,
            (None, Some(extras)) if column.computed.is_none() => from_extra(decoder, index, extras)?,
            (None, _) => new_null_array(&column.kind.data_type(), stored.num_rows()),
        });
    }
    for computed in decoder.computed.iter().filter(|computed| added.contains(&computed.index)) {
        columns[computed.index] = computed.evaluate(decoder, &columns, &mut Faults::new())?;
    }
    let (mut fields, mut arrays) = (stored.schema_ref().fields().to_vec(), stored.columns().to_vec());
    for index in added {
        fields.push(Arc::new(declared[index].field()));
        arrays.push(columns[index].clone());
    }
    Ok(RecordBatch::try_new(of_revision(&Schema::new(fields), decoder.stream.revision()), arrays)?)
}

fn from_extra(decoder: &Decoder, index: usize, extras: &ArrayRef) -> Result<ArrayRef> {
    let column = &decoder.stream.columns[index];
    let name = super::fold(&column.name);
    let mut builder = Builder::new(column.kind, &decoder.time);
    for (row, extra) in cast(extras, &DataType::Utf8)?.as_string::<i32>().iter().enumerate() {
        if extra.is_some_and(|extra| push_field(decoder, extra, &name, &mut builder).is_none())
            || builder.len() != row + 1
        {
            builder.truncate(row);
            builder.push_null();
        }
    }
    builder.finish()
}

/// Appends the value of each field whose folded name is `name`. `None` if one does not convert.
fn push_field(decoder: &Decoder, extra: &str, name: &str, builder: &mut Builder) -> Option<()> {
    let mut jiter = Jiter::new(extra.as_bytes());
    let mut field = jiter.next_object().ok()?;
    while let Some(known) = field {
        let wanted = if known.is_ascii() {
            known.trim().eq_ignore_ascii_case(name)
        } else {
            super::fold(known) == name
        };
        if !wanted {
            jiter.next_skip().ok()?;
        } else if let Some(dialect) = Dialect::tagged(extra.as_bytes().get(jiter.current_index()..)?) {
            let (mark, mut scratch) = (decoder.stream.options.decimal_mark, String::new());
            let text = dialect.read(jiter.next_str().ok()?.as_bytes(), builder.kind(), mark, &mut scratch);
            builder.push(Value::Scalar(text.ok()??)).ok()?;
        } else {
            builder.push(object::value(&mut jiter, builder.kind()).ok()??).ok()?;
        }
        field = jiter.next_key().ok()?;
    }
    Some(())
}
