//! Turns a client's catalog query into one that DataFusion can plan.
//!
//! Parameters, settings and object names become literals here, so the plan needs nothing of the session.
//! datafusion-pg-catalog's rules then deal with Postgres's operators and qualified function names.

use std::ops::ControlFlow;

use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    Array, CaseWhen, DataType, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Query,
    Select, SelectItem, SetExpr, Statement, Value, VisitMut, VisitorMut, visit_expressions,
    visit_expressions_mut,
};
use datafusion_postgres::datafusion_pg_catalog::sql::rules::{
    AliasDuplicatedProjectionRewrite, FixArrayLiteral, RewriteArrayAnyAllOperation, RewritePgCatalogOperator,
    SqlStatementRewriteRule, StripCallableQualifier, StripCollate,
};
use dovetail_shared_logic::catalog::Catalog;
use dovetail_shared_logic::{Error, Result, statement};

use super::absent::{self, literal};
use super::tables::{OWNER, Relation, relations};
use super::{folded, last_part};
use crate::postgres::query::parameter_number;
use crate::postgres::settings::{SERVER_VERSION, Settings};

const TYPE_OID: &str = "(SELECT max(oid) FROM pg_type WHERE $1 IN (typname, format_type(oid, -1)))";

/// Stands in for asyncpg's recursive search for the parts of types. A parameter's type has one part at most, an array's
/// element. The driver wants the one-byte columns as bytes.
const TYPE_PARTS: &str = "SELECT t.oid, 'pg_catalog' AS ns, t.typname AS name, CAST(t.typtype AS BYTEA) AS kind, \
    CAST(NULL AS INT) AS basetype, t.typelem AS elemtype, CAST(t.typdelim AS BYTEA) AS elemdelim, \
    CAST(NULL AS INT) AS range_subtype, CAST(NULL AS TEXT) AS attrtypoids, CAST(NULL AS TEXT) AS attrnames, 0 AS depth, \
    CAST(NULL AS TEXT) AS basetype_name, format_type(t.typelem, -1) AS elemtype_name, CAST(NULL AS TEXT) AS range_subtype_name \
    FROM pg_type t WHERE t.oid = ANY($1)";

/// The columns of `pg_type` that name a function. In Postgres they are oids that print as names; here they are the names.
const FUNCTION_COLUMNS: [&str; 4] = ["typinput", "typoutput", "typreceive", "typsend"];

/// Whether a call of this function makes a query without tables one about the catalog.
pub(super) fn is_system_function(name: &str) -> bool {
    ["pg_", "has_", "to_reg", "current_schema"].iter().any(|prefix| name.starts_with(prefix))
        || matches!(name, "version" | "user" | "session_user" | "format_type" | "quote_ident" | "set_config")
        || matches!(name, "current_user" | "current_database" | "current_catalog" | "current_setting")
}

pub(super) fn plannable(
    mut query: Box<Query>,
    catalog: &Catalog,
    settings: &Settings,
    params: &[ScalarValue],
) -> Result<Statement> {
    let mut rewriter =
        Rewriter { relations: relations(catalog, &settings.caller).collect(), settings, params };
    if let ControlFlow::Break(error) = query.visit(&mut rewriter) {
        return Err(error);
    }
    let rules: [&dyn SqlStatementRewriteRule; 6] = [
        &AliasDuplicatedProjectionRewrite,
        &RewriteArrayAnyAllOperation,
        &StripCallableQualifier,
        &FixArrayLiteral,
        &StripCollate,
        &RewritePgCatalogOperator,
    ];
    Ok(rules.iter().fold(Statement::Query(query), |statement, rule| rule.rewrite(statement)))
}

struct Rewriter<'a> {
    relations: Vec<Relation<'a>>,
    settings: &'a Settings,
    params: &'a [ScalarValue],
}

impl VisitorMut for Rewriter<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        if query
            .with
            .iter()
            .flat_map(|with| &with.cte_tables)
            .any(|cte| cte.alias.name.value == "typeinfo_tree")
        {
            match statement::parse_expr(&format!("({TYPE_PARTS})")) {
                Ok(Expr::Subquery(parts)) => *query = *parts,
                other => return other.err().map_or(ControlFlow::Continue(()), ControlFlow::Break),
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        absent::name_columns(select);
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        absent::strip_if_empty(select);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        if absent::is_stripped(query) {
            query.order_by = None;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        // Grafana takes the search path apart with subscripts on a table function.
        if let Expr::InSubquery { expr: schema, subquery, negated } = expr
            && subquery.to_string().contains("string_to_array(current_setting('search_path')")
        {
            *expr = Expr::InList { expr: schema.clone(), list: vec![text("public")], negated: *negated };
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        match self.replacement(expr) {
            Ok(Some(replacement)) => *expr = replacement,
            Ok(None) => {}
            Err(error) => return ControlFlow::Break(error),
        }
        ControlFlow::Continue(())
    }
}

impl Rewriter<'_> {
    fn replacement(&self, expr: &mut Expr) -> Result<Option<Expr>> {
        if let Some(number) = parameter_number(expr) {
            let value = number.checked_sub(1).and_then(|index| self.params.get(index));
            return constant(value.ok_or_else(|| Error::invalid(format!("${number} has no value")))?)
                .map(Some);
        }
        Ok(match expr {
            Expr::Identifier(name) if folded(name) == "current_schema" => Some(text("public")),
            Expr::Function(call) => self.call(call)?,
            Expr::BinaryOp { left, right, .. } => {
                compare_by_name(left, right);
                compare_by_name(right, left);
                None
            }
            Expr::Cast { expr, data_type, .. } => self.cast(expr, &type_name(data_type))?,
            Expr::Subquery(query) if absent::is_stripped(query) => Some(literal(Value::Null)),
            Expr::Exists { subquery, negated } if absent::is_stripped(subquery) => {
                Some(literal(Value::Boolean(*negated)))
            }
            Expr::Subquery(query) => {
                aggregate_single_value(query)?;
                None
            }
            Expr::Case { conditions, else_result, .. } => {
                let mut results = conditions.iter().map(|when| &when.result).chain(else_result.as_deref());
                results.all(is_null).then(|| literal(Value::Null))
            }
            Expr::Like { pattern, escape_char, .. } | Expr::ILike { pattern, escape_char, .. } => {
                let escape = escape_char.take().and_then(|escape| escape.into_string()?.chars().next());
                if let Some(escape) = escape {
                    escape_with_backslash(pattern, escape);
                }
                None
            }
            _ => None,
        })
    }

    fn call(&self, call: &Function) -> Result<Option<Expr>> {
        let arguments = arguments(call);
        let unknown = || statement::parse_expr("CAST(NULL AS TEXT)");
        Ok(Some(match (last_part(&call.name).as_str(), &arguments[..]) {
            ("version", []) => {
                text(&format!("PostgreSQL {SERVER_VERSION} (Dovetail {})", env!("CARGO_PKG_VERSION")))
            }
            ("user" | "current_user" | "session_user", []) => text(&self.settings.user),
            ("current_database" | "current_catalog", []) => text(&self.settings.database),
            ("pg_backend_pid", []) => number(self.settings.process),
            ("pg_is_in_recovery", []) => literal(Value::Boolean(false)),
            // asyncpg's pool gives up its locks, and turns JIT off around its questions about types.
            ("pg_advisory_unlock_all", []) => text(""),
            ("set_config", [name, value, _]) if text_of(name) == Some("jit") => (*value).clone(),
            ("pg_get_userbyid", [_]) => text(OWNER),
            ("current_setting", [name, rest @ ..]) => match text_of(name).map(|name| self.settings.get(name))
            {
                Some(Ok((_, value))) => text(value),
                Some(Err(failure)) if rest != [&literal(Value::Boolean(true))] => {
                    return Err(Error::invalid(failure.message));
                }
                None if !is_null(name) => {
                    return Err(Error::invalid("current_setting takes a constant name"));
                }
                _ => unknown()?,
            },
            ("pg_table_is_visible", [oid]) => {
                self.look_up(oid, |r| literal(Value::Boolean(r.is_visible())))?
            }
            ("pg_get_viewdef", [oid, ..]) => {
                self.look_up(oid, |r| r.query.map_or(literal(Value::Null), text))?
            }
            ("to_regclass", [name]) => {
                text_of(name).and_then(|name| self.oid(name)).unwrap_or(literal(Value::Null))
            }
            ("to_regtype", [name]) => template(TYPE_OID, name)?,
            ("pg_type_is_visible" | "pg_function_is_visible", [_]) => literal(Value::Boolean(true)),
            (
                "has_table_privilege"
                | "has_any_column_privilege"
                | "has_schema_privilege"
                | "has_database_privilege",
                [.., privilege],
            ) => template("regexp_like($1, 'select|usage|connect', 'i')", privilege)?,
            ("array", []) => match &call.args {
                FunctionArguments::Subquery(query) if absent::is_stripped(query) => {
                    statement::parse_expr("CAST(ARRAY[] AS TEXT[])")?
                }
                _ => return Ok(None),
            },
            // There are no comments, defaults or constraints, and sizes are not known here.
            ("obj_description" | "col_description" | "shobj_description" | "pg_size_pretty", _)
            | ("pg_get_expr" | "pg_get_constraintdef" | "pg_get_indexdef", _)
            | ("pg_get_function_result" | "pg_get_function_arguments", _) => unknown()?,
            ("pg_table_size" | "pg_relation_size" | "pg_total_relation_size" | "pg_database_size", [_]) => {
                statement::parse_expr("CAST(NULL AS BIGINT)")?
            }
            ("array_to_string", [list, ..]) if reads_options(list) => unknown()?,
            _ => return Ok(None),
        }))
    }

    /// The `reg` types turn a name into an oid, and an oid into a name when they are cast on to text.
    fn cast(&self, operand: &Expr, to: &str) -> Result<Option<Expr>> {
        let is_text = matches!(to, "text" | "varchar" | "name");
        if let Expr::Cast { expr: oid, data_type, .. } = operand
            && is_text
        {
            return match type_name(data_type).as_str() {
                "regclass" => self.look_up(oid, |relation| text(&relation.sql_name())).map(Some),
                "regtype" => template("format_type(CAST($1 AS INT), -1)", oid).map(Some),
                _ => Ok(None),
            };
        }
        let Some(name) = text_of(operand) else {
            return (to == "name").then(|| template("CAST($1 AS TEXT)", operand)).transpose();
        };
        let name = name.strip_prefix("pg_catalog.").unwrap_or(name);
        Ok(Some(match to {
            _ if is_text => operand.clone(),
            _ if name.parse::<u32>().is_ok() => return Ok(None),
            // The catalog does not list its own tables.
            "regclass" if name.starts_with("pg_") => self.oid(name).unwrap_or(number(0)),
            "regclass" => self
                .oid(name)
                .ok_or_else(|| Error::not_found(format!("there is no stream or view {name:?}")))?,
            "regtype" => template(TYPE_OID, operand)?,
            "regnamespace" => template("(SELECT max(oid) FROM pg_namespace WHERE nspname = $1)", operand)?,
            // Columns of this type hold names.
            "regproc" => text(name),
            _ => return Ok(None),
        }))
    }

    fn oid(&self, name: &str) -> Option<Expr> {
        let names = match statement::parse_expr(name).ok()? {
            Expr::Identifier(name) => ["public".into(), folded(&name)],
            Expr::CompoundIdentifier(names) => {
                names.iter().map(folded).collect::<Vec<_>>().try_into().ok()?
            }
            _ => return None,
        };
        let found = self.relations.iter().find(|relation| names == [relation.schema, relation.name]);
        found.map(|relation| number(relation.oid))
    }

    /// A `CASE` that gives a value for the relation with this oid.
    fn look_up(&self, oid: &Expr, value: impl Fn(&Relation) -> Expr) -> Result<Expr> {
        let case =
            |relation: &Relation| CaseWhen { condition: number(relation.oid), result: value(relation) };
        Ok(Expr::Case {
            case_token: AttachedToken::empty(),
            end_token: AttachedToken::empty(),
            operand: Some(Box::new(template("CAST($1 AS BIGINT)", oid)?)),
            conditions: self.relations.iter().map(case).collect(),
            else_result: None,
        })
    }
}

/// If `column` names a function, turns the oid that it is compared with into a name too.
fn compare_by_name(column: &Expr, oid: &mut Expr) {
    let name = match column {
        Expr::Identifier(name) => Some(name),
        Expr::CompoundIdentifier(names) => names.last(),
        _ => None,
    };
    if !name.is_some_and(|name| FUNCTION_COLUMNS.contains(&folded(name).as_str())) {
        return;
    }
    if *oid == number(0) {
        *oid = text("-");
    } else if let Expr::CompoundIdentifier(names) = oid
        && let Some(name) = names.last_mut().filter(|name| folded(name) == "oid")
    {
        name.value = "proname".into();
    }
}

/// DataFusion joins a correlated subquery to its outer query only if it is an aggregate. A subquery that
/// stands for a value has one row at most, which is its own maximum.
fn aggregate_single_value(query: &mut Query) -> Result<()> {
    if let (None, None, SetExpr::Select(select)) = (&query.limit_clause, &query.order_by, &mut *query.body)
        && select.selection.is_some()
        && !absent::is_grouped(select)
        && !absent::gives_one_row(select)
        && let [SelectItem::UnnamedExpr(value) | SelectItem::ExprWithAlias { expr: value, .. }] =
            &mut select.projection[..]
    {
        *value = template("max($1)", value)?;
    }
    Ok(())
}

/// DataFusion's `LIKE` knows no other escape character.
fn escape_with_backslash(pattern: &mut Expr, escape: char) {
    let _ = visit_expressions_mut(pattern, |expr| {
        if let Some(old) = text_of(expr) {
            let (mut new, mut characters) = (String::new(), old.chars());
            while let Some(character) = characters.next() {
                let escaped = if character == escape { characters.next() } else { None };
                new.extend((escaped.is_some() || character == '\\').then_some('\\'));
                new.push(escaped.unwrap_or(character));
            }
            *expr = text(&new);
        }
        ControlFlow::<()>::Continue(())
    });
}

/// Whether an expression reads a list of storage options or of privileges. Those are always NULL.
fn reads_options(expr: &Expr) -> bool {
    let found = visit_expressions(expr, |expr| match expr {
        Expr::CompoundIdentifier(names)
            if names
                .last()
                .is_some_and(|name| name.value.ends_with("options") || name.value.ends_with("acl")) =>
        {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}

/// The expression `sql`, with `argument` in the place of its one `$1`.
fn template(sql: &str, argument: &Expr) -> Result<Expr> {
    let mut expr = statement::parse_expr(sql)?;
    let _ = visit_expressions_mut(&mut expr, |expr| {
        if parameter_number(expr).is_some() {
            *expr = argument.clone();
        }
        ControlFlow::<()>::Continue(())
    });
    Ok(expr)
}

fn constant(value: &ScalarValue) -> Result<Expr> {
    Ok(match value {
        _ if value.is_null() => literal(Value::Null),
        ScalarValue::Boolean(Some(value)) => literal(Value::Boolean(*value)),
        ScalarValue::List(list) => {
            let items = list.values();
            let elem = (0..items.len()).map(|index| constant(&ScalarValue::try_from_array(items, index)?));
            let elem = elem.collect::<Result<_>>()?;
            Expr::Array(Array { elem, named: true })
        }
        _ if value.data_type().is_integer() => number(value),
        _ => text(&value.to_string()),
    })
}

fn arguments(call: &Function) -> Vec<&Expr> {
    let FunctionArguments::List(list) = &call.args else { return Vec::new() };
    let plain = list.args.iter().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    plain.collect()
}

fn type_name(data_type: &DataType) -> String {
    match data_type {
        DataType::Custom(name, _) => last_part(name),
        other => other.to_string().to_lowercase(),
    }
}

fn text(text: &str) -> Expr {
    literal(Value::SingleQuotedString(text.into()))
}

fn number(number: impl ToString) -> Expr {
    literal(Value::Number(number.to_string(), false))
}

fn text_of(expr: &Expr) -> Option<&str> {
    let Expr::Value(value) = expr else { return None };
    if let Value::SingleQuotedString(text) = &value.value { Some(text) } else { None }
}

fn is_null(expr: &Expr) -> bool {
    match expr {
        Expr::Cast { expr, .. } => is_null(expr),
        _ => *expr == literal(Value::Null),
    }
}
