//! Where a deployment's data lies. The log and the store only make sense together, so a data folder and a
//! namespace each record the backends that they were made with, and refuse any others.

use dovetail_shared_logic::{Error, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Backends;
use crate::store::{LocalStore, Store, document};

const IDENTITY: &str = "process.json";
const PLACEMENT: &str = "backends.json";

/// What a data folder records.
#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
struct Placement {
    kafka: bool,
    s3: bool,
    /// Where the other half is, if the folder holds only one of the log and the store.
    namespace: Option<String>,
    store: Option<String>,
}

/// What a namespace records.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LogPlace {
    Kafka,
    /// The data folder with this identity.
    Folder(String),
}

impl Placement {
    fn of(backends: &Backends) -> Self {
        let (kafka, s3) = (backends.kafka.is_some(), backends.store.is_some());
        let url = backends.store.as_ref().map(|store| store.url.trim_end_matches('/').to_owned());
        Self {
            kafka,
            s3,
            namespace: (kafka != s3).then(|| backends.namespace.clone()),
            store: url.filter(|_| !kafka),
        }
    }

    fn flags(&self) -> String {
        let store = match &self.store {
            Some(url) => format!("with --store {url}"),
            None => format!("{} --store", if self.s3 { "with" } else { "without" }),
        };
        let namespace = self.namespace.as_ref().map(|name| format!(", in --namespace {name}"));
        format!(
            "{} --kafka and {store}{}",
            if self.kafka { "with" } else { "without" },
            namespace.unwrap_or_default()
        )
    }
}

/// The name of whichever process has the folder locked.
pub fn identity(folder: &LocalStore) -> Result<String> {
    if let Some(identity) = document::read(folder, IDENTITY)? {
        return Ok(identity);
    }
    let identity = Uuid::new_v4().simple().to_string();
    document::write(folder, IDENTITY, &identity)?;
    Ok(identity)
}

pub fn check_folder(folder: &LocalStore, backends: &Backends) -> Result<()> {
    crate::backup::check_finished(folder, &backends.folder)?;
    let recorded = match document::read(folder, PLACEMENT)? {
        None if !folder.list("manifests")?.is_empty() => Some(Placement::default()),
        recorded => recorded,
    };
    match recorded {
        Some(recorded) if recorded != Placement::of(backends) => Err(Error::conflict(format!(
            "the data folder {} was made {}; start it that way, or choose a new folder with --data",
            backends.folder.display(),
            recorded.flags()
        ))),
        _ => Ok(()),
    }
}

/// Comes after the backends have answered, so that a mistyped address binds the folder to nothing.
pub fn record_in_folder(folder: &LocalStore, backends: &Backends) -> Result<()> {
    if folder.get(PLACEMENT)?.is_none() {
        document::write(folder, PLACEMENT, &Placement::of(backends))?;
    }
    Ok(())
}

/// Records the place of the log in a new namespace, and checks it in any other.
pub fn enter_namespace(store: &dyn Store, backends: &Backends, identity: &str) -> Result<()> {
    let place =
        if backends.kafka.is_some() { LogPlace::Kafka } else { LogPlace::Folder(identity.to_owned()) };
    let record = document::encode(&place)?;
    if store.put_new(PLACEMENT, &record)? && store.put_new(PLACEMENT, &record)? {
        store.delete(PLACEMENT)?;
        return Err(Error::invalid(
            "the server of --store ignores conditional writes, so commits could be lost; use Amazon S3, or a \
             server that honours If-None-Match and If-Match",
        ));
    }
    let fault = match document::read(store, PLACEMENT)? {
        Some(recorded) if place == recorded => return Ok(()),
        Some(LogPlace::Kafka) => "keeps its log in Kafka; pass --kafka",
        Some(LogPlace::Folder(_)) if place == LogPlace::Kafka => {
            "keeps its log in a data folder; leave out --kafka"
        }
        Some(LogPlace::Folder(_)) => "keeps its log in another data folder; pass that folder as --data",
        None => "was deleted just now; try again",
    };
    Err(Error::conflict(format!("the namespace {} {fault}, or choose a new --namespace", backends.namespace)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{KafkaSettings, S3Settings};

    fn backends(kafka: bool, s3: bool, namespace: &str) -> Backends {
        Backends {
            namespace: namespace.into(),
            kafka: kafka.then(|| KafkaSettings { brokers: String::new(), options: Vec::new() }),
            store: s3.then(|| S3Settings {
                url: "s3://b".into(),
                instance_credentials: false,
                cache_bytes: 0,
            }),
            ..Backends::embedded("data".as_ref(), 0)
        }
    }

    #[test]
    fn a_folder_keeps_its_backends_and_if_it_holds_half_the_data_its_namespace() {
        let kinds = [(false, false), (false, true), (true, false), (true, true)];
        for (kafka, s3) in kinds {
            let scratch = tempfile::tempdir().unwrap();
            let folder = LocalStore::open(scratch.path()).unwrap();
            record_in_folder(&folder, &backends(kafka, s3, "a")).unwrap();
            for other in kinds {
                assert_eq!(
                    check_folder(&folder, &backends(other.0, other.1, "a")).is_ok(),
                    other == (kafka, s3)
                );
            }
            assert_eq!(check_folder(&folder, &backends(kafka, s3, "b")).is_ok(), kafka == s3);
        }
    }

    #[test]
    fn a_namespace_keeps_its_log() {
        let entrants = [(true, "a"), (true, "b"), (false, "a"), (false, "b")];
        for (first, admitted) in [(0, [true, true, false, false]), (2, [false, false, true, false])] {
            let scratch = tempfile::tempdir().unwrap();
            let store = LocalStore::open(scratch.path()).unwrap();
            let enter =
                |(kafka, identity)| enter_namespace(&store, &backends(kafka, true, "n"), identity).is_ok();
            assert!(enter(entrants[first]));
            assert_eq!(entrants.map(enter), admitted);
        }
    }
}
