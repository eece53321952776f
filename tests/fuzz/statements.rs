//! The statement parser. The text that it keeps for later must read back, and splitting must not change a meaning.

use dovetail_shared_logic::ErrorKind;
use dovetail_shared_logic::statement::{self, Definition, Statement, limits};
use itertools::Itertools;
use rand::prelude::*;

use super::{mutate, rounds};

const STATEMENTS: [&str; 10] = [
    "CREATE STREAM IF NOT EXISTS \"É\" ( ts TIMESTAMP NOT NULL , n DECIMAL ( 12 , 2 ) , d DATE AS ( CAST ( ts AS DATE ) ) \
     ) WITH ( event_time = 'ts' , null_values = 'NA,-' )",
    "CREATE OR REPLACE MATERIALIZED VIEW v WITH ( mode = 'kappa' ) AS SELECT k , sum ( n ) FILTER ( WHERE n > 0 ) \
     FROM s GROUP BY 1 , session ( ts , INTERVAL '5 minutes' ) -- é\n",
    "CREATE VIEW w AS WITH a AS ( VALUES ( 1 , 'it''s' ) ) SELECT * FROM a UNION ALL ( SELECT 2 , $$x;y$$ ) ;",
    "ALTER STREAM s ADD COLUMN c BIGINT AS ( j ->> '𠮷' )",
    "DELETE FROM s /* é */ WHERE k IN ( 'a' , E'b\\n' ) AND NOT n BETWEEN - 1 AND 1e3 ;",
    "DROP MATERIALIZED VIEW IF EXISTS v",
    "EXPLAIN ANALYZE SELECT CASE WHEN a THEN [ 1 , 2 ] [ 1 ] ELSE $1 :: INT END FROM s LEFT JOIN t USING ( k )",
    "SELECT rank ( ) OVER ( PARTITION BY k ORDER BY n DESC ) \r\n FROM history ( 's' ) LIMIT 5",
    "DESCRIBE system . rejects",
    "SHOW VIEWS",
];
const PIECES: &[&[u8]] = &[
    b"'",
    b"\"",
    b"(",
    b")",
    b";",
    b"--",
    b"/*",
    b"*/",
    b"/*!",
    b"$$",
    b"\\",
    b"\n",
    b"\r",
    b"\0",
    b"\xc3\xa9",
];

fn statement(rng: &mut StdRng, vocabulary: &[&str]) -> String {
    let mut words = STATEMENTS.choose(rng).unwrap().split(' ').collect_vec();
    let start = rng.random_range(0..words.len());
    let end = words.len().min(start + rng.random_range(1..4));
    match rng.random_range(0..8) {
        0 => drop(words.drain(start..end)),
        1 | 2 => words[start] = vocabulary.choose(rng).unwrap(),
        3 => words.insert(start, vocabulary.choose(rng).unwrap()),
        4 => drop(words.splice(start..start, words[start..end].repeat(1 << rng.random_range(0..10)))),
        _ => return String::from_utf8_lossy(&mutate(rng, words.join(" ").as_bytes(), PIECES)).into(),
    }
    words.join(" ")
}

fn check(sql: &str) -> bool {
    let (parts, parsed) = (statement::split(sql), statement::parse(sql));
    let parsed = match parsed {
        Ok(parsed) => parsed,
        Err(error) => {
            assert!(matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge), "{sql:?}: {error:?}");
            assert!(error.place.is_none_or(|place| place.line <= sql.split('\n').count() as u64), "{sql:?}");
            return false;
        }
    };
    let parts = parts.expect(sql).iter().map(|part| statement::parse(part).expect(sql)).collect_vec();
    assert_eq!(parts, std::slice::from_ref(&parsed), "{sql:?}");
    let conditions = match parsed {
        Statement::Define(Definition::CreateView { query, .. }) => {
            statement::parse_query(&query).expect(sql);
            Vec::new()
        }
        Statement::Delete { predicate, .. } => vec![predicate],
        Statement::Define(Definition::AddColumn { column, .. }) => vec![column.computed],
        Statement::Define(Definition::CreateStream { columns, .. }) => {
            columns.into_iter().map(|column| column.computed).collect()
        }
        _ => Vec::new(),
    };
    conditions.iter().flatten().for_each(|text| drop(statement::parse_expr(text).expect(sql)));
    true
}

#[test]
fn any_text_gives_a_statement_that_reads_back_or_an_error() {
    let fuzz = || {
        assert!(STATEMENTS.into_iter().all(|sql| statement::parse(sql).map(|_| check(sql)).expect(sql)));
        let vocabulary = STATEMENTS.iter().flat_map(|sql| sql.split(' ')).unique().collect_vec();
        rounds(|rng| check(&statement(rng, &vocabulary)));
    };
    std::thread::Builder::new().stack_size(limits::STACK_BYTES).spawn(fuzz).unwrap().join().unwrap();
}
