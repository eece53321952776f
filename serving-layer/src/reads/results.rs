//! The JSON reply of a query. It is built in memory, so its size is limited.

use dovetail_formats::results::{Rows, write_value};
use dovetail_shared_logic::{Result, meaning};
use futures::TryStreamExt;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::host::limits::{Limits, Share};
use crate::host::position::ReplyPosition;
use crate::reads::queries::Outcome;

#[derive(Serialize, ToSchema)]
struct Column {
    name: String,
    r#type: String,
}

/// The result of a statement.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what `document` writes piece by piece")]
pub(crate) struct Answer {
    columns: Vec<Column>,
    rows: Vec<Vec<Value>>,
    position: ReplyPosition,
    /// The materialized views that were read.
    views: Vec<String>,
    /// What the user of a statement should know, if anything.
    notices: Option<Vec<String>>,
}

/// A result this small is never refused: it may report a change that is already made.
const FREE_BYTES: usize = 64 << 10;

/// `columns`, `rows`, `position`, `views` and any `notices`. `memory` grows with the result.
pub(crate) async fn document(outcome: Outcome, limits: &Limits, memory: &mut Share) -> Result<Vec<u8>> {
    let Outcome { rows: mut batches, position, views, notices } = outcome;
    let schema = batches.schema();
    let columns: Vec<_> = schema
        .fields()
        .iter()
        .map(|field| Column { name: field.name().clone(), r#type: meaning::column_type(field) })
        .collect();
    let mut out = br#"{"columns":"#.to_vec();
    write_value(&columns, &mut out);
    out.extend_from_slice(br#","rows":"#);
    let mut rows = Rows::open(&mut out, limits.result_rows, limits.result_bytes);
    while let Some(batch) = batches.try_next().await? {
        rows.write(&batch)?;
        if rows.bytes() > FREE_BYTES {
            memory.grow_to(rows.bytes())?;
        }
    }
    rows.close();
    out.extend_from_slice(br#","position":"#);
    write_value(&position, &mut out);
    out.extend_from_slice(br#","views":"#);
    write_value(&views, &mut out);
    if !notices.is_empty() {
        out.extend_from_slice(br#","notices":"#);
        write_value(&notices, &mut out);
    }
    out.push(b'}');
    Ok(out)
}
