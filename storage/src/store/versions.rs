//! Old versions in a bucket with versioning, where deleting or replacing an object only hides its content.
//!
//! The S3 client has no calls for versions, so the two requests are made here, with its signer and transport.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AwsAuthorizer};
use object_store::client::{HttpClient, HttpRequest, HttpRequestBody};
use object_store::path::Path;
use object_store::signer::Signer;
use object_store::{Error, Result};
use serde::Deserialize;

const PARALLEL_DELETIONS: usize = 16;

#[derive(Clone)]
pub struct Versions {
    pub s3: Arc<AmazonS3>,
    pub http: HttpClient,
    pub region: String,
}

/// One version of an object, or a marker that says that the object is deleted.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    key: String,
    version_id: String,
    is_latest: bool,
}

impl Entry {
    /// Objects that were written with versioning off have the version `null`.
    fn is_versioned(&self) -> bool {
        self.version_id != "null"
    }
}

/// A page of the answer to `ListObjectVersions`, or all its pages together.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Listing {
    version: Vec<Entry>,
    delete_marker: Vec<Entry>,
    is_truncated: bool,
    next_key_marker: String,
    next_version_id_marker: String,
}

impl Listing {
    pub fn has_versions(&self) -> bool {
        self.version.iter().chain(&self.delete_marker).any(Entry::is_versioned)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Refusal {
    message: String,
}

impl Versions {
    /// Every entry under `folder`.
    pub async fn list(self, folder: Path) -> Result<Listing> {
        let (mut all, mut after) = (Listing::default(), Vec::new());
        loop {
            let query = [vec![("versions", String::new()), ("prefix", format!("{folder}/"))], after].concat();
            let page = self.send("GET", &Path::default(), &query).await?;
            let page: Listing = quick_xml::de::from_str(&page).map_err(failure)?;
            all.version.extend(page.version);
            all.delete_marker.extend(page.delete_marker);
            if !page.is_truncated {
                return Ok(all);
            }
            if page.next_key_marker.is_empty() {
                return Err(failure("the listing breaks off"));
            }
            after = vec![
                ("key-marker", page.next_key_marker),
                ("version-id-marker", page.next_version_id_marker),
            ];
            after.retain(|(_, marker)| !marker.is_empty());
        }
    }

    /// Deletes all but the current objects. The markers that hide old versions go last, so that none comes back.
    pub async fn delete_old(self, mut listing: Listing) -> Result<()> {
        listing.version.retain(|entry| !entry.is_latest);
        for entries in [listing.version, listing.delete_marker] {
            let deletions: Vec<_> = entries.into_iter().map(|entry| self.clone().delete(entry)).collect();
            stream::iter(deletions).buffer_unordered(PARALLEL_DELETIONS).try_collect::<()>().await?;
        }
        Ok(())
    }

    async fn delete(self, entry: Entry) -> Result<()> {
        // Dovetail wrote no object whose key is not a path.
        let Ok(location) = Path::parse(entry.key) else { return Ok(()) };
        match self.send("DELETE", &location, &[("versionId", entry.version_id)]).await {
            Ok(_) | Err(Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn send(&self, method: &str, location: &Path, query: &[(&str, String)]) -> Result<String> {
        // Only a signed URL tells where the client finds an object.
        let mut url = self.s3.signed_url(Default::default(), location, Duration::ZERO).await?;
        url.query_pairs_mut().clear().extend_pairs(query);
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.method_mut() = method.parse().map_err(|_| failure("the method is not valid"))?;
        *request.uri_mut() = url.as_str().parse().map_err(|_| failure("the URL is not valid"))?;
        let credential = self.s3.credentials().get_credential().await?;
        AwsAuthorizer::new(&credential, "s3", &self.region).authorize(&mut request, None);

        let response = self.http.execute(request).await.map_err(failure)?;
        let status = response.status();
        let body = response.into_body().bytes().await.map_err(failure)?;
        let body = String::from_utf8_lossy(&body).into_owned();
        if status.is_success() {
            return Ok(body);
        }
        let (path, reason) =
            (location.to_string(), quick_xml::de::from_str::<Refusal>(&body).unwrap_or_default());
        let source = format!("status {status}: {}", reason.message).into();
        Err(match status.as_u16() {
            404 => Error::NotFound { path, source },
            400..=499 | 501 => Error::NotSupported { source },
            _ => Error::Generic { store: "S3", source },
        })
    }
}

fn failure(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Generic { store: "S3", source: cause.into() }
}
