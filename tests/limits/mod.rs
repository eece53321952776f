//! Each limit, set low: the refusal names its flag, on HTTP and the Postgres wire, and the server lives.

mod overload;
mod runaway;
mod sizes;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;

use crate::harness::{Launch, Server};
use crate::postgres::{connect, read_until};
use crate::shop::{BY_ITEM, SALES};

const ENDLESS: &str = "SELECT max(value % 7) FROM generate_series(1, 1000000000000000)";

fn shop(flags: &[(&str, &str)]) -> Server {
    let launch = Launch::serve().flag("--pg-listen", "127.0.0.1:0");
    let server = flags.iter().fold(launch, |launch, (name, value)| launch.flag(name, value)).start();
    server.define(&[SALES, BY_ITEM]);
    server
}

/// A connection on which `text` has been sent, whether or not that is a whole request.
fn sent(server: &Server, text: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.url().trim_start_matches("http://")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    socket.write_all(text.as_bytes()).unwrap();
    socket
}

fn post_head(path: &str, length: usize) -> String {
    format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n")
}

/// A query over HTTP whose reply is not read. Its client leaves when this is dropped.
fn begin_http(server: &Server, sql: &str) -> TcpStream {
    let body = json!({"sql": sql}).to_string();
    sent(server, &(post_head("/v1/sql", body.len()) + &body))
}

fn begin_postgres(server: &Server, sql: &str) -> TcpStream {
    connect(server, &[(b'Q', format!("{sql}\0").as_bytes())])
}

fn read_until_closed(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    text
}

#[track_caller]
fn assert_postgres_refuses(server: &Server, sql: &str, code: &str, words: &str) {
    let mut socket = begin_postgres(server, sql);
    socket.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    let error = read_until(&mut socket, b'E').1;
    assert!(error.contains(code) && error.contains(words), "{error:?}");
    assert_eq!(read_until(&mut socket, b'Z').0, "Z");
}

#[track_caller]
fn assert_too_large_on_both(server: &Server, sql: &str, words: &str) {
    server.sql(sql).assert_refused(413, &[words]);
    assert_postgres_refuses(server, sql, "54000", words);
    assert_eq!(server.number("SELECT 1"), 1);
}

#[test]
fn the_page_on_reliability_has_every_limit_with_its_default() {
    let help = crate::harness::stdout(Launch::serve().start().cli(&["serve", "--help"]));
    let page = include_str!("../../docs/reliability.md");
    let section = help.split_once("\nLimits:").unwrap().1.split("\nScaling out:").next().unwrap();
    let flags: Vec<_> = section.split("\n      --").skip(1).collect();
    assert!(flags.len() > 10, "{section}");
    for text in flags {
        let name = text.split(' ').next().unwrap();
        let default = text.split_once("[default: ").unwrap().1.split(']').next().unwrap();
        assert!(page.contains(&format!("| `--{name}` | `{default}` |")), "--{name} {default}");
    }
}

#[test]
fn a_limit_comes_from_a_variable_or_the_file_and_a_senseless_one_stops_the_start() {
    let launch = Launch::serve().file("limits.toml", "max_result_rows = 2").flag("--config", "limits.toml");
    let server = launch.env("DOVETAIL_MAX_SQL_SIZE", "1KiB").start();
    server.sql("SELECT * FROM range(3)").assert_refused(413, &["--max-result-rows"]);
    server.sql(&format!("SELECT '{:2000}'", "")).assert_refused(413, &["--max-sql-size"]);
    for (flag, value) in [("--max-queries", "0"), ("--max-request-size", "64"), ("--max-event-size", "1GiB")]
    {
        assert!(Launch::serve().flag(flag, value).refusal().contains(flag));
    }
}
