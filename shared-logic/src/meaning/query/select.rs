//! One `SELECT`, with its clauses in the order in which they take effect.

use std::collections::HashMap;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, SortExpr};
use datafusion::sql::sqlparser::ast::{self, Expr as Sql, SelectItem};
use itertools::Itertools;

use super::grouping::{Grouping, needs_groups};
use super::names::{folded, parts, postgres_name};
use super::relation::{Named, Order, Relation, Visibility, has, replace, useful};
use super::scope::{Clause, Scope};
use super::values::{bare, unsupported};
use crate::meaning::aggregates::{self, Clauses};
use crate::meaning::calls::Call;
use crate::meaning::casts::settled;
use crate::meaning::{Typed, refuse};
use crate::{Error, Result};

/// The clauses that follow `FROM` and `WHERE`.
#[derive(Default)]
pub(super) struct Selection<'a> {
    pub items: &'a [SelectItem],
    pub distinct: Option<&'a ast::Distinct>,
    pub group_by: Option<&'a ast::GroupByExpr>,
    pub having: Option<&'a Sql>,
    pub qualify: Option<&'a Sql>,
    pub windows: &'a [ast::NamedWindowDefinition],
    pub order_by: Option<&'a ast::OrderBy>,
}

pub(super) fn star() -> SelectItem {
    SelectItem::Wildcard(ast::WildcardAdditionalOptions::default())
}

impl Scope<'_> {
    pub fn select(&self, select: &ast::Select, order_by: Option<&ast::OrderBy>) -> Result<Relation> {
        let has_others = select.top.is_some()
            || select.into.is_some()
            || select.prewhere.is_some()
            || select.exclude.is_some()
            || !(select.lateral_views.is_empty()
                && select.connect_by.is_empty()
                && select.cluster_by.is_empty())
            || !(select.distribute_by.is_empty() && select.sort_by.is_empty());
        if has_others {
            return Err(unsupported(select));
        }
        let mut rows = self.sources(&select.from)?;
        if let Some(condition) = &select.selection {
            rows = self.restrict(rows, condition)?;
        }
        let everything = [star()];
        let selection = Selection {
            items: if select.flavor == ast::SelectFlavor::FromFirstNoSelect {
                &everything
            } else {
                &select.projection
            },
            distinct: select.distinct.as_ref(),
            group_by: Some(&select.group_by),
            having: select.having.as_ref(),
            qualify: select.qualify.as_ref(),
            windows: &select.named_window,
            order_by,
        };
        self.selected(rows, &selection)
    }

    pub fn selected(&self, mut rows: Relation, selection: &Selection) -> Result<Relation> {
        let scope = Scope { windows: selection.windows, ..self.over(&rows).at(Clause::SELECT) };
        let mut items = scope.items(selection.items)?;
        let scope = Scope { aliases: &items, ..scope };
        let grouping = selection.group_by.map(|group_by| scope.grouping(group_by)).transpose()?.flatten();
        let scope = Scope { group_keys: grouping.as_ref().map_or(&[], |grouping| &grouping.keys), ..scope };
        let condition = |expr: Option<&Sql>, clause: Clause| {
            expr.map(|expr| scope.at(clause).condition(expr, clause.name)).transpose()
        };
        let mut having =
            condition(selection.having, Clause { aggregates: true, ..Clause::row_wise("HAVING") })?;
        let mut qualify =
            condition(selection.qualify, Clause { name: "QUALIFY", sets: false, ..Clause::SELECT })?;
        let mut keys = selection.order_by.map_or(Ok(Vec::new()), |order_by| scope.order_by(order_by))?;
        let mut on: Vec<Typed> = match selection.distinct {
            Some(ast::Distinct::On(exprs)) => exprs
                .iter()
                .map(|expr| settled(self.context, scope.output_or_value(expr, "DISTINCT ON")?))
                .try_collect()?,
            _ => Vec::new(),
        };

        let values = items.iter_mut().map(|item| &mut item.value).chain(&mut on).map(|value| &mut value.expr);
        let mut exprs = values.chain(keys.iter_mut().map(|key| &mut key.expr)).collect_vec();
        let mut all = exprs
            .iter_mut()
            .map(|expr| &mut **expr)
            .chain(having.iter_mut().chain(&mut qualify).map(|test| &mut test.expr))
            .collect_vec();
        if grouping.is_some() || selection.having.is_some() || all.iter().any(|expr| needs_groups(expr)) {
            rows = self.group(rows, grouping.unwrap_or_default(), &mut all)?;
        }
        if let Some(having) = having {
            rows = self.keep(rows, having.expr)?;
        }
        self.lower(
            &mut rows,
            &mut exprs
                .iter_mut()
                .map(|expr| &mut **expr)
                .chain(qualify.iter_mut().map(|test| &mut test.expr))
                .collect_vec(),
        )?;
        if let Some(qualify) = qualify {
            rows = self.keep(rows, qualify.expr)?;
        }
        self.expand_sets(&mut rows, &mut exprs)?;
        // `SELECT random() AS r … ORDER BY r` draws once for each row.
        for item in items.iter_mut().filter(|item| item.value.expr.is_volatile()) {
            let column = self.extend(&mut rows.plan, &item.name, item.value.expr.clone())?;
            for expr in keys.iter_mut().map(|key| &mut key.expr).chain(on.iter_mut().map(|key| &mut key.expr))
            {
                replace(expr, |part| Ok((*part == item.value.expr).then(|| column.clone())))?;
            }
            item.value.expr = column;
        }
        rows.columns = items;
        match selection.distinct {
            None | Some(ast::Distinct::All) => {}
            Some(ast::Distinct::Distinct) => rows = self.distinct(rows, &mut keys)?,
            Some(ast::Distinct::On(_)) => rows = self.first_of_each(rows, on, &mut keys)?,
        }
        if !keys.is_empty() {
            let keys = useful(keys);
            rows.order = Order {
                asked: keys.len(),
                keys: useful(keys.into_iter().chain(rows.order.keys)),
                ..rows.order
            };
        }
        Ok(rows)
    }

    /// Puts the subqueries and window functions of `exprs` in the plan, and their columns in their places.
    pub fn lower(&self, rows: &mut Relation, exprs: &mut [&mut Expr]) -> Result<()> {
        let mut done = HashMap::<Expr, Expr>::new();
        let is_special =
            |part: &Expr| matches!(part, Expr::WindowFunction(_)) || super::subqueries::is_marker(part);
        for expr in exprs.iter_mut().filter(|expr| has(expr, is_special)) {
            let lowered = std::mem::take(*expr).transform_up(|part| {
                if !is_special(&part) {
                    return Ok(Transformed::no(part));
                }
                let column = match (done.get(&part), &part) {
                    (Some(column), _) => column.clone(),
                    (None, Expr::WindowFunction(call)) => {
                        let ties = rows.total_order();
                        self.add_window(&mut rows.plan, (**call).clone(), &ties)?
                    }
                    (None, _) => self.add_subquery(&mut rows.plan, &part)?,
                };
                done.insert(part, column.clone());
                Ok(Transformed::yes(column))
            });
            **expr = lowered?.data;
        }
        Ok(())
    }

    fn items(&self, items: &[SelectItem]) -> Result<Vec<Named>> {
        let mut columns = Vec::new();
        for item in items {
            match item {
                SelectItem::ExprWithAlias { expr, alias } => {
                    columns.push(Named::new(&folded(alias), self.value(expr)?))
                }
                SelectItem::UnnamedExpr(expr) if let Some(fields) = self.struct_fields(expr)? => {
                    columns.extend(fields)
                }
                SelectItem::UnnamedExpr(expr) => {
                    let column = Named::new(&postgres_name(expr), self.value(expr)?);
                    columns.push(Named { label: self.label(expr), ..column });
                }
                SelectItem::Wildcard(options) => {
                    columns.extend(
                        self.starred(self.from.columns.iter().filter(|column| column.is_shown()), options)?,
                    );
                }
                SelectItem::QualifiedWildcard(
                    ast::SelectItemQualifiedWildcardKind::ObjectName(name),
                    options,
                ) => {
                    let table = parts(name).pop();
                    let own =
                        self.from.columns.iter().filter(|column| {
                            column.table == table && column.visibility != Visibility::Hidden
                        });
                    if own.clone().next().is_none() {
                        return Err(self.missing(table.as_deref(), "*"));
                    }
                    columns.extend(self.starred(own, options)?);
                }
                _ => return Err(unsupported(item)),
            }
        }
        self.context.spend(columns.len())?;
        Ok(columns)
    }

    fn starred<'c>(
        &self,
        columns: impl Iterator<Item = &'c Named>,
        options: &ast::WildcardAdditionalOptions,
    ) -> Result<Vec<Named>> {
        if options.opt_ilike.is_some() || options.opt_rename.is_some() || options.opt_alias.is_some() {
            return Err(unsupported(options));
        }
        let mut columns = columns
            .map(|column| Named { table: None, visibility: Visibility::Shown, ..column.clone() })
            .collect_vec();
        let excluded = match &options.opt_exclude {
            Some(ast::ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
            Some(ast::ExcludeSelectItem::Multiple(names)) => names,
            None => &[],
        };
        let excepted = options
            .opt_except
            .iter()
            .flat_map(|except| [&except.first_element].into_iter().chain(&except.additional_elements));
        for name in excluded.iter().filter_map(|name| parts(name).pop()).chain(excepted.map(folded)) {
            if columns.extract_if(.., |column| column.label == name).count() == 0 {
                return Err(self.missing(None, &name));
            }
        }
        for item in options.opt_replace.iter().flat_map(|replace| &replace.items) {
            let name = folded(&item.column_name);
            let column = columns
                .iter_mut()
                .find(|column| column.label == name)
                .ok_or_else(|| self.missing(None, &name))?;
            column.value = self.value(&item.expr)?;
        }
        Ok(columns)
    }

    /// The item of the select list that a number stands for.
    pub fn item_at(&self, expr: &Sql, clause: &str) -> Result<Option<&Named>> {
        let Sql::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) = expr else {
            return Ok(None);
        };
        let item = digits.parse::<usize>().ok().and_then(|index| self.aliases.get(index.checked_sub(1)?));
        item.map(Some).ok_or_else(|| {
            Error::invalid(format!(
                "{clause} {digits} is no position in the select list, which has {} items",
                self.aliases.len()
            ))
        })
    }

    /// A bare name means a column of the result before it means one of the input.
    fn output_or_value(&self, expr: &Sql, clause: &'static str) -> Result<Typed> {
        if let Some(item) = self.item_at(bare(expr), clause)? {
            return Ok(item.value.clone());
        }
        if let Sql::Identifier(name) = bare(expr) {
            let name = folded(name);
            let mut named = self
                .aliases
                .iter()
                .filter(|item| item.name == name)
                .unique_by(|item| &item.value.expr)
                .collect_vec();
            if named.len() > 1 {
                named.retain(|item| item.label == name);
                if named.len() != 1 {
                    refuse!("{clause} \"{name}\" is ambiguous: several columns have that name");
                }
            }
            if let Some(item) = named.pop().or_else(|| self.aliases.iter().find(|item| item.label == name)) {
                return Ok(item.value.clone());
            }
        }
        self.at(Clause { name: clause, ..Clause::SELECT }).value(expr)
    }

    fn order_by(&self, order_by: &ast::OrderBy) -> Result<Vec<SortExpr>> {
        match &order_by.kind {
            ast::OrderByKind::Expressions(keys)
                if order_by.interpolate.is_none() && keys.iter().all(|key| key.with_fill.is_none()) =>
            {
                keys.iter()
                    .map(|key| self.sort_key(self.output_or_value(&key.expr, "ORDER BY")?, &key.options))
                    .collect()
            }
            _ => Err(unsupported(order_by)),
        }
    }

    /// `keys` are over the rows at first, and over the distinct rows in the end.
    pub fn distinct(&self, rows: Relation, keys: &mut [SortExpr]) -> Result<Relation> {
        let rows = self.settle(rows)?;
        let (grouping, mut columns) = (Grouping::by(rows.values()), rows.columns.clone());
        let values = columns.iter_mut().map(|column| &mut column.value.expr);
        let groups = self.group(
            rows,
            grouping,
            &mut values.chain(keys.iter_mut().map(|key| &mut key.expr)).collect_vec(),
        );
        let groups = groups
            .map_err(|error| error.within("with SELECT DISTINCT, ORDER BY may use only what is selected"))?;
        Ok(Relation { columns, ..groups })
    }

    /// `DISTINCT ON`: each column is that of the first row in its group.
    fn first_of_each(&self, rows: Relation, on: Vec<Typed>, keys: &mut Vec<SortExpr>) -> Result<Relation> {
        self.resolver.wants_arrival.set(true);
        let rows = self.settle(rows)?;
        let compared = on.iter().map(|key| crate::meaning::logic::comparable(key.clone()).expr).collect_vec();
        let leading = keys.iter().take_while(|key| compared.contains(&key.expr)).count();
        let within = keys.split_off(leading);
        if !within.is_empty() && !compared.iter().all(|on| keys.iter().any(|key| key.expr == *on)) {
            refuse!("the expressions of DISTINCT ON must be the first of ORDER BY");
        }
        let order = within.into_iter().chain(rows.total_order()).filter(|key| !compared.contains(&key.expr));
        let (clauses, mut columns) =
            (Clauses { order: useful(order), ..Clauses::default() }, rows.columns.clone());
        for column in columns.iter_mut().filter(|column| !on.contains(&column.value)) {
            let call = Call {
                context: self.context,
                name: "first_value",
                args: std::slice::from_ref(&column.value),
            };
            column.value = aggregates::call(&call, &clauses)?;
        }
        let values = columns.iter_mut().map(|column| &mut column.value.expr);
        let groups = self.group(
            rows,
            Grouping::by(on),
            &mut values.chain(keys.iter_mut().map(|key| &mut key.expr)).collect_vec(),
        )?;
        Ok(Relation { columns, ..groups })
    }
}
