//! The names of columns that have no `AS`.

use datafusion::sql::sqlparser::ast::{
    self, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Value,
};
use itertools::Itertools;

use super::scope::Scope;

/// A name as SQL reads it: in lower case, unless it has quotes.
pub(crate) fn folded(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_ascii_lowercase() }
}

pub(crate) fn parts(name: &ast::ObjectName) -> Vec<String> {
    name.0.iter().map(|part| part.as_ident().map_or_else(|| part.to_string(), folded)).collect()
}

/// What Postgres calls the column.
pub(super) fn postgres_name(expr: &Expr) -> String {
    own_name(expr).or_else(|| last_resort(expr)).unwrap_or_else(|| "?column?".into())
}

fn own_name(expr: &Expr) -> Option<String> {
    let name = match expr {
        Expr::Identifier(name) => return Some(folded(name)),
        Expr::CompoundIdentifier(names) => return names.last().map(folded),
        Expr::Function(call) => return parts(&call.name).pop(),
        Expr::Nested(expr) | Expr::Cast { expr, .. } | Expr::Collate { expr, .. } => return own_name(expr),
        Expr::Case { else_result, .. } => return own_name(else_result.as_ref()?),
        Expr::CompoundFieldAccess { root, access_chain } => {
            let mut fields = access_chain.iter().filter_map(|step| match step {
                ast::AccessExpr::Dot(field) => Some(field),
                ast::AccessExpr::Subscript(_) => None,
            });
            return own_name(fields.next_back().unwrap_or(root));
        }
        Expr::Subquery(query) => {
            return match query.body.as_select()?.projection.first()? {
                ast::SelectItem::UnnamedExpr(expr) => Some(postgres_name(expr)),
                ast::SelectItem::ExprWithAlias { alias, .. } => Some(folded(alias)),
                _ => None,
            };
        }
        Expr::Trim { trim_where: Some(ast::TrimWhereField::Leading), .. } => "ltrim",
        Expr::Trim { trim_where: Some(ast::TrimWhereField::Trailing), .. } => "rtrim",
        Expr::Trim { .. } => "btrim",
        Expr::Substring { shorthand: true, .. } => "substr",
        Expr::Substring { .. } => "substring",
        Expr::AtTimeZone { .. } => "timezone",
        Expr::Extract { .. } => "extract",
        Expr::Ceil { .. } => "ceil",
        Expr::Floor { .. } => "floor",
        Expr::Position { .. } => "position",
        Expr::Overlay { .. } => "overlay",
        Expr::Exists { negated: false, .. } => "exists",
        Expr::Array(_) => "array",
        Expr::Tuple(_) => "row",
        _ => return None,
    };
    Some(name.into())
}

fn last_resort(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Nested(expr) => last_resort(expr),
        Expr::Cast { data_type, .. } | Expr::TypedString(ast::TypedString { data_type, .. }) => {
            Some(type_name(data_type))
        }
        Expr::Case { .. } => Some("case".into()),
        Expr::Interval(_) => Some("interval".into()),
        _ => None,
    }
}

fn type_name(kind: &ast::DataType) -> String {
    let written = kind.to_string().to_lowercase();
    let name = written.split(['(', '[']).next().unwrap_or_default();
    let name = match name {
        "smallint" => "int2",
        "int" | "integer" => "int4",
        "bigint" => "int8",
        "real" => "float4",
        "float" | "double" | "double precision" => "float8",
        "decimal" | "dec" => "numeric",
        "boolean" => "bool",
        "char" | "character" => "bpchar",
        "character varying" => "varchar",
        _ if name.starts_with("timestamp") && written.contains("with time") => "timestamptz",
        _ => name.split(' ').next().unwrap_or_default(),
    };
    name.into()
}

impl Scope<'_> {
    /// What the column is called over HTTP and in a view: `units`, or `sum(sales.units)`.
    pub fn label(&self, expr: &Expr) -> String {
        match expr {
            Expr::Nested(inner) => self.label(inner),
            _ => self.column_named(expr).map_or_else(|| self.spelled(expr), |(_, label)| label),
        }
    }

    fn column_named(&self, expr: &Expr) -> Option<(Option<String>, String)> {
        let column = match expr {
            Expr::Identifier(name) => self.find(None, &folded(name)),
            Expr::CompoundIdentifier(names) if let [.., table, name] = &names[..] => {
                self.find(Some(&folded(table)), &folded(name))
            }
            _ => return None,
        };
        column.ok()?.map(|column| (column.table, column.label))
    }

    #[recursive::recursive]
    fn spelled(&self, expr: &Expr) -> String {
        let of = |expr: &Expr| self.spelled(expr);
        let not = |negated: &bool| if *negated { "NOT " } else { "" };
        if let Some((table, label)) = self.column_named(expr) {
            return table.into_iter().chain([label]).join(".");
        }
        match expr {
            Expr::Nested(expr) | Expr::Cast { expr, .. } => of(expr),
            Expr::Value(value) | Expr::TypedString(ast::TypedString { value, .. }) => {
                constant(&value.value, "")
            }
            Expr::UnaryOp { op: ast::UnaryOperator::Minus, expr } => match &**expr {
                Expr::Value(value) => constant(&value.value, "-"),
                _ => format!("(- {})", of(expr)),
            },
            Expr::UnaryOp { op: ast::UnaryOperator::Not, expr } => format!("NOT {}", of(expr)),
            Expr::BinaryOp { left, op: ast::BinaryOperator::NotEq, right } => {
                format!("{} != {}", of(left), of(right))
            }
            Expr::BinaryOp { left, op, right } => format!("{} {op} {}", of(left), of(right)),
            Expr::IsNull(expr) => format!("{} IS NULL", of(expr)),
            Expr::IsNotNull(expr) => format!("{} IS NOT NULL", of(expr)),
            Expr::Like { expr, negated, pattern, .. } => {
                format!("{} {}LIKE {}", of(expr), not(negated), of(pattern))
            }
            Expr::Extract { field, expr, .. } => format!("date_part(Utf8(\"{field}\"),{})", of(expr)),
            Expr::Floor { expr, .. } => format!("floor({})", of(expr)),
            Expr::Ceil { expr, .. } => format!("ceil({})", of(expr)),
            Expr::Case { operand, conditions, else_result, .. } => {
                let branches = conditions
                    .iter()
                    .map(|when| format!("WHEN {} THEN {}", of(&when.condition), of(&when.result)));
                let otherwise = else_result.iter().map(|value| format!("ELSE {}", of(value)));
                format!(
                    "CASE {} END",
                    operand.iter().map(|operand| of(operand)).chain(branches).chain(otherwise).join(" ")
                )
            }
            Expr::Function(call) => self.spelled_call(call),
            _ => expr.to_string(),
        }
    }

    fn spelled_call(&self, call: &ast::Function) -> String {
        let name = parts(&call.name).pop().unwrap_or_default();
        let FunctionArguments::List(list) = &call.args else { return format!("{name}()") };
        let mut args = list.args.iter().map(|arg| match arg {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => self.spelled(expr),
            _ => arg.to_string(),
        });
        let distinct = if list.duplicate_treatment == Some(ast::DuplicateTreatment::Distinct) {
            "DISTINCT "
        } else {
            ""
        };
        let mut label = vec![format!("{name}({distinct}{})", args.join(","))];
        label.extend(call.filter.iter().map(|filter| format!("FILTER (WHERE {})", self.spelled(filter))));
        let inner = list.clauses.iter().flat_map(|clause| match clause {
            ast::FunctionArgumentClause::OrderBy(keys) => &keys[..],
            _ => &[],
        });
        let keys = inner.chain(&call.within_group).map(|key| {
            let is_ascending = key.options.asc.unwrap_or(true);
            let nulls = if key.options.nulls_first.unwrap_or(!is_ascending) { "FIRST" } else { "LAST" };
            format!("{} {} NULLS {nulls}", self.spelled(&key.expr), if is_ascending { "ASC" } else { "DESC" })
        });
        let keys = keys.collect_vec().join(", ");
        if !keys.is_empty() {
            label.push(format!(
                "{} [{keys}]",
                if call.within_group.is_empty() { "ORDER BY" } else { "WITHIN GROUP" }
            ));
        }
        label.extend(call.over.iter().map(|window| format!("OVER {window}")));
        label.join(" ")
    }
}

fn constant(value: &Value, sign: &str) -> String {
    match value {
        Value::Number(digits, _) if let Ok(number) = digits.parse::<i64>() => {
            format!("Int64({sign}{number})")
        }
        Value::Number(digits, _) if let Ok(number) = digits.parse::<f64>() => {
            format!("Float64({sign}{number})")
        }
        Value::SingleQuotedString(text) => format!("Utf8(\"{text}\")"),
        Value::Boolean(value) => format!("Boolean({value})"),
        _ => format!("{sign}{value}"),
    }
}
