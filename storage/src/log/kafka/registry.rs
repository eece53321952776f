//! The client of a schema registry. A schema never changes, so each is fetched once.
//!
//! That happens on a thread of its own, which tries until it has an answer. So a registry that is down holds up only the
//! streams that wait for a schema.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dovetail_formats::records::Schemas;
use dovetail_shared_logic::catalog::Secret;
use dovetail_shared_logic::{Error, Result};
use parking_lot::{Condvar, Mutex};
use serde::Deserialize;
use ureq::Agent;

use crate::tls;

/// How long a reader waits for the first try.
const PATIENCE: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The registry's code for an id that it has never given.
const UNKNOWN_SCHEMA: u32 = 40_403;

type Answer = Result<Arc<str>, String>;

pub struct Registry {
    url: String,
    agent: Agent,
    this: Weak<Self>,
    /// By id: the registry's answer, or why there is none yet.
    known: Mutex<HashMap<u32, Result<Answer>>>,
    answered: Condvar,
}

#[derive(Deserialize)]
struct Reply {
    schema: Option<String>,
    #[serde(rename = "schemaType")]
    kind: Option<String>,
    #[serde(default)]
    references: Vec<serde_json::Value>,
    error_code: Option<u32>,
}

impl Registry {
    /// A user and a password in the URL are sent as basic authentication.
    pub fn new(url: &Secret) -> Result<Arc<Self>> {
        let url = url.reveal()?.trim_end_matches('/').to_owned();
        if !url.starts_with("http://") && !url.starts_with("https://") {
            return Err(Error::invalid("--schema-registry is a URL that starts with http:// or https://"));
        }
        let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.timeout_global(Some(TIMEOUT)).tls_config(tls::for_ureq()).build().new_agent();
        Ok(Arc::new_cyclic(|this| Self {
            url,
            agent,
            this: this.clone(),
            known: Mutex::default(),
            answered: Condvar::new(),
        }))
    }

    /// Why some schema that has been asked for is still missing.
    pub fn delay(&self) -> Option<Error> {
        self.known.lock().values().find_map(|answer| answer.clone().err())
    }

    fn fetch(&self, id: u32) -> Result<Answer> {
        let mut reply =
            self.agent.get(format!("{}/schemas/ids/{id}", self.url)).call().map_err(|error| match error {
                ureq::Error::BadUri(_) => waiting(id, "its URL is not valid"),
                error => waiting(id, error),
            })?;
        let status = reply.status();
        Ok(match reply.body_mut().read_json() {
            Ok(Reply { error_code: Some(UNKNOWN_SCHEMA), .. }) => {
                Err(format!("the schema registry has no schema {id}"))
            }
            Ok(Reply { kind: Some(kind), .. }) if kind != "AVRO" => {
                Err(format!("the schema {id} is {kind}, and not Avro"))
            }
            Ok(Reply { references, .. }) if !references.is_empty() => Err(format!(
                "the schema {id} refers to other subjects: register it with those types written out"
            )),
            Ok(Reply { schema: Some(schema), .. }) if status.is_success() => Ok(schema.into()),
            _ => return Err(waiting(id, format!("it answers with status {status}"))),
        })
    }
}

impl Schemas for Registry {
    fn get(&self, id: u32) -> Result<Answer> {
        let mut known = self.known.lock();
        if let Some(answer) = known.get(&id) {
            return answer.clone();
        }
        let this = self.this.clone();
        std::thread::Builder::new().name("schema-registry".into()).spawn(move || {
            while let Some(registry) = this.upgrade() {
                let answer = registry.fetch(id);
                let is_final = answer.is_ok();
                registry.known.lock().insert(id, answer);
                registry.answered.notify_all();
                if is_final {
                    return;
                }
                std::thread::sleep(RETRY_PAUSE);
            }
        })?;
        known.insert(id, Err(waiting(id, "it has not answered yet")));
        self.answered.wait_while_for(&mut known, |known| known[&id].is_err(), PATIENCE);
        known[&id].clone()
    }
}

fn waiting(id: u32, reason: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("records wait for the schema {id} from the --schema-registry: {reason}"))
}
