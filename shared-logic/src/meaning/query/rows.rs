//! Functions that give rows, in `FROM` and in the select list. Each is an array for every column, unnested.

use arrow::array::Array;
use arrow::datatypes::DataType;
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, NullHandling, ScalarValue, TableReference, UnnestOptions};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, ident, lit};
use datafusion::sql::sqlparser::ast::{self, Expr as Sql, TableFactor};
use itertools::Itertools;

use super::functions::{function_name, plain_arguments};
use super::names::folded;
use super::relation::{Named, Order, Relation, arguments, columns_of, has, project, replace};
use super::scope::{Clause, Scope};
use super::tables::named;
use super::values::unsupported;
use crate::meaning::calls::{Call, scalar};
use crate::meaning::casts::{adopt, cast, common_type};
use crate::meaning::kernel::marker;
use crate::meaning::types::Class;
use crate::meaning::{Type, Typed, arrays, refuse};
use crate::{Error, Result};

const SET: &str = "function that gives rows";
/// A constant array that is longer is joined, not copied to each row.
const MAX_COPIED_ITEMS: usize = 100;

/// A call in `FROM`.
struct TableCall<'a> {
    name: String,
    args: Vec<Typed>,
    is_numbered: bool,
    alias: Option<&'a ast::TableAlias>,
}

fn item_type(array: &Typed) -> Result<Type> {
    array.kind.item().ok_or_else(|| Error::invalid(format!("unnest() takes an array, not {}", array.kind)))
}

impl Scope<'_> {
    /// Stands for the items of an array, until [`Self::expand_sets`].
    pub fn set_of(&self, name: &str, columns: Vec<(Option<&str>, Typed)>) -> Result<Typed> {
        self.clause.require(self.clause.sets, &format!("a function that gives rows, such as {name}()"))?;
        let Ok((_, array)) = columns.into_iter().exactly_one() else {
            refuse!("{name}() gives several columns here: put it in FROM")
        };
        let kind = item_type(&array)?;
        Ok(marker(SET, vec![array.expr], kind))
    }

    /// `unnest` of a struct in the select list is a column for each field.
    pub fn struct_fields(&self, expr: &Sql) -> Result<Option<Vec<Named>>> {
        let Sql::Function(call) = expr else { return Ok(None) };
        let Some([arg]) = plain_arguments(call).and_then(|args| <[_; 1]>::try_from(args).ok()) else {
            return Ok(None);
        };
        if function_name(&call.name)? != "unnest" {
            return Ok(None);
        }
        self.fields_of(&self.value(arg)?)
    }

    fn fields_of(&self, value: &Typed) -> Result<Option<Vec<Named>>> {
        let DataType::Struct(fields) = &value.kind.data else { return Ok(None) };
        let fields = fields.iter().map(|field| {
            Ok(Named::new(field.name(), self.field(self.context.repeat(value)?, field.name())?))
        });
        fields.collect::<Result<_>>().map(Some)
    }

    /// Sets that stand side by side run in step. One inside another runs first.
    pub fn expand_sets(&self, rows: &mut Relation, exprs: &mut [&mut Expr]) -> Result<()> {
        let is_set = |part: &Expr| arguments(part, SET).is_some();
        loop {
            let mut sets = Vec::new();
            for expr in exprs.iter() {
                expr.apply(|part| {
                    sets.extend(
                        arguments(part, SET)
                            .filter(|args| !has(&args[0], is_set))
                            .map(|args| args[0].clone()),
                    );
                    Ok(TreeNodeRecursion::Continue)
                })?;
            }
            let sets = sets.into_iter().unique().collect_vec();
            if sets.is_empty() {
                return Ok(());
            }
            let typed = |array: &Expr| {
                let data = datafusion::logical_expr::ExprSchemable::get_type(array, rows.plan.schema())?;
                Ok(Typed::new(array.clone(), Type::plain(data)))
            };
            let arrays = sets.iter().map(typed).collect::<Result<_>>()?;
            let items = self.unnest(rows, arrays, false)?;
            for expr in exprs.iter_mut() {
                replace(expr, |part| {
                    let index =
                        arguments(part, SET).and_then(|args| sets.iter().position(|set| *set == args[0]));
                    Ok(index.map(|index| items[index].expr.clone()))
                })?;
            }
        }
    }

    /// Makes a row of each item of the arrays, and gives the items.
    pub fn unnest(&self, rows: &mut Relation, arrays: Vec<Typed>, keeps_empty: bool) -> Result<Vec<Typed>> {
        self.unnest_numbered(rows, arrays, keeps_empty, false)
    }

    /// If `is_numbered`, the last item is the row's index, from 1.
    fn unnest_numbered(
        &self,
        rows: &mut Relation,
        mut arrays: Vec<Typed>,
        keeps_empty: bool,
        is_numbered: bool,
    ) -> Result<Vec<Typed>> {
        let (count, is_ordered) = (arrays.len(), self.resolver.carries_arrival.get());
        if is_numbered || is_ordered {
            arrays.extend(self.again(&arrays)?.into_iter().map(arrays::places));
        }
        let names = arrays.iter().map(|_| self.resolver.fresh("item")).collect_vec();
        let items =
            arrays.iter().zip(&names).map(|(array, name)| Ok(Typed::new(ident(name), item_type(array)?)));
        let mut items = items.collect::<Result<Vec<_>>>()?;
        let exprs = columns_of(&rows.plan)
            .into_iter()
            .chain(arrays.into_iter().zip(&names).map(|(array, name)| array.expr.alias(name)));
        let nulls = if keeps_empty { NullHandling::PreserveAndExpandEmpty } else { NullHandling::Drop };
        rows.plan = LogicalPlanBuilder::from(project(std::mem::take(&mut rows.plan), exprs)?)
            .unnest_columns_with_options(
                names.into_iter().map(Column::new_unqualified).collect(),
                UnnestOptions::new().with_null_handling(nulls),
            )?
            .build()?;
        if is_numbered || is_ordered {
            let index = crate::meaning::logic::coalesce(self.context, items.split_off(count))?;
            rows.order.keys.extend(is_ordered.then(|| index.expr.clone().sort(true, false)));
            items.extend(is_numbered.then_some(index));
        }
        Ok(items)
    }

    fn table_call<'f>(&self, factor: &'f TableFactor) -> Result<Option<TableCall<'f>>> {
        let scope = self.at(Clause::row_wise("a function in FROM"));
        let call = |name, args, is_numbered: &bool, alias: &'f Option<_>| TableCall {
            name,
            args,
            is_numbered: *is_numbered,
            alias: alias.as_ref(),
        };
        Ok(Some(match factor {
            TableFactor::Table {
                name,
                args: Some(ast::TableFunctionArgs { args, .. }),
                with_ordinality,
                alias,
                ..
            }
            | TableFactor::Function { name, args, with_ordinality, alias, .. } => {
                let name = function_name(name)?;
                let args = scope.arguments(&name, args)?;
                call(name, args, with_ordinality, alias)
            }
            TableFactor::UNNEST { array_exprs, with_offset: false, with_ordinality, alias, .. } => {
                call("unnest".into(), scope.all_of(array_exprs)?, with_ordinality, alias)
            }
            _ => return Ok(None),
        }))
    }

    /// `left` with the rows that a function gives for each of its own, if `factor` is such a function.
    pub fn rows_for_each(
        &self,
        left: &Relation,
        factor: &TableFactor,
        keeps_empty: bool,
    ) -> Result<Option<Relation>> {
        let Some(call) = self.over(left).table_call(factor)? else { return Ok(None) };
        let is_short = |arg: &Typed| matches!(arg.constant(), Some(ScalarValue::List(array)) if array.values().len() <= MAX_COPIED_ITEMS);
        match call.args.iter().any(|arg| arg.expr.any_column_refs() || is_short(arg)) {
            true => self.called(left.clone(), call, keeps_empty).map(Some),
            false => Ok(None),
        }
    }

    pub fn table_function(&self, factor: &TableFactor) -> Result<Relation> {
        let call = self.table_call(factor)?.ok_or_else(|| unsupported(factor))?;
        let is_count = |arg: &Typed| arg.class() == Class::Integer && arg.constant_integer().is_some();
        match &*call.name {
            "history" if !call.is_numbered => named(self.history(&call.args)?, Some(call.name), call.alias),
            "generate_series" | "range"
                if !call.is_numbered
                    && (1..=3).contains(&call.args.len())
                    && call.args.iter().all(is_count) =>
            {
                self.counting(call)
            }
            _ => self.called(Relation::one_row(), call, false),
        }
    }

    /// A series of integers, which may be far longer than an array.
    fn counting(&self, call: TableCall) -> Result<Relation> {
        let numbers = call.args.iter().filter_map(Typed::constant_integer).collect_vec();
        let step = numbers.get(2).copied().unwrap_or(1);
        if step == 0 {
            refuse!("the step of {}() must not be zero", call.name);
        }
        let args = numbers.into_iter().map(lit).collect_vec();
        let Some(super::Callable { session, .. }) = self.resolver.callable else {
            refuse!("{}() gives rows, and an expression over one event has none", call.name);
        };
        let series = session.table_functions()[&call.name]
            .create_table_provider_with_args(TableFunctionArgs::new(&args, session))?;
        let plan = LogicalPlanBuilder::scan(
            TableReference::bare(self.resolver.fresh("series")),
            provider_as_source(series),
            None,
        )?
        .build()?;
        let number = Typed::new(columns_of(&plan).remove(0), Type::BIGINT);
        let keys = self
            .resolver
            .carries_arrival
            .get()
            .then(|| number.expr.clone().sort(step > 0, false))
            .into_iter()
            .collect();
        let kind = if call.name == "range" {
            Type::BIGINT
        } else {
            common_type(self.context, &call.args, &call.name)?
        };
        let columns = vec![call.column(cast(self.context, number, &kind)?)];
        named(
            Relation { plan, columns, order: Order { keys, ..Order::by(None) } },
            Some(call.name),
            call.alias,
        )
    }

    fn called(&self, mut rows: Relation, mut call: TableCall, keeps_empty: bool) -> Result<Relation> {
        self.lower(&mut rows, &mut call.args.iter_mut().map(|arg| &mut arg.expr).collect_vec())?;
        let (context, name, args) = (self.context, &*call.name, &call.args);
        let arrays = match arrays::rows(&Call { context, name, args })? {
            Some(arrays) => arrays,
            None if name == "range" => vec![(None, adopt(scalar(context, name, args)?))],
            None => refuse!("there is no table function {name}()"),
        };
        let (names, arrays): (Vec<_>, Vec<_>) = arrays.into_iter().unzip();
        let items = self.unnest_numbered(&mut rows, arrays, keeps_empty, call.is_numbered)?;
        let is_alone = names.len() == 1;
        let mut columns = Vec::new();
        for (name, item) in names.into_iter().chain([Some("ordinality")]).zip(items) {
            match name {
                // `jsonb_array_elements(j) e` gives a column `value`, which `e` also stands for.
                Some(name) => columns.push(Named {
                    also: call
                        .alias
                        .filter(|_| is_alone && columns.is_empty())
                        .map(|alias| folded(&alias.name)),
                    ..Named::new(name, item)
                }),
                None if is_alone => columns.push(call.column(item)),
                None => columns.push(Named::new(&call.name, item)),
            }
        }
        let own =
            named(Relation::new(Relation::one_row().plan, columns), Some(call.name.clone()), call.alias)?;
        rows.columns.extend(own.columns);
        Ok(rows)
    }
}

impl TableCall<'_> {
    /// A function's only column takes the name of its table.
    fn column(&self, value: Typed) -> Named {
        let column =
            Named::new(&self.alias.map_or_else(|| self.name.clone(), |alias| folded(&alias.name)), value);
        if matches!(&*self.name, "generate_series" | "range") {
            Named { label: "value".into(), ..column }
        } else {
            column
        }
    }
}
