//! The connection to an S3 bucket: its settings, and blocking calls to its asynchronous client.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use dovetail_shared_logic::{Error, Result};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{BackoffConfig, RetryConfig};
use tokio::runtime::{Builder, Runtime};

use super::transport::{Transport, watch};
use super::versions::Versions;
use crate::S3Settings;

/// Callers try again themselves, so a request gives up before a client's patience ends.
const RETRIES: usize = 5;
const RETRY_TIME: Duration = Duration::from_secs(20);

pub struct Bucket {
    client: Arc<AmazonS3>,
    pub transport: Transport,
    pub versions: Versions,
    name: String,
    /// The URL's prefix, and then the namespace.
    root: Path,
    /// Its own, so that a caller on any thread can block without starving it. `None` only during the drop.
    runtime: Option<Runtime>,
}

impl Bucket {
    /// `builder` has the endpoint and the credentials. Nothing is sent yet.
    pub fn new(builder: AmazonS3Builder, settings: &S3Settings, namespace: &str) -> Result<Self> {
        let (name, root) = locate(&settings.url, namespace)?;
        if !settings.instance_credentials {
            check_credentials(&builder)?;
        }
        let endpoints = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
        let endpoint = endpoints.iter().find_map(|key| builder.get_config_value(key));
        let retry = RetryConfig {
            backoff: BackoffConfig::default(),
            max_retries: RETRIES,
            retry_timeout: RETRY_TIME,
        };
        let region =
            builder.get_config_value(&AmazonS3ConfigKey::Region).unwrap_or_else(|| "us-east-1".into());
        let transport = Transport::default();
        let client = builder
            .with_http_connector(transport.clone())
            .with_allow_http(endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")))
            .with_bucket_name(&name)
            .with_retry(retry)
            .build()
            .map_err(|error| Error::invalid(format!("the AWS_* variables are not usable: {error}")))?;
        let runtime = Builder::new_multi_thread().worker_threads(2).thread_name("s3").enable_all().build()?;
        let http = transport.client().ok_or_else(|| Error::internal("the S3 client has no transport"))?;
        let client = Arc::new(client);
        let versions = Versions { s3: client.clone(), http, region };
        Ok(Self { client, transport, versions, name, root, runtime: Some(runtime) })
    }

    pub fn url(&self, path: &str) -> String {
        format!("s3://{}/{}/{path}", self.name, self.root)
    }

    /// The path within the namespace, of an object found by listing.
    pub fn relative(&self, location: &Path) -> Option<String> {
        Some(location.as_ref().strip_prefix(self.root.as_ref())?.strip_prefix('/')?.to_owned())
    }

    /// Runs `request` on the object at `path`, and waits for it.
    pub fn call<T, F>(
        &self,
        action: &str,
        path: &str,
        request: impl FnOnce(Arc<AmazonS3>, Path) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        self.attempt(action, path, request).0
    }

    /// As [`Self::call`], and says whether a write of it may have been applied unannounced.
    pub fn attempt<T, F>(
        &self,
        action: &str,
        path: &str,
        request: impl FnOnce(Arc<AmazonS3>, Path) -> F,
    ) -> (Result<T>, bool)
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let Ok(location) = Path::parse(format!("{}/{path}", self.root)) else {
            return (Err(Error::internal(format!("{path:?} is not a path inside the store"))), false);
        };
        let (request, (reply, replied)) = (request(self.client.clone(), location), mpsc::channel());
        if let Some(runtime) = &self.runtime {
            runtime.spawn(async move { reply.send(watch(request).await).is_ok() });
        }
        let failure =
            |cause: String| Error::unavailable(format!("cannot {action} {}: {cause}", self.url(path)));
        match replied.recv() {
            Ok((outcome, in_doubt)) => (outcome.map_err(|error| failure(error.to_string())), in_doubt),
            Err(_) => (Err(failure("the request broke off".into())), true),
        }
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        // A plain drop waits for the runtime's threads, which is forbidden within another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// The bucket and the root. The URL is not quoted in the error, since a mistaken one may hold keys.
fn locate(url: &str, namespace: &str) -> Result<(String, Path)> {
    let parts = url.strip_prefix("s3://").map(|rest| rest.split_once('/').unwrap_or((rest, "")));
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
    };
    parts
        .filter(|(bucket, _)| is_name(bucket))
        .and_then(|(bucket, prefix)| {
            Some((bucket.to_owned(), Path::parse(format!("{}/{namespace}", prefix.trim_matches('/'))).ok()?))
        })
        .ok_or_else(|| {
            Error::invalid(
                "--store takes s3://BUCKET or s3://BUCKET/PREFIX; the endpoint goes in AWS_ENDPOINT_URL, and \
                 the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            )
        })
}

/// Without a source of credentials, the client would ask the cloud's metadata address unbidden.
fn check_credentials(builder: &AmazonS3Builder) -> Result<()> {
    use AmazonS3ConfigKey::*;
    let sources: [&[AmazonS3ConfigKey]; 4] = [
        &[AccessKeyId, SecretAccessKey],
        &[WebIdentityTokenFile, RoleArn],
        &[ContainerCredentialsRelativeUri],
        &[ContainerCredentialsFullUri, ContainerAuthorizationTokenFile],
    ];
    if sources.iter().any(|keys| keys.iter().all(|key| builder.get_config_value(key).is_some())) {
        return Ok(());
    }
    Err(Error::invalid(
        "--store needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass \
         --store-instance-credentials to use the role of this machine",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_namespace_follows_the_prefix() {
        for (url, root) in [("s3://b", "n"), ("s3://b/", "n"), ("s3://b/p/q/", "p/q/n")] {
            assert_eq!(locate(url, "n").unwrap(), ("b".to_owned(), Path::from(root)));
        }
    }

    #[test]
    fn other_urls_are_refused_and_not_quoted() {
        for url in ["b/s3cret", "s3:///s3cret", "s3://key:s3cret@b", "s3://b/../s3cret", "gs://s3cret"] {
            assert!(!locate(url, "n").unwrap_err().message.contains("s3cret"), "{url}");
        }
    }

    #[test]
    fn credentials_must_have_a_named_source() {
        let half = AmazonS3Builder::new().with_access_key_id("key");
        assert!(check_credentials(&half).unwrap_err().message.contains("AWS_SECRET_ACCESS_KEY"));
        assert!(check_credentials(&half.with_secret_access_key("secret")).is_ok());
    }
}
