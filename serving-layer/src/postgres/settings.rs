//! A connection's settings. A value is taken only if Dovetail behaves as it asks.

use std::collections::BTreeMap;
use std::time::Duration;

use dovetail_shared_logic::meaning::Zone;

use super::error::{Cause, Reply};
use crate::access::{Caller, Role};

/// The release of Postgres whose catalog clients should expect.
pub(super) const SERVER_VERSION: &str = "16.0";

enum Rule {
    Fixed,
    /// Any value, since it bears on no result.
    Free,
    /// Values that ask for what Dovetail does anyway, in lower case and without spaces; and advice.
    Only(&'static [&'static str], &'static str),
    Switch,
    Timeout,
    SearchPath,
    Zone,
}

const ISOLATION: Rule = Rule::Only(
    &["readcommitted", "readuncommitted"],
    "each statement reads a snapshot of its own; use READ COMMITTED, or one statement",
);
const ON: Rule = Rule::Only(&["on", "true", "1"], "it is always on");
const NO_LIMIT: Rule = Rule::Only(&["0"], "idle connections are never closed");

/// The settings that are sent to the client at the start and whenever they change: name, default, rule.
const REPORTED: &[(&str, &str, Rule)] = &[
    ("application_name", "", Rule::Free),
    // SQL_ASCII asks for the server's bytes, unconverted.
    ("client_encoding", "UTF8", Rule::Only(&["utf8", "utf-8", "unicode", "sql_ascii"], "use UTF8")),
    ("DateStyle", "ISO, MDY", Rule::Only(&["iso", "iso,mdy", "iso,ymd"], "use ISO")),
    ("default_transaction_read_only", "off", Rule::Switch),
    ("in_hot_standby", "off", Rule::Fixed),
    ("integer_datetimes", "on", Rule::Fixed),
    ("IntervalStyle", "postgres", Rule::Only(&["postgres"], "use postgres")),
    ("is_superuser", "off", Rule::Fixed),
    ("server_encoding", "UTF8", Rule::Fixed),
    ("server_version", SERVER_VERSION, Rule::Fixed),
    ("standard_conforming_strings", "on", ON),
    ("TimeZone", "UTC", Rule::Zone),
];

const UNREPORTED: &[(&str, &str, Rule)] = &[
    ("bytea_output", "hex", Rule::Only(&["hex"], "use hex")),
    ("client_min_messages", "notice", Rule::Free),
    ("default_table_access_method", "heap", Rule::Fixed),
    ("default_transaction_isolation", "read committed", ISOLATION),
    ("extra_float_digits", "1", Rule::Only(&["1", "2", "3"], "floats are always sent exactly")),
    ("idle_in_transaction_session_timeout", "0", NO_LIMIT),
    ("idle_session_timeout", "0", NO_LIMIT),
    ("jit", "off", Rule::Free),
    ("lc_collate", "C", Rule::Fixed),
    ("lock_timeout", "0", Rule::Free),
    ("max_identifier_length", "63", Rule::Fixed),
    ("max_index_keys", "32", Rule::Fixed),
    ("search_path", "public", Rule::SearchPath),
    ("server_version_num", "160000", Rule::Fixed),
    ("statement_timeout", "0", Rule::Timeout),
    ("transaction_isolation", "read committed", ISOLATION),
    ("transaction_read_only", "off", Rule::Switch),
];

type Values = BTreeMap<&'static str, String>;

#[derive(Clone)]
pub(super) struct Settings {
    pub caller: Caller,
    pub user: String,
    pub database: String,
    pub process: i32,
    /// From the startup message. `RESET` goes back to these.
    initial: Values,
    session: Values,
    /// Until the end of the transaction.
    local: Values,
}

impl Settings {
    pub(super) fn at_startup(
        parameters: &BTreeMap<String, String>,
        process: i32,
        caller: Caller,
    ) -> Reply<Self> {
        let (user, database, initial, session, local) = Default::default();
        let mut settings = Self { caller, user, database, process, initial, session, local };
        if matches!(settings.caller.role, Role::Read | Role::Tenant) {
            settings.set("default_transaction_read_only", Some("on"), false)?;
        }
        for (name, value) in parameters {
            match name.as_str() {
                "user" => settings.user.clone_from(value),
                "database" => settings.database.clone_from(value),
                "options" => {
                    for option in value.split_whitespace().filter(|option| *option != "-c") {
                        let pair = option.strip_prefix("-c").or(option.strip_prefix("--")).unwrap_or(option);
                        let (name, value) = pair.split_once('=').ok_or_else(|| {
                            Cause::BadValue.with(format!("write the option {option:?} as -c NAME=VALUE"))
                        })?;
                        settings.set(name, Some(value), false)?;
                    }
                }
                _ => settings.set(name, Some(value), false)?,
            }
        }
        if settings.database.is_empty() {
            settings.database.clone_from(&settings.user);
        }
        settings.initial = std::mem::take(&mut settings.session);
        Ok(settings)
    }

    /// The setting's proper name, and its value.
    pub(super) fn get(&self, name: &str) -> Reply<(&'static str, &str)> {
        let (name, default, _) = find(name)?;
        Ok((name, self.value(name).unwrap_or(default)))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.reported().chain(self.values(UNREPORTED))
    }

    pub(super) fn reported(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.values(REPORTED)
    }

    pub(super) fn zone(&self) -> Zone {
        self.value("TimeZone").and_then(|zone| Zone::in_setting(zone).ok()).unwrap_or(Zone::UTC)
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.value("transaction_read_only") == Some("on")
    }

    pub(super) fn statement_timeout(&self) -> Option<Duration> {
        self.value("statement_timeout").and_then(duration).filter(|limit| !limit.is_zero())
    }

    /// `None` goes back to the value at the start.
    pub(super) fn set(&mut self, name: &str, value: Option<&str>, local: bool) -> Reply {
        let (name, default, rule) = find(name)?;
        let value = match value {
            Some(value) => rule.accept(value, default).map_err(|advice| {
                Cause::Unsupported.with(format!("{name} cannot be set to {value:?}: {advice}"))
            })?,
            None => self.initial.get(name).map_or(*default, String::as_str).into(),
        };
        self.local.remove(name);
        if local { &mut self.local } else { &mut self.session }.insert(name, value);
        Ok(())
    }

    pub(super) fn reset_all(&mut self) {
        self.session.clear();
        self.local.clear();
    }

    pub(super) fn end_transaction(&mut self) {
        self.local.clear();
    }

    fn value(&self, name: &str) -> Option<&str> {
        let set = [&self.local, &self.session, &self.initial].into_iter().find_map(|set| set.get(name));
        let inherited =
            || (name == "transaction_read_only").then(|| self.value("default_transaction_read_only"))?;
        set.map(String::as_str).or_else(inherited)
    }

    fn values(&self, known: &'static [(&str, &str, Rule)]) -> impl Iterator<Item = (&'static str, &str)> {
        known.iter().map(|(name, default, _)| (*name, self.value(name).unwrap_or(default)))
    }
}

impl Rule {
    /// The value to keep, or advice.
    fn accept(&self, value: &str, default: &str) -> Result<String, &'static str> {
        let plain = value.to_lowercase().replace([' ', '"', '\''], "");
        let kept = match self {
            Self::Zone => {
                return Zone::in_setting(value)
                    .map(Zone::setting)
                    .or(Err("give a zone such as 'Asia/Tokyo'"));
            }
            Self::Fixed => Err("it describes the server"),
            Self::Free if value.len() > 1024 || value.contains('\0') => Err("use a short line of text"),
            Self::Free => Ok(value),
            Self::Only(values, advice) => values.contains(&&*plain).then_some(default).ok_or(*advice),
            Self::Switch if ["on", "true", "1"].contains(&&*plain) => Ok("on"),
            Self::Switch => ["off", "false", "0"].contains(&&*plain).then_some("off").ok_or("use on or off"),
            Self::Timeout => duration(value).map(|_| value).ok_or("give milliseconds, or a time like '30s'"),
            Self::SearchPath => {
                let known =
                    plain.split(',').all(|schema| matches!(schema, "public" | "$user" | "pg_catalog"));
                (known && plain.contains("public"))
                    .then_some(default)
                    .ok_or("streams and views are in public")
            }
        };
        kept.map(Into::into)
    }
}

fn find(name: &str) -> Reply<&'static (&'static str, &'static str, Rule)> {
    let found = REPORTED.iter().chain(UNREPORTED).find(|(known, ..)| known.eq_ignore_ascii_case(name));
    found.ok_or_else(|| {
        Cause::UnknownSetting.with(format!("there is no setting {name:?}; SHOW ALL lists them"))
    })
}

fn duration(text: &str) -> Option<Duration> {
    text.parse().map(Duration::from_millis).ok().or_else(|| humantime::parse_duration(text).ok())
}
