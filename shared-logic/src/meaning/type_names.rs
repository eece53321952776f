//! The names of types, as replies and messages give them.

use arrow::datatypes::{DataType, Field};

use super::{is_json, is_unconstrained};

/// The SQL name of a result's column's type.
pub fn column_type(field: &Field) -> String {
    if is_json(field) { "JSON".into() } else { type_name(field.data_type()) }
}

/// The SQL name of an Arrow type.
pub fn type_name(data_type: &DataType) -> String {
    use DataType::*;
    match data_type {
        Null => "NULL".into(),
        Boolean => "BOOLEAN".into(),
        Int8 | Int16 | Int32 | UInt8 | UInt16 => "INT".into(),
        Int64 | UInt32 | UInt64 => "BIGINT".into(),
        Float16 | Float32 | Float64 => "DOUBLE".into(),
        _ if is_unconstrained(data_type) => "DECIMAL".into(),
        Decimal32(p, s) | Decimal64(p, s) | Decimal128(p, s) | Decimal256(p, s) => {
            format!("DECIMAL({p}, {s})")
        }
        Utf8 | LargeUtf8 | Utf8View => "TEXT".into(),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "BYTEA".into(),
        Date32 | Date64 => "DATE".into(),
        Time32(_) | Time64(_) => "TIME".into(),
        Timestamp(..) => "TIMESTAMP".into(),
        Duration(_) | Interval(_) => "INTERVAL".into(),
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _) => {
            format!("{}[]", type_name(item.data_type()))
        }
        Dictionary(_, values) => type_name(values),
        RunEndEncoded(_, values) => type_name(values.data_type()),
        Struct(_) => "STRUCT".into(),
        Map(..) => "MAP".into(),
        Union(..) => "JSON".into(),
    }
}
