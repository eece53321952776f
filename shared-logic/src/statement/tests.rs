use datafusion::sql::sqlparser::ast::BinaryOperator;
use itertools::Itertools;

use super::*;
use crate::ErrorKind;
use crate::catalog::{Column, ColumnType, EpochUnit, Mode, StreamOptions, Undeclared};

fn definition(sql: &str) -> Definition {
    match parse(sql).unwrap() {
        Statement::Define(definition) => definition,
        other => panic!("{other:?}"),
    }
}

fn stream(sql: &str) -> (Vec<Column>, StreamOptions) {
    match definition(sql) {
        Definition::CreateStream { columns, options, .. } => (columns, *options),
        other => panic!("{other:?}"),
    }
}

#[test]
fn names_fold_to_lower_case_unless_quoted() {
    let (columns, _) =
        stream(r#"create stream E (countryName TEXT, "User ""Id""" INT, time DATE, primary INT,)"#);
    let names = columns.iter().map(|column| column.name.as_str()).collect_vec();
    assert_eq!(names, ["countryname", r#"User "Id""#, "time", "primary"]);
    for name in names {
        assert_eq!(parse(&format!("DESCRIBE {}", quote(name))).unwrap(), Statement::Describe(name.into()));
    }
}

#[test]
fn types_have_their_usual_synonyms() {
    use ColumnType::*;
    for (synonyms, kind) in [
        ("BOOLEAN; bool", Boolean),
        ("INT; INTEGER; INT4; SMALLINT", Int),
        ("BIGINT; INT8", BigInt),
        ("DOUBLE; DOUBLE PRECISION; FLOAT; FLOAT8; REAL", Double),
        ("DECIMAL(12, 2); NUMERIC(12,2)", Decimal { precision: 12, scale: 2 }),
        ("DECIMAL(5)", Decimal { precision: 5, scale: 0 }),
        ("TEXT; STRING; VARCHAR; VARCHAR(20); CHARACTER VARYING; UUID", Text),
        ("DATE", Date),
        ("TIMESTAMP; TIMESTAMPTZ; TIMESTAMP(3) WITH TIME ZONE; DATETIME", Timestamp),
        ("JSON; JSONB", Json),
    ] {
        for written in synonyms.split(';') {
            assert_eq!(stream(&format!("CREATE STREAM e (c {written})")).0[0].kind, kind, "{written}");
        }
    }
}

#[test]
fn a_computed_column_keeps_its_text() {
    for declaration in [
        "NOT NULL AS (to_timestamp(p ->> 'é'))",
        "AS ( to_timestamp(p ->> 'é') -- why\n) NOT NULL",
        "GENERATED ALWAYS AS (to_timestamp(p ->> 'é')) STORED NOT NULL",
    ] {
        let (columns, _) =
            stream(&format!("CREATE STREAM e (\r\n p JSON, /* né */ ts TIMESTAMP {declaration})"));
        assert_eq!(columns[1].computed.as_deref(), Some("to_timestamp(p ->> 'é')"));
        assert!(columns[1].not_null);
    }
}

#[test]
fn every_stream_option_is_read() {
    let (_, options) = stream(
        "CREATE STREAM e (a INT) WITH (Event_Time = 'Ts', time_zone = 'Europe/Paris', epoch_unit = 'MS',
         timestamp_format = '%d/%m, %Y', null_values = 'NA,-', undeclared = drop, unique_key = 'a, b',
         primary_key = 'c', version = 'v', deleted_when = 'gone', decimal_mark = ',')",
    );
    let expected = StreamOptions {
        event_time: Some("Ts".into()),
        time_zone: Some("Europe/Paris".into()),
        timestamp_format: Some("%d/%m, %Y".into()),
        epoch_unit: Some(EpochUnit::Ms),
        null_values: vec!["NA".into(), "-".into()],
        decimal_mark: Some(','),
        undeclared: Undeclared::Drop,
        unique_key: vec!["a".into(), "b".into()],
        primary_key: vec!["c".into()],
        version: Some("v".into()),
        deleted_when: Some("gone".into()),
        topic: None,
        retention: None,
        ..StreamOptions::default()
    };
    assert_eq!(options, expected);
}

#[test]
fn a_view_keeps_the_text_of_its_query() {
    let query = "select - -1, 'it''s; ü' -- note\n  FROM e";
    for (head, mode, or_replace) in [
        ("VIEW v", None, false),
        ("OR REPLACE VIEW v", None, true),
        ("MATERIALIZED VIEW V", Some(Mode::Lambda), false),
        ("OR REPLACE MATERIALIZED VIEW v WITH (mode = 'kappa')", Some(Mode::Kappa), true),
    ] {
        assert_eq!(
            definition(&format!("CREATE {head} AS\n {query} -- end\n;")),
            Definition::CreateView {
                name: "v".into(),
                query: query.into(),
                mode,
                changelog: None,
                drops_history: false,
                or_replace,
                if_not_exists: false
            }
        );
    }
}

#[test]
fn the_short_statements_parse() {
    let delete = |predicate: Option<&str>| Statement::Delete {
        stream: "e".into(),
        predicate: predicate.map(Into::into),
    };
    let column = Column { name: "c".into(), kind: ColumnType::Text, not_null: false, computed: None };
    for (sql, expected) in [
        ("show streams;", Statement::ShowStreams),
        ("SHOW VIEWS", Statement::ShowViews),
        ("DESCRIBE system.Rejects", Statement::Describe("system.rejects".into())),
        ("EXPLAIN v", Statement::ExplainView("v".into())),
        ("EXPLAIN view;", Statement::ExplainView("view".into())),
        ("EXPLAIN MATERIALIZED VIEW v", Statement::ExplainView("v".into())),
        (
            "EXPLAIN ANALYZE SELECT 1",
            Statement::Explain {
                analyze: true,
                verbose: false,
                query: parse_query("select  1").unwrap().into(),
            },
        ),
        ("DELETE FROM e", delete(None)),
        ("DELETE FROM e WHERE k = 'a';", delete(Some("k = 'a'"))),
        (
            "DROP STREAM e",
            Statement::Define(Definition::Drop {
                kind: "stream",
                name: "e".into(),
                if_exists: false,
                cascades: false,
            }),
        ),
        (
            "DROP MATERIALIZED VIEW IF EXISTS v",
            Statement::Define(Definition::Drop {
                kind: "view",
                name: "v".into(),
                if_exists: true,
                cascades: false,
            }),
        ),
        (
            "ALTER STREAM e ADD COLUMN IF NOT EXISTS c TEXT",
            Statement::Define(Definition::AddColumn { stream: "e".into(), column, if_not_exists: true }),
        ),
    ] {
        assert_eq!(parse(sql).unwrap(), expected, "{sql}");
    }
}

#[test]
fn a_first_column_may_be_named_top() {
    for sql in ["SELECT top AS a FROM v", "SELECT DISTINCT top - 1 FROM v"] {
        assert_eq!(parse_query(sql).unwrap().to_string(), sql);
    }
}

#[test]
fn operators_bind_as_users_mean_them() {
    let outermost = |sql| match parse_expr(sql).unwrap() {
        Expr::BinaryOp { left, op, .. } => (left.to_string(), op),
        other => panic!("{other:?}"),
    };
    assert_eq!(outermost("a ->> 'x' = 'y'"), ("a ->> 'x'".into(), BinaryOperator::Eq));
    assert_eq!(outermost("'y' = a ->> 'x'"), ("'y'".into(), BinaryOperator::Eq));
    assert_eq!(outermost("a -> 'repo' ->> 'name'"), ("a -> 'repo'".into(), BinaryOperator::LongArrow));
    assert_eq!(outermost("a->>'x' || a->>'y'"), ("a ->> 'x'".into(), BinaryOperator::StringConcat));
    assert_eq!(outermost("a IS DISTINCT FROM b AND c"), ("a IS DISTINCT FROM b".into(), BinaryOperator::And));
    assert!(matches!(parse_expr("a ->> 'x' IS NULL").unwrap(), Expr::IsNull(_)));
}

#[test]
fn what_is_not_supported_is_refused_with_advice() {
    for (sql, advice) in [
        ("COPY (SELECT 1) TO 'x.csv'", "dovetail load"),
        ("CREATE EXTERNAL TABLE x STORED AS CSV LOCATION 'x.csv'", "reaches no file"),
        ("SET datafusion.execution.batch_size = 1", "no session settings"),
        ("CREATE TABLE t (a INT)", "CREATE STREAM"),
        ("SELECT * INTO t FROM e", "MATERIALIZED VIEW"),
        ("SELECT * FROM (SELECT 1 UNION SELECT 2 INTO t)", "MATERIALIZED VIEW"),
        ("WITH x AS (SELECT 1) INSERT INTO e SELECT * FROM x", "only read"),
        ("EXPLAIN COPY e TO 'x.csv'", "a query or the name of a view"),
        ("SELECT 1; SELECT 2", "one at a time"),
        ("", "the SQL ends"),
        ("\nSELEKT 1", "`SELEKT` at line 2, column 1"),
        ("SELECT 'open", "syntax error"),
        ("CREATE STREAM e (a INT) WITH (topic = 'a b')", "Kafka"),
        ("CREATE MATERIALIZED VIEW v WITH (changelog = '') AS SELECT 1", "Kafka"),
        ("CREATE STREAM e (a INT) WITH (key = 'a')", "unique_key"),
        ("CREATE STREAM e (a INT) WITH (version = 'a', version = 'a')", "twice"),
        ("CREATE STREAM e (a INT PRIMARY KEY)", "primary_key = "),
        ("CREATE STREAM e (a INT, UNIQUE (a))", "unique_key = "),
        ("CREATE STREAM e (a INT[])", "JSON for lists"),
        ("CREATE STREAM e (a DECIMAL(39, 2))", "from 1 to 38"),
        ("CREATE STREAM e (a AS (1))", "the column's type"),
        ("CREATE VIEW v WITH (mode = 'batch') AS SELECT 1", "MATERIALIZED"),
        ("CREATE MATERIALIZED VIEW v WITH (mode = 'fast') AS SELECT 1", "'kappa'"),
        ("ALTER STREAM e OWNER TO a", "ADD"),
    ] {
        let error = parse(sql).unwrap_err();
        assert!(error.kind == ErrorKind::Invalid && error.message.contains(advice), "{sql}: {error}");
    }
}

#[test]
fn a_script_splits_at_semicolons_outside_quotes_and_comments() {
    let script = "\u{feff}-- a; b\nSELECT ';', \"é;\";;\r\n /* ; */ SELECT\n2 -- last;";
    assert_eq!(split(script).unwrap(), ["SELECT ';', \"é;\"", "SELECT\n2"]);
}

#[test]
fn sql_past_the_limits_is_refused() {
    let nest = |open: &str, inner: &str, close: &str, n| {
        format!("SELECT {}{inner}{}", open.repeat(n), close.repeat(n))
    };
    let doubling = (1..40).map(|n| format!(", t{n} AS (SELECT 1 FROM t{0} a, t{0} b)", n - 1)).join("");
    for sql in [
        nest(" ", "1", "", limits::MAX_BYTES),
        nest("(", "1", ")", 20_000),
        nest("- ", "a", "", 20_000),
        nest("INTERVAL ", "'1 day'", "", 20_000),
        nest("", "1", "+1", 100_000),
        nest("", "1", "::INT", 20_000),
        nest("", "1", "+1", 20_000) + " IS DISTINCT FROM 1",
        nest("", "a", " IS DISTINCT FROM a", 20_000),
        nest("", "a", "['k']", 20_000),
        nest("", "1::INT", "[]", 20_000),
        nest("", "1", " UNION SELECT 1", 20_000),
        nest("", "1 FROM e", ", e", 20_000),
        format!("SELECT 1::{}INT", "ARRAY<".repeat(20_000)),
        format!("WITH t0 AS (SELECT 1){doubling} SELECT * FROM t39"),
        nest("CAST(", "1 1", " AS INT)", 50),
    ] {
        assert_eq!(parse(&sql).unwrap_err().kind, ErrorKind::TooLarge, "{}", &sql[..40]);
    }
    assert_eq!(parse(&(nest("", "1", "+1", 100_000) + " +")).unwrap_err().kind, ErrorKind::Invalid);
}

#[test]
fn long_flat_sql_is_within_the_limits() {
    let list = (0..20_000).map(|n| format!("-{n}")).join(", ");
    let cases = (0..2000).map(|n| format!("WHEN a = {n} THEN {n} + 1")).join(" ");
    let terms = (0..200).map(|n| format!("a = {n}")).join(" OR ");
    let nested = format!("{}1{}", "abs(".repeat(60), ")".repeat(60));
    let sql = format!("SELECT CASE {cases} END, {nested} FROM e WHERE {terms} OR a IN ({list})");
    assert!(matches!(parse(&sql), Ok(Statement::Query(_))));
}
