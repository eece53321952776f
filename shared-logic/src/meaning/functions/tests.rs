use arrow::array::{
    ArrayRef, AsArray, Int32Array, Int64Array, LargeStringArray, RecordBatch, StringArray, StringViewArray,
};
use arrow::compute::kernels::numeric::neg;
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::logical_expr::EmitTo;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::collect;
use itertools::Itertools;

use super::*;
use crate::catalog::Catalog;
use crate::meaning::{Audience, Parameters, Presenter, Resolved, Zone};
use crate::sql::Planner;
use crate::statement::limits::{MAX_DEPTH, MAX_NESTING, MAX_TABLES, STACK_BYTES};

const MAX: i64 = i64::MAX;

async fn batches(sql: &str) -> Result<Vec<RecordBatch>> {
    let (query, environment) = (crate::statement::parse_query(sql)?, crate::Environment::default());
    let session = environment.session();
    let Resolved { plan, columns, .. } =
        Planner::inlining(&environment, &Catalog::default()).query(&query, Parameters::Refused, Zone::UTC)?;
    let presenter = Presenter::new(&columns, Audience::Text, Zone::UTC)?;
    let plan = session.query_planner().create_physical_plan(&environment.optimize(plan)?, session).await?;
    collect(plan, session.task_ctx()).await?.iter().map(|batch| presenter.present(batch)).collect()
}

/// The result as text: a row's values apart by spaces, and rows by semicolons.
async fn try_run(sql: &str) -> Result<String> {
    let options = FormatOptions::new().with_null("NULL");
    let mut rows = Vec::new();
    for batch in batches(sql).await? {
        let columns: Vec<_> =
            batch.columns().iter().map(|c| ArrayFormatter::try_new(c, &options)).try_collect()?;
        rows.extend(
            (0..batch.num_rows()).map(|row| columns.iter().map(|column| column.value(row)).join(" ")),
        );
    }
    Ok(rows.join("; "))
}

async fn run(sql: &str) -> String {
    try_run(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
}

async fn assert_fails(sql: &str, reason: &str) {
    let error = try_run(sql).await.expect_err(sql);
    assert!(error.message.contains(reason), "{sql}: {error}");
}

fn aggregate(name: &str, input: &DataType, distinct: bool) -> AggregateFunctionExpr {
    let schema = Arc::new(Schema::new(vec![Field::new("v", input.clone(), true)]));
    let builder = AggregateExprBuilder::new(
        super::built_ins().aggregates[name].clone(),
        vec![col("v", &schema).unwrap()],
    );
    builder.schema(schema).alias(name).with_distinct(distinct).build().unwrap()
}

#[tokio::test]
async fn a_sum_that_fits_is_right_however_large_its_parts() {
    let rows =
        format!("(VALUES (1, 'a', {MAX}), (1, 'a', {MAX}), (1, 'b', -{MAX}), (1, 'b', NULL)) t(g, k, v)");
    assert_eq!(run(&format!("SELECT sum(v), sum(DISTINCT v) FROM {rows}")).await, format!("{MAX} 0"));
    assert_eq!(
        run(&format!("SELECT sum(v), count(DISTINCT k) FROM {rows} GROUP BY g")).await,
        format!("{MAX} 2")
    );
    let rows = format!("(VALUES ({MAX}), ({MAX})) t(v)");
    assert_eq!(run(&format!("SELECT sum(v + -{MAX}), sum(v + -{}) FROM {rows}", MAX - 1)).await, "0 2");
}

#[tokio::test]
async fn a_sum_that_does_not_fit_fails() {
    let nines = format!("CAST('{}' AS DECIMAL(38, 0))", "9".repeat(38));
    for large in [MAX.to_string(), nines] {
        let rows = format!("(VALUES (1, {large}), (1, {large} - 1)) t(g, v)");
        for query in ["sum(v) FROM", "sum(DISTINCT v), count(*) FROM", "sum(v) OVER (ROWS 1 PRECEDING) FROM"]
        {
            assert_fails(&format!("SELECT {query} {rows}"), "overflow in sum").await;
        }
        assert_fails(&format!("SELECT sum(v) FROM {rows} GROUP BY g"), "overflow in sum").await;
    }
}

#[tokio::test]
async fn an_average_of_integers_does_not_round_before_it_divides() {
    let rows = format!("(VALUES ({MAX}), (1 - {MAX})) t(v)");
    assert_eq!(run(&format!("SELECT avg(v), mean(v) FROM {rows}")).await, "0.5 0.5");
}

#[tokio::test]
async fn a_distinct_sum_slides() {
    let rows = "(VALUES (1, 5), (2, 5), (3, 7), (4, 1), (5, 1)) t(n, v)";
    let sql = format!("SELECT sum(DISTINCT v) OVER (ORDER BY n ROWS 2 PRECEDING) FROM {rows} ORDER BY n");
    assert_eq!(run(&sql).await, "5; 5; 12; 13; 8");
}

#[test]
fn merging_a_negated_state_takes_its_rows_out() {
    for (name, kind) in
        ["sum", "avg", "count"].into_iter().cartesian_product([DataType::Int64, DataType::Decimal128(12, 2)])
    {
        let aggregate = aggregate(name, &kind, false);
        assert!(is_subtractable(&aggregate));
        let column =
            |values: Vec<Option<i64>>| [arrow::compute::cast(&Int64Array::from(values), &kind).unwrap()];

        let mut retracted = aggregate.create_groups_accumulator().unwrap();
        retracted.update_batch(&column(vec![Some(3), Some(10), Some(4)]), &[0, 0, 1], None, 2).unwrap();
        let removed = retracted.convert_to_state(&column(vec![Some(10), Some(4), None]), None).unwrap();
        retracted
            .merge_batch(&removed.iter().map(|state| neg(state).unwrap()).collect_vec(), &[0, 1, 1], 2)
            .unwrap();

        let mut remaining = aggregate.create_groups_accumulator().unwrap();
        remaining.update_batch(&column(vec![Some(3), None]), &[0, 1], None, 2).unwrap();
        assert_eq!(&retracted.evaluate(EmitTo::All).unwrap(), &remaining.evaluate(EmitTo::All).unwrap());
    }
}

#[test]
fn floats_distinct_values_and_extremes_are_not_subtractable() {
    use DataType::{Float64, Int64};
    for (name, kind, distinct) in [
        ("sum", Float64, false),
        ("avg", Float64, false),
        ("sum", Int64, true),
        ("count", Int64, true),
        ("min", Int64, false),
    ] {
        assert!(!is_subtractable(&aggregate(name, &kind, distinct)), "{name}");
    }
}

fn sketch(values: ArrayRef) -> ArrayRef {
    let mut sketches =
        aggregate("approx_distinct", values.data_type(), false).create_groups_accumulator().unwrap();
    sketches.update_batch(std::slice::from_ref(&values), &vec![0; values.len()], None, 1).unwrap();
    sketches.state(EmitTo::All).unwrap().remove(0)
}

#[test]
fn a_sketch_depends_on_values_and_not_on_their_layout() {
    let words = vec!["", "short", "longer than twelve bytes"];
    let text = sketch(Arc::new(StringArray::from(words.clone())));
    assert_eq!(&text, &sketch(Arc::new(StringViewArray::from(words.clone()))));
    assert_eq!(&text, &sketch(Arc::new(LargeStringArray::from(words))));
    let numbers = sketch(Arc::new(Int64Array::from(vec![-1, 7])));
    assert_eq!(&numbers, &sketch(Arc::new(Int32Array::from(vec![-1, 7]))));

    // Stored sketches hold these hashes: if they change, the state layout must change with them.
    let hashes =
        |state: &ArrayRef| state.as_binary::<i32>().value(0)[8..].iter().map(|b| format!("{b:02x}")).join("");
    assert_eq!([hashes(&text), hashes(&numbers)], ["b91b490a7da2c7068a746613", "d964e70bc1e91705"]);
}

#[test]
fn an_estimate_is_close_and_does_not_depend_on_how_values_were_split() {
    let aggregate = aggregate("approx_distinct", &DataType::Int64, false);
    for count in [5, 1000, 1600, 100_000] {
        let estimates = [1, 8].map(|parts| {
            let mut merged = aggregate.create_groups_accumulator().unwrap();
            for part in (0..parts).rev() {
                let values = (0..count).filter(|value| value % parts == part || value % 5 == 0);
                merged
                    .merge_batch(&[sketch(Arc::new(Int64Array::from_iter_values(values)))], &[0], 1)
                    .unwrap();
            }
            merged.evaluate(EmitTo::All).unwrap().as_primitive::<Int64Type>().value(0)
        });
        assert_eq!(estimates[0], estimates[1]);
        assert!((estimates[0] - count).abs() <= count / 40, "{estimates:?} for {count}");
    }
}

#[tokio::test]
async fn approx_distinct_counts_every_type() {
    for value in [
        "n > 0",
        "CASE value WHEN 0 THEN -0.0 ELSE n * 0.5 END",
        "CAST(n AS DECIMAL(9, 2))",
        "CAST(CAST(n AS INT) AS DATE)",
        "to_timestamp(n)",
        "to_timestamp(n) - to_timestamp(0)",
        "make_time(n, 0, 0)",
        "CASE n WHEN 0 THEN INTERVAL '1 day' ELSE INTERVAL '1 month' END",
        "CASE n WHEN 0 THEN ['a', 'b'] ELSE ['ab', ''] END",
        "struct(1, nullif(n, 1))",
        "('{\"a\": ' || n || '}') -> 'a'",
    ] {
        let sql =
            format!("SELECT approx_distinct({value}) FROM (SELECT value, value % 2 AS n FROM range(9))");
        assert_eq!(run(&sql).await, "2", "{value}");
    }
    let sql = "SELECT approx_distinct(nullif(value, 0)) FILTER (WHERE value < 4) FROM range(9) GROUP BY value / 5 ORDER BY 1";
    assert_eq!(run(sql).await, "0; 3");
}

#[tokio::test]
async fn integer_arithmetic_fails_instead_of_wrapping() {
    let rows = format!("(VALUES ({MAX}, CAST(2147483647 AS INT))) t(v, i)");
    for term in ["v + 1", "-2 - v", "v * 2", "-(-v - 1)", "i + i", &format!("{MAX} + 1"), "sum(v + v)"] {
        assert_fails(&format!("SELECT {term} FROM {rows}"), "overflow").await;
    }
    assert_fails(&format!("SELECT 1 WHERE 1 IN (SELECT v + 1 FROM {rows})"), "overflow").await;
    assert_eq!(
        run(&format!("SELECT i::BIGINT + 1, -v, v - NULL, i * 0.5 FROM {rows}")).await,
        format!("2147483648 -{MAX} NULL 1073741823.5")
    );
}

#[tokio::test]
async fn hop_gives_the_start_of_each_window_that_holds_a_time() {
    let hop = async |time: &str, slide: &str, size: &str| {
        run(&format!("SELECT unnest(hop(CAST({time} AS TIMESTAMP), INTERVAL '{slide}', INTERVAL '{size}'))"))
            .await
    };
    assert_eq!(
        hop("'2026-03-01 10:05:00'", "5 minutes", "10 minutes").await,
        "2026-03-01T10:00:00Z; 2026-03-01T10:05:00Z"
    );
    assert_eq!(hop("'1969-12-31 23:59:59'", "1 day", "36 hours").await, "1969-12-31T00:00:00Z");
    assert_eq!(hop("'2026-03-01 10:30:00'", "1 hour", "10 minutes").await, "");
    assert_eq!(hop("NULL", "1 hour", "2 hours").await, "");
}

#[tokio::test]
async fn windows_that_cannot_work_are_refused() {
    for (call, reason) in [
        ("hop(now(), INTERVAL '1 day', INTERVAL '1 month')", "months"),
        ("hop(now(), INTERVAL '0 days', INTERVAL '1 day')", "positive"),
        ("hop(now(), INTERVAL '1 second', INTERVAL '1 day')", "1440 windows"),
        ("hop(now(), 5, 10)", "hop(ts, INTERVAL"),
        ("session(now(), INTERVAL '1 hour')", "GROUP BY"),
    ] {
        assert_fails(&format!("SELECT {call}"), reason).await;
    }
}

#[tokio::test]
async fn arrows_read_json() {
    let rows = r#"(VALUES ('{"repo": {"name": "a"}, "n": 2}'), ('{"n": 3}')) t(p)"#;
    assert_eq!(run(&format!("SELECT p -> 'repo' ->> 'name' FROM {rows} WHERE p ->> 'n' = '2'")).await, "a");
    let sql =
        r#"SELECT (p -> 'n' ->> 1)::BIGINT + 1, json_contains(p, 'm') FROM (VALUES ('{"n": [1, 2]}')) t(p)"#;
    assert_eq!(run(sql).await, "3 false");
}

#[test]
fn the_deepest_sql_that_parses_runs_within_the_stated_stack() {
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_stack_size(STACK_BYTES).build().unwrap();
    runtime.block_on(runtime.spawn(run_deepest())).unwrap();
}

async fn run_deepest() {
    let chain = " + value".repeat(MAX_DEPTH - 1);
    assert_eq!(run(&format!("SELECT value{chain} FROM range(1, 2)")).await, MAX_DEPTH.to_string());
    let terms = (1..MAX_DEPTH).map(|n| format!("value > {n}")).join(" OR ");
    assert_eq!(run(&format!("SELECT value FROM range(3) WHERE {terms}")).await, "2");
    let nested =
        format!("{}range(1){}", "(SELECT * FROM ".repeat(MAX_NESTING - 1), ")".repeat(MAX_NESTING - 1));
    assert_eq!(run(&format!("SELECT * FROM {nested}")).await, "0");
    let unions = " UNION ALL SELECT 1".repeat(MAX_TABLES - 1);
    assert_eq!(run(&format!("SELECT count(*) FROM (SELECT 1{unions})")).await, MAX_TABLES.to_string());
}
