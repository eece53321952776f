//! A reader of a view's change feed, which keeps a copy of the view as a subscriber would.

use std::io::{BufRead, BufReader, Lines};

use serde_json::Value;
use ureq::BodyReader;

use super::Client;
use super::rows::{Row, rows_of_reply};

pub struct Feed {
    lines: Lines<BufReader<BodyReader<'static>>>,
    /// The view, as the events read so far describe it.
    pub rows: Vec<Row>,
    pub last_id: Option<String>,
}

impl Feed {
    /// `view` may have a query string.
    pub fn open(client: &Client, view: &str) -> Self {
        Self::resume(client, view, None, Vec::new())
    }

    /// Connects as a subscriber that had `rows` at `last_id`.
    pub fn resume(client: &Client, view: &str, last_id: Option<String>, rows: Vec<Row>) -> Self {
        let headers: Vec<_> = last_id.iter().map(|id| ("Last-Event-ID", id.as_str())).collect();
        let (view, query) = view.split_at(view.find('?').unwrap_or(view.len()));
        let response =
            client.open("GET", &format!("/v1/views/{view}/changes{query}"), &headers, &[]).unwrap();
        assert_eq!(response.status(), 200);
        Self { lines: BufReader::new(response.into_body().into_reader()).lines(), rows, last_id }
    }

    /// Waits for the next event, applies it to [`Self::rows`], and returns its name and data.
    pub fn advance(&mut self) -> (String, Value) {
        let (name, data) = self.read();
        match name.as_str() {
            "snapshot" => self.rows = rows_of_reply(&data["rows"]),
            "change" => {
                for row in rows_of_reply(&data["removed"]) {
                    let index = self.rows.iter().position(|other| *other == row);
                    self.rows.remove(index.unwrap_or_else(|| panic!("{row:?} was removed but never added")));
                }
                self.rows.extend(rows_of_reply(&data["added"]));
            }
            _ => panic!("unexpected event {name}: {data}"),
        }
        (name, data)
    }

    /// Reads on to the feed's end, and returns the error that it ends with.
    pub fn failure(&mut self) -> String {
        loop {
            let (name, data) = self.read();
            if name == "error" {
                assert!(self.lines.by_ref().map_while(Result::ok).all(|line| line.is_empty()));
                return data.to_string();
            }
        }
    }

    fn read(&mut self) -> (String, Value) {
        let (mut name, mut data) = (String::new(), String::new());
        loop {
            let line = self.lines.next().expect("the feed ended").unwrap();
            match line.split_once(':').map(|(field, value)| (field, value.trim())) {
                Some(("event", value)) => name = value.into(),
                Some(("id", value)) => self.last_id = Some(value.into()),
                Some(("data", value)) => data.push_str(value),
                None if !data.is_empty() => return (name, serde_json::from_str(&data).unwrap()),
                _ => {}
            }
        }
    }
}
