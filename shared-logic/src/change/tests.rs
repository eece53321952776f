use super::*;
use crate::ErrorKind::{self, Conflict, Invalid};
use crate::statement::Statement;

const SCHEMA: &str = "
    CREATE STREAM e (ts TIMESTAMP, k TEXT, v BIGINT) WITH (event_time = 'ts');
    CREATE VIEW clean AS SELECT k, v FROM e WHERE v > 0;
    CREATE MATERIALIZED VIEW by_key AS SELECT k, sum(v) AS total FROM clean GROUP BY k;
    CREATE VIEW above AS SELECT max(total) AS best FROM by_key;
    CREATE MATERIALIZED VIEW everything AS SELECT * FROM e;
";

fn plan(catalog: &Catalog, sql: &str) -> Result<Change> {
    match statement::parse(sql)? {
        Statement::Define(definition) => catalog.plan(&Environment::default(), &definition),
        other => panic!("{other:?}"),
    }
}

fn after(catalog: &Catalog, script: &str) -> Catalog {
    let step = |catalog: Catalog, sql: &String| catalog.apply(&plan(&catalog, sql).unwrap()).unwrap();
    statement::split(script).unwrap().iter().fold(catalog.clone(), step)
}

fn catalog() -> Catalog {
    after(&Catalog::default(), SCHEMA)
}

/// Plans as for a backfill, which reserves its ids.
fn reserve(catalog: &mut Catalog, sql: &str) -> Change {
    let change = plan(catalog, sql).unwrap();
    catalog.last_id = change.last_id();
    change
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, reason: &str) {
    let error = result.expect_err(reason);
    assert!(error.kind == kind && error.message.contains(reason), "expected `{reason}`: {error:?}");
}

#[test]
fn options_find_their_columns_in_any_letter_case() {
    let sql = r#"CREATE STREAM s (InvoiceDate TIMESTAMP, "Id" INT) WITH (event_time = 'InvoiceDate', primary_key = 'id')"#;
    let stream = &after(&Catalog::default(), sql).streams["s"];
    assert_eq!((stream.event_time(), stream.key()), ("invoicedate", &["Id".to_owned()][..]));
}

#[test]
fn a_wrong_definition_is_refused_with_its_reason() {
    let catalog = catalog();
    for (sql, reason) in [
        ("CREATE STREAM s ()", "from 1 to"),
        (r#"CREATE STREAM s (a INT, "A" INT)"#, "twice"),
        ("CREATE STREAM s (_Load_Id TEXT)", "hidden column"),
        (r#"CREATE STREAM "a/b" (a INT)"#, "URL path"),
        ("CREATE VIEW system.rejects AS SELECT 1", "URL path"),
        ("CREATE STREAM s (a INT) WITH (event_time = 'a')", "needs a TIMESTAMP"),
        ("CREATE STREAM s (a INT) WITH (event_time = 'b')", "not among the columns"),
        ("CREATE STREAM s (a INT) WITH (primary_key = 'a', unique_key = 'a')", "choose one"),
        ("CREATE STREAM s (a INT) WITH (primary_key = 'a, A')", "twice"),
        ("CREATE STREAM s (a DOUBLE) WITH (unique_key = 'a')", "compare exactly"),
        ("CREATE STREAM s (a INT) WITH (version = 'a')", "needs a primary_key"),
        ("CREATE STREAM s (a INT) WITH (primary_key = 'a', deleted_when = 'a')", "needs a BOOLEAN"),
        ("ALTER STREAM e ADD COLUMN c INT NOT NULL", "NOT NULL"),
        (r#"ALTER STREAM e ADD COLUMN "K" INT"#, "twice"),
        ("ALTER STREAM clean ADD COLUMN c INT", "not a stream"),
        ("DROP VIEW nothing", "no view named nothing"),
        ("DROP VIEW IF EXISTS e", "not a view"),
        ("DROP STREAM IF EXISTS system.rejects", "built in"),
        ("CREATE VIEW v AS SELECT * FROM nothing", "nothing"),
        ("CREATE OR REPLACE VIEW clean AS SELECT * FROM clean", "would read itself"),
        ("CREATE OR REPLACE VIEW clean AS SELECT 'a' AS k, best AS v FROM above", "through above"),
        ("CREATE OR REPLACE VIEW clean AS SELECT k FROM e", "would break by_key"),
        ("CREATE OR REPLACE VIEW clean AS SELECT k, v FROM e WHERE ts > now()", "would break by_key"),
    ] {
        assert_refused(plan(&catalog, sql), Invalid, reason);
    }
}

#[test]
fn a_name_in_use_or_a_dependant_is_a_conflict() {
    let catalog = catalog();
    for (sql, reason) in [
        ("CREATE STREAM e (a INT)", "already exists"),
        ("CREATE STREAM IF NOT EXISTS clean (a INT)", "already exists"),
        ("CREATE VIEW by_key AS SELECT 1", "already exists"),
        ("CREATE OR REPLACE VIEW e AS SELECT 1", "already exists"),
        ("ALTER STREAM e ADD COLUMN k TEXT", "already has"),
        ("DROP STREAM e", "first drop clean, everything"),
        ("DROP MATERIALIZED VIEW by_key", "first drop above"),
    ] {
        assert_refused(plan(&catalog, sql), Conflict, reason);
    }
}

#[test]
fn a_statement_with_nothing_to_do_is_an_empty_change() {
    let catalog = catalog();
    for sql in [
        "CREATE STREAM IF NOT EXISTS e (other INT)",
        "CREATE VIEW IF NOT EXISTS clean AS SELECT 1",
        "ALTER STREAM e ADD COLUMN IF NOT EXISTS k TEXT",
        "DROP STREAM IF EXISTS nothing",
        "CREATE OR REPLACE VIEW clean AS select k,v\n  from e /* positive */ where v>0",
    ] {
        let change = plan(&catalog, sql).unwrap();
        assert!(change.is_empty(), "{sql}");
        assert_eq!(catalog.apply(&change).unwrap(), catalog);
    }
}

#[test]
fn an_id_is_never_given_twice() {
    let again = after(&Catalog::default(), "CREATE STREAM s (a INT); DROP STREAM s; CREATE STREAM s (a INT)");
    assert_eq!((again.streams["s"].id, again.last_id), (StreamId(2), 2));
}

#[test]
fn replacing_a_view_renews_its_dependants_and_keeps_what_they_pinned() {
    let catalog = after(
        &catalog(),
        "CREATE VIEW both_ways AS SELECT * FROM e, above; ALTER STREAM e ADD COLUMN best INT",
    );
    let change = plan(&catalog, "CREATE OR REPLACE VIEW clean AS SELECT k, v FROM e").unwrap();
    let replaced =
        change.summary().into_iter().map(|(action, _, name)| format!("{action} {name}")).join(", ");
    assert_eq!(replaced, "replace clean, replace by_key, replace above, replace both_ways");
    assert_eq!(serde_json::from_value::<Change>(serde_json::json!(change)).unwrap(), change);

    let next = catalog.apply(&change).unwrap();
    assert_eq!(change.backfills(), [next.views["by_key"].clone()]);
    assert_eq!(next.views.values().filter(|view| view.id.0 > catalog.last_id).count(), 4);
    assert_eq!(next.last_id, catalog.last_id + 4);
    assert_eq!(next.views["both_ways"].streams, catalog.views["both_ways"].streams);
}

#[test]
fn replacing_a_view_with_its_own_text_shows_it_an_added_column() {
    let altered = after(&catalog(), "ALTER STREAM e ADD COLUMN country TEXT");
    let replaced = after(&altered, "CREATE OR REPLACE MATERIALIZED VIEW everything AS SELECT * FROM e");
    let width = |catalog: &Catalog| {
        view::schema(
            &Environment::default(),
            catalog,
            &catalog.views["everything"],
            crate::meaning::Audience::Text,
        )
        .unwrap()
        .fields()
        .len()
    };
    assert_eq!((width(&altered), width(&replaced)), (3, 4));
}

#[test]
fn a_change_outlasts_unrelated_ones() {
    let mut catalog = catalog();
    let change = reserve(&mut catalog, "CREATE MATERIALIZED VIEW n AS SELECT count(*) AS n FROM e");
    let moved = after(&catalog, "ALTER STREAM e ADD COLUMN c INT; CREATE VIEW other AS SELECT * FROM e");
    let next = moved.apply(&change).unwrap();
    assert_eq!((next.views["n"].id.0, next.last_id), (catalog.last_id, moved.last_id));
    assert_refused(next.apply(&change), Conflict, "n was created");
}

#[test]
fn a_change_conflicts_with_whatever_moved_beneath_it() {
    let replace = "CREATE OR REPLACE VIEW clean AS SELECT k, v FROM e";
    for (planned, meanwhile, reason) in [
        (replace, "CREATE VIEW late AS SELECT * FROM above", "late began to read above"),
        (replace, "DROP VIEW above", "above was created, changed or dropped"),
        ("CREATE VIEW n AS SELECT * FROM above", replace, "above was replaced"),
        ("CREATE VIEW n AS SELECT * FROM s", "DROP STREAM s; CREATE STREAM s (a INT)", "was dropped"),
        ("DROP STREAM s", "CREATE VIEW late AS SELECT * FROM s", "late began to read s"),
        ("ALTER STREAM s ADD COLUMN b INT", "ALTER STREAM s ADD COLUMN c INT", "s was created, changed"),
    ] {
        let mut catalog = after(&catalog(), "CREATE STREAM s (a INT)");
        let change = reserve(&mut catalog, planned);
        assert_refused(after(&catalog, meanwhile).apply(&change), Conflict, reason);
    }
    let unreserved = plan(&catalog(), replace).unwrap();
    assert_refused(after(&catalog(), "CREATE STREAM s (a INT)").apply(&unreserved), Conflict, "took the id");
}

fn statements(catalog: &Catalog, script: &str) -> Vec<String> {
    catalog
        .plan_schema(&Environment::default(), script, &mut |_| Ok(()))
        .unwrap()
        .into_iter()
        .map(|(sql, _)| sql)
        .collect()
}

#[test]
fn a_schema_file_changes_only_what_differs() {
    assert_eq!(statements(&Catalog::default(), SCHEMA), statement::split(SCHEMA).unwrap());
    let catalog = after(&catalog(), "CREATE STREAM unlisted (a INT)");
    assert_eq!(statements(&catalog, &SCHEMA.replace(' ', "\n ").replace("SELECT", "select")), [""; 0]);

    let edited = SCHEMA
        .replace("v BIGINT", r#"v INT8, "Twice" INT8 AS (v * 2)"#)
        .replace("by_key AS", "by_key WITH (mode = 'kappa') AS");
    let steps = statements(&catalog, &edited);
    assert_eq!(
        steps,
        [
            r#"ALTER STREAM e ADD COLUMN "Twice" BIGINT AS (v * 2)"#,
            "CREATE OR REPLACE MATERIALIZED VIEW by_key WITH (mode = 'kappa') AS SELECT k, sum(v) AS total FROM clean GROUP BY k",
            "CREATE OR REPLACE MATERIALIZED VIEW everything AS SELECT * FROM e",
        ]
    );
    assert_eq!(statements(&after(&catalog, &steps.join(";")), &edited), [""; 0]);
}

#[test]
fn a_column_declared_between_others_is_added_once() {
    let edited = "CREATE STREAM e (ts TIMESTAMP, c INT, k TEXT, v BIGINT) WITH (event_time = 'TS')";
    let steps = statements(&catalog(), edited);
    assert_eq!(steps, ["ALTER STREAM e ADD COLUMN c INT"]);
    assert_eq!(statements(&after(&catalog(), &steps[0]), edited), [""; 0]);
}

#[test]
fn a_schema_file_is_refused_as_a_whole() {
    let catalog = catalog();
    for (from, to, kind, reason) in [
        ("v BIGINT", "v INT", Conflict, "has `v BIGINT`, but the file has `v INT`"),
        (", v BIGINT", "", Conflict, "lacks the stream's column `v BIGINT`"),
        ("'ts'", "'ts', unique_key = 'k'", Conflict, "the option unique_key"),
        ("max(total)", "max(nothing)", Invalid, "statement 4 (CREATE VIEW above"),
        ("VIEW everything", "VIEW above", Invalid, "above is defined twice"),
        ("* FROM e;", "* FROM e; DROP VIEW above", Invalid, "holds only CREATE"),
    ] {
        assert_refused(
            catalog.plan_schema(&Environment::default(), &SCHEMA.replace(from, to), &mut |_| Ok(())),
            kind,
            reason,
        );
    }
}
