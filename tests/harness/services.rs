//! Servers on real Kafka, Redis and MinIO, as `deploy/services.sh` runs them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::{Launch, stdout};

/// The variables of the services, and a namespace that no other test uses.
pub struct Deployment {
    variables: BTreeMap<String, String>,
    /// Services that this deployment alone uses. They stop on drop.
    private: Option<TempDir>,
}

impl Deployment {
    /// On the services that `eval "$(deploy/services.sh start)"` has named. Tests share them.
    pub fn new() -> Self {
        let is_ours = |name: &str| {
            name.starts_with("AWS_") || ["DOVETAIL_KAFKA", "DOVETAIL_REDIS", "DOVETAIL_STORE"].contains(&name)
        };
        let mut variables: BTreeMap<_, _> = std::env::vars().filter(|(name, _)| is_ours(name)).collect();
        for name in ["DOVETAIL_KAFKA", "DOVETAIL_REDIS", "DOVETAIL_STORE", "AWS_ENDPOINT_URL"] {
            assert!(variables.contains_key(name), "{name} is not set: eval \"$(deploy/services.sh start)\"");
        }
        variables.insert("DOVETAIL_NAMESPACE".into(), format!("t{}", uuid::Uuid::new_v4().simple()));
        Self { variables, private: None }
    }

    /// With its own `kafka`, `redis` or `minio`, which the test may disturb.
    pub fn with_private(mut self, service: &str) -> Self {
        self.private_folder();
        let exports = self.control("start", service);
        let exported = exports.lines().filter_map(|line| line.strip_prefix("export ")?.split_once('='));
        self.variables.extend(exported.map(|(name, value)| (name.into(), value.into())));
        self
    }

    /// Where the private services keep their settings and data.
    pub fn private_folder(&mut self) -> PathBuf {
        self.private.get_or_insert_with(|| tempfile::tempdir().unwrap()).path().into()
    }

    /// With the embedded backend in place of the one that `variable` names.
    pub fn without(mut self, variable: &str) -> Self {
        self.variables.remove(variable).unwrap();
        self
    }

    pub fn variable(&self, name: &str) -> &str {
        &self.variables[name]
    }

    /// Where the private services keep their data.
    pub fn folder(&self) -> &std::path::Path {
        self.private.as_ref().expect("shared services must be left alone").path()
    }

    /// A server with a data folder of its own. `roles` is as for `--roles`.
    pub fn launch(&self, roles: &str) -> Launch {
        let launch = Launch::serve().flag("--roles", roles);
        self.variables.iter().fold(launch, |launch, (name, value)| launch.env(name, value))
    }

    /// Starts, stops or restarts private services, named with spaces between, and returns the script's output.
    pub fn control(&self, action: &str, services: &str) -> String {
        let arguments = Vec::from_iter([action].into_iter().chain(services.split(' ')));
        stdout(script(self.private.as_ref().expect("shared services must be left alone"), &arguments))
    }

    /// Sends SIGKILL to a private service.
    pub fn kill(&self, service: &str) {
        let identity = std::fs::read_to_string(self.folder().join(format!("{service}.pid"))).unwrap();
        stdout(
            Command::new("sh")
                .args(["-c", "kill -s KILL \"$0\"", identity.split(' ').next().unwrap()])
                .output()
                .unwrap(),
        );
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        if let Some(folder) = &self.private {
            script(folder, &["stop"]);
        }
    }
}

fn script(folder: &TempDir, arguments: &[&str]) -> std::process::Output {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/services.sh"));
    command.args(arguments).env("DOVETAIL_SERVICES_DIR", folder.path()).output().unwrap()
}
