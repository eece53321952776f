//! Generated queries. Where Postgres answers, Dovetail gives the same rows, or seldom a clear refusal.
//!
//! `DOVETAIL_TEST_CASES=0..100000` runs those cases in place of the usual ones. A case's number is its seed.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value, json};

use super::grammar::Case;
use super::{Pair, Rows, ask};

/// The seeds that met each error.
type Cases = BTreeMap<String, Vec<u64>>;

/// Numbers with many digits may differ in the last ones: a float's sum depends on its order, and a quotient's
/// length on trailing zeros. A stream's JSON keeps the spacing that it was sent with.
fn is_same(ours: &Option<String>, theirs: &Option<String>) -> bool {
    let (Some(ours), Some(theirs)) = (ours, theirs) else { return ours == theirs };
    let is_long = |text: &str| text.len() > 14 && text.contains(['.', 'e']);
    match (ours.parse::<f64>(), theirs.parse::<f64>()) {
        _ if ours == theirs => true,
        (Ok(a), Ok(b)) if is_long(ours) || is_long(theirs) => {
            b.is_finite() && (a - b).abs() <= 1e-12 * b.abs() + 1e-19
        }
        (Ok(a), Ok(b)) => a == b && a.abs() < 1e15,
        _ => {
            ours.starts_with(['{', '['])
                && ours
                    .parse::<Value>()
                    .is_ok_and(|ours| theirs.parse::<Value>().is_ok_and(|theirs| ours == theirs))
        }
    }
}

fn are_same(ours: &Rows, theirs: &Rows) -> bool {
    let mut left = theirs.iter().collect_vec();
    let mut take = |row: &Vec<_>| {
        let place = left
            .iter()
            .position(|other| other.len() == row.len() && row.iter().zip(*other).all(|(a, b)| is_same(a, b)));
        place.map(|place| left.swap_remove(place)).is_some()
    };
    ours.len() == theirs.len() && ours.iter().all(&mut take)
}

/// Whether an error speaks of Rust or of DataFusion, and not of the query.
fn is_unclear(message: &str) -> bool {
    ["DataFusion", "Some(", "Utf8", "Int64", "Int32", "Decimal128", "Arrow", "panic", "as it is written", "#"]
        .iter()
        .any(|word| message.contains(word))
}

#[test]
#[ignore = "needs PostgreSQL's server"]
fn generated_queries_get_the_answers_of_postgres() {
    let range = std::env::var("DOVETAIL_TEST_CASES").unwrap_or("0..1500".into());
    let (first, end) =
        range.split("..").map(|number| number.parse::<u64>().unwrap()).collect_tuple().unwrap();
    let pair = Pair::start();
    let (mut ours, mut theirs) = (pair.connect(), pair.postgres.connect());
    let (mut answered, mut views, mut faults, mut refusals) = (0, 0, Vec::new(), Cases::new());
    // Postgres also fails on constants that no row reaches.
    let mut spared = Cases::new();
    for seed in first..end {
        let Case { zone, sql } = Case::new(seed);
        let in_zone = format!("SET TIME ZONE '{zone}'; {sql}");
        let expected = match ask(&mut theirs, &in_zone) {
            Ok(rows) => rows,
            Err(failure) => {
                match ask(&mut ours, &in_zone) {
                    Ok(_) => spared.entry(failure).or_default().push(seed),
                    Err(message) if is_unclear(&message) => {
                        faults.push(format!("case {seed}: {sql}\n  {message}"))
                    }
                    Err(_) => {}
                }
                continue;
            }
        };
        answered += 1;
        let mut check = |asked: &str, found: Result<Rows, String>| match found {
            Ok(rows) if are_same(&rows, &expected) => {}
            Ok(rows) => {
                let (rows, expected) = (
                    rows.iter().filter(|row| !expected.contains(row)),
                    expected.iter().filter(|row| !rows.contains(row)),
                );
                faults.push(format!(
                    "case {seed} {asked} in {zone}: {sql}\n  Dovetail {:?}\n  Postgres {:?}",
                    rows.take(3).format(" "),
                    expected.take(3).format(" ")
                ));
            }
            Err(message) if is_unclear(&message) => {
                faults.push(format!("case {seed} {asked}: {sql}\n  {message}"))
            }
            Err(message) => refusals.entry(message).or_default().push(seed),
        };
        let found = ask(&mut ours, &in_zone);
        let is_kept = found.is_ok() && zone == "UTC" && seed % 10 == 0;
        check("as a query", found);
        if is_kept {
            let names =
                (0..expected.first().map_or(0, Vec::len)).map(|column| format!("c{column}")).join(", ");
            let definition = format!("CREATE MATERIALIZED VIEW kept AS SELECT * FROM ({sql}) q ({names})");
            if !names.is_empty() && pair.server.post("/v1/sql", json!({"sql": definition})).status == 200 {
                views += 1;
                check("as a view", ask(&mut ours, "SELECT * FROM kept"));
                pair.server.define(&["DROP VIEW kept"]);
            }
        }
    }
    let count = |cases: &Cases| cases.values().map(Vec::len).sum::<usize>() as u64;
    for (what, cases) in [("only Dovetail refused", &refusals), ("only Postgres refused", &spared)] {
        println!("{what} {}:", count(cases));
        cases.iter().for_each(|(message, seeds)| {
            println!("  {} × {message}: {}", seeds.len(), Case::new(seeds[0]).sql)
        });
    }
    println!("Postgres answered {answered}, of which {views} were also views; {} are faults", faults.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(
        answered * 2 > end - first && count(&refusals) * 50 <= answered && count(&spared) * 50 <= answered
    );
}
