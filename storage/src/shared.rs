//! Connecting to the shared backends, each of which a build may leave out.

#![cfg_attr(not(all(feature = "kafka", feature = "redis", feature = "s3")), expect(unused_variables))]

use std::sync::Arc;

use dovetail_shared_logic::Result;

use crate::backends::{Backends, KafkaSettings, S3Settings};
use crate::clock::Clock;
use crate::deltas::DeltaStore;
use crate::log::Log;
use crate::manifest::Manifests;
use crate::runs::RunFiles;
use crate::store::Store;

pub fn store(settings: &S3Settings, backends: &Backends) -> Result<Arc<dyn Store>> {
    cfg_select! {
        feature = "s3" => {
            let copies = backends.folder.join("copies");
            Ok(Arc::new(crate::store::S3Store::connect(settings, &backends.namespace, &copies)?))
        }
        _ => { Err(left_out("S3", "s3")) }
    }
}

pub fn log(
    settings: &KafkaSettings,
    backends: &Backends,
    identity: &str,
    manifests: &Arc<Manifests>,
    clock: Arc<Clock>,
) -> Result<Arc<dyn Log>> {
    cfg_select! {
        feature = "kafka" => {
            Ok(Arc::new(crate::log::KafkaLog::open(settings, backends, identity, manifests.clone(), clock)?))
        }
        _ => { Err(left_out("Kafka", "kafka")) }
    }
}

pub fn deltas(
    url: &str,
    backends: &Backends,
    identity: &str,
    manifests: &Arc<Manifests>,
    run_files: &Arc<RunFiles>,
) -> Result<Arc<dyn DeltaStore>> {
    cfg_select! {
        feature = "redis" => {
            Ok(Arc::new(crate::deltas::RedisDeltas::connect(url, backends, identity, manifests, run_files)?))
        }
        _ => { Err(left_out("Redis", "redis")) }
    }
}

#[cfg(not(all(feature = "kafka", feature = "redis", feature = "s3")))]
fn left_out(backend: &str, feature: &str) -> dovetail_shared_logic::Error {
    dovetail_shared_logic::Error::invalid(format!(
        "this build has no {backend}: turn on the Cargo feature `{feature}` of dovetail-lambda"
    ))
}
