//! The Postgres wire, through real clients: psql here, and the Python and Java programs in `clients/`.
//!
//! `clients/install.sh` fetches the drivers into the folder that `POSTGRES_CLIENTS` names.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::json;

use crate::harness::{Launch, Postgres, Server, stderr, stdout};

pub const CLIENTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/postgres/clients");

fn launch() -> Launch {
    Launch::serve().flag("--pg-listen", "127.0.0.1:0")
}

/// The data that all clients read: two events in the batch view, and one in the delta.
fn shop() -> Server {
    let server = launch().start();
    server.define(&[
        "CREATE STREAM sales (ts TIMESTAMP NOT NULL, country TEXT, quantity INT, customer BIGINT,
            price DECIMAL(10, 2), weight DOUBLE, paid BOOLEAN, due DATE) WITH (event_time = 'ts')",
        "CREATE MATERIALIZED VIEW hourly AS SELECT date_trunc('hour', ts) AS hour, country,
            count(*) AS orders, sum(price) AS revenue FROM sales GROUP BY 1, 2",
    ]);
    server.send(
        "sales",
        json!([
            {"ts": "2024-03-01T10:15:00.25Z", "country": "FR", "quantity": 2, "customer": 9_000_000_000_i64,
                "price": "19.99", "weight": 0.5, "paid": true, "due": "2024-04-01"},
            {"ts": "2024-03-01T10:45:00Z", "country": "DE", "quantity": 1, "price": "5.00"},
        ]),
    );
    server.full_run();
    server.send("sales", json!([{"ts": "2024-03-01T12:05:00Z", "country": "FR", "price": "0.01"}]));
    server
}

/// A client that is aimed at this server, whatever the developer's own Postgres settings and proxies.
fn client(server: &Server, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("HOME", server.folder()).env("SERVER_URL", server.url()).current_dir(server.folder());
    command.env("PGHOST", "127.0.0.1").env("PGPORT", server.postgres_port());
    command.env("PGUSER", "anyone").env("PGDATABASE", "dovetail");
    command
}

fn psql(server: &Server, environment: &[(&str, &str)], sql: &str) -> Output {
    let mut command = client(server, "psql");
    command.envs(environment.iter().copied()).args(["-XwAt", "-c", sql]).output().expect("psql is installed")
}

pub fn installed(name: &str) -> PathBuf {
    let folder = std::env::var_os("POSTGRES_CLIENTS");
    Path::new(&folder.expect("POSTGRES_CLIENTS names a folder that clients/install.sh has filled")).join(name)
}

#[track_caller]
fn assert_passes(command: &mut Command) {
    let output = command.output().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&printed));
}

#[track_caller]
fn assert_pytest_passes(file: &str) {
    let server = shop();
    let options = ["-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"];
    assert_passes(client(&server, installed("bin/python")).args(options).arg(Path::new(CLIENTS).join(file)));
}

#[track_caller]
fn assert_says(text: String, words: &str) {
    assert!(text.contains(words), "{words:?} is not in: {text}");
}

#[test]
#[ignore = "needs the Postgres clients"]
fn psycopg_queries_and_keeps_a_session() {
    assert_pytest_passes("test_psycopg.py");
}

#[test]
#[ignore = "needs the Postgres clients"]
fn sqlalchemy_reflects_streams_and_views() {
    assert_pytest_passes("test_sqlalchemy.py");
}

#[test]
#[ignore = "needs the Postgres clients"]
fn the_queries_of_grafana_are_answered() {
    assert_pytest_passes("test_grafana.py");
}

#[test]
#[ignore = "needs the Postgres clients"]
fn psycopg_writes_in_transactions_and_reads_by_cursors() {
    assert_pytest_passes("test_writing.py");
}

#[test]
#[ignore = "needs the Postgres clients"]
fn drivers_and_data_frames_work_with_their_defaults() {
    assert_pytest_passes("test_drivers.py");
}

#[test]
#[ignore = "needs the Postgres clients"]
fn dbt_builds_and_rebuilds_a_project() {
    assert_pytest_passes("test_dbt.py");
}

#[test]
#[ignore = "needs psql and Postgres"]
fn copy_reads_and_writes_the_bytes_that_postgres_does() {
    let (server, postgres) = (launch().start(), Postgres::start());
    let columns = "(id INT, t TEXT, price NUMERIC(10, 2), ts TIMESTAMPTZ, due DATE, paid BOOLEAN, weight FLOAT8, big BIGINT)";
    postgres.run(&format!(
        r#"CREATE TABLE s {columns}; INSERT INTO s VALUES (1, '', -0.5, '1969-07-21 01:17:40.5', '0001-01-01', true, 1e100, -1), (2, NULL, 0, NULL, NULL, false, 'NaN', 9000000000),
           (3, E'a\tb\nc\\d\r"e", é;|', 12345678.9, now(), '2026-03-10', NULL, 0.1, NULL), (4, '\N', NULL, NULL, NULL, NULL, NULL, NULL), (5, '\.', 1, NULL, NULL, NULL, NULL, NULL)"#
    ));
    let copied = |client: &mut postgres::Client, options: &str| {
        let mut bytes = Vec::new();
        client
            .copy_out(&format!("COPY (SELECT * FROM s ORDER BY id) TO STDOUT {options}"))
            .unwrap()
            .read_to_end(&mut bytes)
            .unwrap();
        bytes
    };
    let mut ours = postgres::Client::connect(
        &format!("host=127.0.0.1 user=u port={}", server.postgres_port()),
        postgres::NoTls,
    )
    .unwrap();
    for options in [
        "",
        "(FORMAT csv, HEADER)",
        "WITH BINARY",
        "(DELIMITER '|', NULL 'none')",
        r"CSV DELIMITER ';' QUOTE '#' ESCAPE '\'",
    ] {
        ours.batch_execute(&format!("DROP STREAM IF EXISTS s; CREATE STREAM s {columns}")).unwrap();
        let theirs = copied(&mut postgres.connect(), options);
        let mut writer = ours.copy_in(&format!("COPY s FROM STDIN {options}")).unwrap();
        writer.write_all(&theirs).unwrap();
        assert_eq!(writer.finish().unwrap(), 5);
        assert_eq!(
            copied(&mut ours, options).escape_ascii().to_string(),
            theirs.escape_ascii().to_string(),
            "{options}"
        );
    }
    server.write("saved.csv", "\u{feff}id,t\r\n6,\"x\r\ny\"\r\n7,z");
    assert_eq!(stdout(psql(&server, &[], r"\copy s (id, t) FROM saved.csv CSV HEADER")), "COPY 2\n");
    server.assert("SELECT t FROM s WHERE id > 5", json!([["x\r\ny"], ["z"]]));
}

#[test]
#[ignore = "needs the Postgres clients and Java"]
fn the_jdbc_driver_queries_and_browses() {
    let server = shop();
    let mut java = client(&server, "java");
    // The driver sends this zone at the start, and with every timestamp.
    java.arg("-Duser.timezone=Asia/Kolkata").arg("-cp").arg(installed("postgresql.jar"));
    assert_passes(java.arg(Path::new(CLIENTS).join("Jdbc.java")));
}

#[test]
#[ignore = "needs psql"]
fn psql_queries_and_describes() {
    let server = shop();
    let run = |sql| stdout(psql(&server, &[], sql));
    assert_eq!(
        run("SELECT * FROM sales ORDER BY ts LIMIT 1"),
        "2024-03-01 10:15:00.25+00|FR|2|9000000000|19.99|0.5|t|2024-04-01\n"
    );
    assert_eq!(run(r"\d"), "public|hourly|view|dovetail\npublic|sales|table|dovetail\n");
    assert_eq!(run(r"\dt"), "public|sales|table|dovetail\n");
    assert_eq!(run(r"\dv"), "public|hourly|view|dovetail\n");
    assert_eq!(run(r"\dn"), "public|dovetail\nsystem|dovetail\n");
    assert_says(run(r"\d sales"), "ts|timestamp with time zone||not null|\ncountry|text|||\n");
    assert_says(run(r"\d+ sales"), "price|numeric(10,2)|");
    assert_says(run(r"\d+ hourly"), "orders|bigint|");
    assert_says(run(r"\d system.rejects"), "message|text|");
    assert_says(run(r"\dt+"), "public|sales|table|");
    assert_says(run(r"\du"), "dovetail|");
    assert_says(run(r"\l"), "dovetail|dovetail|");
    assert_says(run(r"SHOW STREAMS"), "sales|ts|");
}

#[test]
#[ignore = "needs psql"]
fn a_token_is_the_password_and_has_its_role_on_the_wire_too() {
    let launch =
        launch().flag("--admin-token", "aaa").flag("--read-token", "rrr").flag("--write-token", "www");
    let server = launch.start();
    let run = |token, sql: &str| psql(&server, &[("PGPASSWORD", token)], sql);
    assert_eq!(stdout(run("aaa", "SELECT 1")), "1\n");
    assert_eq!(stdout(run("rrr", "SELECT current_user")), "anyone\n");
    assert_says(stderr(run("rr", "SELECT 1")), "password authentication failed");
    assert_says(stderr(run("", "SELECT 1")), "no password supplied");
    assert_eq!(stdout(run("aaa", "CREATE STREAM s (k TEXT)")), "CREATE STREAM\n");
    assert_eq!(stdout(run("www", "INSERT INTO s VALUES ('a')")), "INSERT 0 1\n");
    server.with_token("www").define(&["INSERT INTO s VALUES ('b')"]);
    for sql in [
        "SELECT * FROM s",
        "INSERT INTO s SELECT * FROM s",
        "COPY s TO STDOUT",
        "DROP STREAM s",
        "SHOW VIEWS",
    ] {
        assert_says(stderr(run("www", sql)), "only sends events");
    }
    for sql in ["INSERT INTO s VALUES ('c')", "COPY s FROM STDIN", "DELETE FROM s"] {
        assert_says(stderr(run("rrr", sql)), "only reads");
        assert_says(stderr(run("rrr", &format!("BEGIN READ WRITE; {sql}"))), "only runs queries");
    }
    assert_eq!(stdout(run("rrr", "SELECT count(*) FROM s")), "2\n");
}

#[test]
#[ignore = "needs psql and openssl"]
fn with_a_certificate_only_tls_is_served() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name).to_str().unwrap().to_owned();
    for (certificate, key) in [("cert", "key"), ("other-cert", "other-key")] {
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=127.0.0.1";
        let files = ["-out", &path(certificate), "-keyout", &path(key)];
        assert_passes(Command::new("openssl").args(request.split(' ')).args(files));
    }
    let with_key = |key| launch().flag("--pg-tls-cert", &path("cert")).flag("--pg-tls-key", &path(key));
    assert_says(with_key("other-key").refusal(), "is not a certificate for the key");

    let server = with_key("key").start();
    let verified = [("PGSSLMODE", "verify-full"), ("PGSSLROOTCERT", &path("cert"))];
    assert_eq!(stdout(psql(&server, &verified, "SELECT 1")), "1\n");
    assert_says(stderr(psql(&server, &[("PGSSLMODE", "disable")], "SELECT 1")), "only takes TLS");
}

#[test]
#[ignore = "needs psql"]
fn the_query_timeout_holds_for_data_and_for_the_catalog() {
    let server = launch().flag("--query-timeout", "200ms").start();
    for columns in ["max(value % 7)", "version(), max(value % 7)"] {
        let sql = format!("SELECT {columns} FROM generate_series(1, 1000000000000000)");
        assert_says(stderr(psql(&server, &[], &sql)), "--query-timeout");
    }
}

#[test]
fn a_bad_certificate_or_an_open_address_stops_the_start() {
    let with_certificate = || launch().file("cert", "not PEM").flag("--pg-tls-cert", "cert");
    assert_says(with_certificate().refusal(), "--pg-tls-key");
    assert_says(with_certificate().flag("--pg-tls-key", "cert").refusal(), "PEM");
    assert_says(launch().flag("--pg-listen", "0.0.0.0:0").refusal(), "DOVETAIL_ADMIN_TOKEN");
}

/// Connects with protocol 3.0, sends `messages`, and returns the socket.
pub fn connect(server: &Server, messages: &[(u8, &[u8])]) -> TcpStream {
    let mut socket = TcpStream::connect(format!("127.0.0.1:{}", server.postgres_port())).unwrap();
    socket.write_all(b"\0\0\0\x10\0\x03\0\0user\0u\0\0").unwrap();
    for (tag, body) in messages {
        socket.write_all(&[&[*tag], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat()).unwrap();
    }
    read_until(&mut socket, b'Z');
    socket
}

/// The tags of the messages up to the first with the tag `last`, and that one's body.
pub fn read_until(socket: &mut TcpStream, last: u8) -> (String, String) {
    let mut tags = String::new();
    loop {
        let mut head = [0; 5];
        socket.read_exact(&mut head).unwrap();
        let mut body = vec![0; u32::from_be_bytes(head[1..].try_into().unwrap()) as usize - 4];
        socket.read_exact(&mut body).unwrap();
        tags.push(head[0].into());
        if head[0] == last {
            return (tags, String::from_utf8_lossy(&body).into());
        }
    }
}

#[test]
fn an_error_skips_to_the_next_sync_and_the_connection_lives_on() {
    let server = launch().start();
    let (parse, execute, sync) = ((b'P', &b"\0SELECT $1\0\0\0"[..]), (b'E', &[0; 5][..]), (b'S', &[][..]));
    let (too_few, enough) = ((b'B', &[0; 8][..]), (b'B', &b"\0\0\0\0\0\x01\0\0\0\x01x\0\0"[..]));
    let mut socket = connect(&server, &[parse, too_few, execute, sync, enough, execute, sync]);
    assert_eq!(read_until(&mut socket, b'Z').0, "1EZ");
    assert_eq!(read_until(&mut socket, b'Z').0, "2DCZ");
}

#[test]
fn a_stop_ends_idle_and_working_connections() {
    let mut server = launch().start();
    let idle = connect(&server, &[]);
    // Its rows have no end, and they are not read.
    let mut reading = connect(&server, &[(b'Q', b"SELECT * FROM generate_series(1, 1000000000000000)\0")]);
    read_until(&mut reading, b'D');
    let working =
        connect(&server, &[(b'Q', b"SELECT max(value % 7) FROM generate_series(1, 1000000000000000)\0")]);
    assert!(server.terminate().success());
    for mut socket in [idle, working] {
        assert_says(read_until(&mut socket, b'E').1, "57P01");
    }
}
