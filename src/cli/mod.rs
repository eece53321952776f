//! The command line: the server as a process, and its client commands. It is part of the binary, not of the library.

mod arguments;
mod backup;
mod client;
mod cluster;
mod configuration;
mod demo;
mod limits;
mod logging;
mod memory;
mod probes;
mod scaling;
mod server;
mod token;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::cli::arguments::Command;

pub fn main() -> ExitCode {
    memory::hold_freed_pages();
    match configuration::read().and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        // As in `dovetail sql … | head`: the reader has all that it wants.
        Err(error) if client::is_closed_output(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(arguments) => server::serve(&arguments),
        Command::Cluster(arguments) => cluster::run(&arguments),
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Sql(arguments) => client::sql::run(&arguments),
        Command::Apply(arguments) => client::apply::run(&arguments),
        Command::Ingest(arguments) => client::ingest::run(&arguments),
        Command::Load(arguments) => client::load::run(&arguments),
        Command::Batch(arguments) => client::batch::run(&arguments),
        Command::Status(arguments) => client::status::run(&arguments),
        Command::Verify(arguments) => client::verify::run(&arguments),
        Command::Follow(arguments) => client::follow::run(&arguments),
        Command::Token(arguments) => token::run(&arguments),
        Command::Backup(arguments) => backup::backup(&arguments),
        Command::Restore(arguments) => backup::restore(&arguments),
    }
}
