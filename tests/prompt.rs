//! The prompt of `dovetail sql`, on a terminal.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use crate::harness::{Running, Server, eventually};

/// Types `keys` at a new prompt, and waits for `answer`.
fn type_at_prompt(server: &Server, keys: &str, answer: &str) {
    let screen = server.folder().join("screen");
    let (input, mut keyboard) = std::io::pipe().unwrap();
    let mut terminal = Command::new("script");
    terminal.args(["--quiet", "--command", "exec \"$PROGRAM\" sql", "/dev/null"]).env_clear();
    terminal.env("PROGRAM", env!("CARGO_BIN_EXE_dovetail")).env("DOVETAIL_URL", server.url());
    terminal.env("HOME", server.folder()).env("TERM", "xterm");
    let _running = Running::new(terminal.stdin(input).stdout(File::create(&screen).unwrap()));
    let shows = |text| String::from_utf8_lossy(&fs::read(&screen).unwrap()).contains(text);
    eventually("the prompt shows", || shows("dovetail> "));
    keyboard.write_all(keys.as_bytes()).unwrap();
    eventually("the answer shows", || shows(answer));
}

#[test]
#[ignore = "needs `script` from util-linux"]
fn the_up_arrow_recalls_a_statement_from_an_earlier_prompt() {
    let server = Server::with(&[]);
    type_at_prompt(&server, "SELECT 6 * 7 AS n;\r", "| 42 |");
    type_at_prompt(&server, "\x1b[A\r", "| 42 |");
}
