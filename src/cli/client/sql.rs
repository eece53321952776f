//! `dovetail sql`: statements from an argument, a prompt or standard input, with their results streamed.

use std::io::{self, BufReader, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::util::pretty::{pretty_format_batches, pretty_format_batches_with_schema};
use dovetail_shared_logic::statement;
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};
use serde_json::json;

use super::http::Client;
use super::output;
use crate::cli::arguments::{OutputFormat, Sql};

/// A table's widths depend on all its rows, so a longer result is printed as several tables.
const TABLE_ROWS: usize = 10_000;
/// How many statements the prompt remembers.
const HISTORY_ENTRIES: usize = 1000;
const CUT_SHORT: &str = "the result was cut short; the server's log has the reason";

pub fn run(arguments: &Sql) -> Result<()> {
    let format = arguments.format;
    if format == OutputFormat::Parquet && io::stdout().is_terminal() {
        bail!("Parquet is not text; redirect the output to a file");
    }
    let client = Client::new(&arguments.connection)?;
    match &arguments.query {
        Some(script) => run_script(&client, script, format),
        None if io::stdin().is_terminal() => prompt(&client, format),
        None => run_script(&client, &io::read_to_string(io::stdin())?, format),
    }
}

fn prompt(client: &Client, format: OutputFormat) -> Result<()> {
    output::note(
        "End a statement with a semicolon. SHOW STREAMS; and SHOW VIEWS; list what there is. Ctrl-D leaves.",
    );
    let mut editor =
        DefaultEditor::with_config(Config::builder().max_history_size(HISTORY_ENTRIES)?.build())?;
    let mut history = history_file();
    if let Some(file) = history.as_ref().filter(|file| file.exists())
        && let Err(error) = editor.load_history(file)
    {
        output::note(format_args!("cannot read the history in {}: {error}", file.display()));
    }
    let mut script = String::new();
    loop {
        match editor.readline(if script.is_empty() { "dovetail> " } else { "       -> " }) {
            Ok(line) if script.is_empty() && line.trim().is_empty() => {}
            Ok(line)
                if script.is_empty()
                    && matches!(line.trim().trim_end_matches(';'), "exit" | "quit" | "\\q") =>
            {
                return Ok(());
            }
            Ok(line) => script += &format!("{line}\n"),
            Err(ReadlineError::Interrupted) => script.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        if script.trim_end().ends_with(';') {
            editor.add_history_entry(script.trim_end())?;
            // At once, so that it outlasts a Ctrl-C during the query. A failure is reported only once.
            if let Some(file) = &history
                && let Err(error) = editor.append_history(file)
            {
                output::note(format_args!("cannot keep the history in {}: {error}", file.display()));
                history = None;
            }
            match run_script(client, &script, format) {
                Err(error) if output::is_closed_output(&error) => return Err(error),
                Err(error) => output::note(format_args!("error: {error:#}")),
                Ok(()) => {}
            }
            script.clear();
        }
    }
}

fn history_file() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".dovetail_history"))
}

fn run_script(client: &Client, script: &str, format: OutputFormat) -> Result<()> {
    let statements = statement::split(script)?;
    if format == OutputFormat::Parquet && statements.len() != 1 {
        bail!("a Parquet file holds one result; give exactly one statement");
    }
    statements.iter().try_for_each(|sql| run_statement(client, sql, format))
}

fn run_statement(client: &Client, sql: &str, format: OutputFormat) -> Result<()> {
    let accept = match format {
        OutputFormat::Table => "application/vnd.apache.arrow.stream",
        OutputFormat::Csv => "text/csv",
        OutputFormat::Json => "application/x-ndjson",
        OutputFormat::Parquet => "application/vnd.apache.parquet",
    };
    let sent = client.post("/v1/sql", &[("Accept", accept)]).send_json(json!({ "sql": sql }));
    let notices = sent.iter().flat_map(|reply| reply.headers().get_all("dovetail-notice"));
    notices.filter_map(|notice| notice.to_str().ok()).for_each(output::note);
    let result = client.check(sent)?.into_reader();
    if format == OutputFormat::Table { print_tables(result) } else { copy(result) }
}

fn copy(mut result: impl Read) -> Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match result.read(&mut buffer).context(CUT_SHORT)? {
            0 => return Ok(()),
            length => output::write(&buffer[..length])?,
        }
    }
}

/// Disguises a broken connection's `UnexpectedEof`, which Arrow would take for the end of a whole stream.
struct Unbroken<R>(R);

impl<R: Read> Read for Unbroken<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(io::Error::other)
    }
}

fn print_tables(result: impl Read) -> Result<()> {
    let mut batches = StreamReader::try_new(BufReader::new(Unbroken(result)), None).context(CUT_SHORT)?;
    let mut page: Vec<RecordBatch> = Vec::new();
    for batch in &mut batches {
        if page.iter().map(RecordBatch::num_rows).sum::<usize>() >= TABLE_ROWS {
            output::line(pretty_format_batches(&std::mem::take(&mut page))?)?;
        }
        page.push(batch.context(CUT_SHORT)?);
    }
    output::line(pretty_format_batches_with_schema(batches.schema(), &page)?)
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::Schema;
    use arrow::ipc::writer::StreamWriter;

    use super::*;

    struct Disconnected;

    impl Read for Disconnected {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }

    #[test]
    fn a_result_that_breaks_off_between_batches_is_an_error() {
        let unfinished = StreamWriter::try_new(Vec::new(), &Schema::empty()).unwrap();
        let error = print_tables(unfinished.get_ref().as_slice().chain(Disconnected)).unwrap_err();
        assert_eq!(error.to_string(), CUT_SHORT);
    }
}
