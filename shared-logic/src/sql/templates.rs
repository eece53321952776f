//! Postgres's date templates, such as `YYYY-MM-DD`, in which Superset writes every time filter.
//!
//! DataFusion's formats are strftime's, where letters stand for themselves. So a constant that holds only
//! the fields below and punctuation can only be meant as a template, and is translated.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Query, Value, visit_expressions_mut,
};

const FIELDS: [(&str, &str); 9] = [
    ("YYYY", "%Y"),
    ("MM", "%m"),
    ("DD", "%d"),
    ("HH24", "%H"),
    ("MI", "%M"),
    ("SS", "%S"),
    (".MS", "%.3f"),
    (".US", "%.6f"),
    ("\"T\"", "T"),
];

pub(super) fn translate(query: &mut Query) {
    let _ = visit_expressions_mut(query, |expr| {
        if let Expr::Function(call) = expr
            && let FunctionArguments::List(list) = &mut call.args
            && let [_, FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(format)))] = &mut list.args[..]
            && let Value::SingleQuotedString(format) = &mut format.value
            && matches!(&*call.name.to_string().to_lowercase(), "to_timestamp" | "to_date" | "to_char")
            && let Some(translated) = strftime(format)
        {
            *format = translated;
        }
        ControlFlow::<()>::Continue(())
    });
}

fn strftime(mut template: &str) -> Option<String> {
    let mut format = String::new();
    while !template.is_empty() {
        let field = FIELDS.iter().find_map(|(name, code)| Some((*code, template.strip_prefix(name)?)));
        let punctuation = template.starts_with([' ', '-', '/', ':', '.', ',']).then(|| template.split_at(1));
        let (piece, rest) = field.or(punctuation)?;
        format += piece;
        template = rest;
    }
    Some(format)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_templates_are_translated() {
        assert_eq!(strftime("YYYY-MM-DD HH24:MI:SS.US").as_deref(), Some("%Y-%m-%d %H:%M:%S%.6f"));
        assert_eq!(strftime("DD.MM.YYYY").as_deref(), Some("%d.%m.%Y"));
        for format in ["%Y-%m-%d", "%d MM", "Mon YYYY", "é"] {
            assert_eq!(strftime(format), None, "{format}");
        }
    }
}
