//! Signed tokens: JWTs of the one algorithm HS256.
//!
//! The signature is checked first, and always in the same way, so nothing in a token has a say in how it is checked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use chrono::{DateTime, Utc};
use dovetail_shared_logic::catalog::Claims;
use dovetail_shared_logic::{Error, ErrorKind, Result};
use ring::hmac;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// As long as the hash.
const SHORTEST_SECRET: usize = 32;
/// For the clock of a signer that runs ahead.
const LEEWAY_SECONDS: f64 = 60.0;

#[derive(Clone)]
pub(crate) struct Signed {
    pub claims: Arc<Claims>,
    pub expires: DateTime<Utc>,
}

fn key(secret: &str) -> Result<hmac::Key> {
    if secret.len() < SHORTEST_SECRET {
        return Err(Error::invalid(format!(
            "DOVETAIL_JWT_SECRET needs {SHORTEST_SECRET} bytes or more, or it could be guessed from a token: use `openssl rand -hex 32`"
        )));
    }
    Ok(hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()))
}

pub(super) fn check_secret(secret: &str) -> Result<()> {
    key(secret).map(drop)
}

/// Makes a token that a server with this secret takes until it `expires`.
pub fn sign_token(secret: &str, claims: &Claims, expires: DateTime<Utc>) -> Result<String> {
    let mut payload = json!(claims);
    payload["exp"] = expires.timestamp().into();
    let signed =
        format!("{}.{}", BASE64.encode(r#"{"alg":"HS256","typ":"JWT"}"#), BASE64.encode(payload.to_string()));
    Ok(format!("{signed}.{}", BASE64.encode(hmac::sign(&key(secret)?, signed.as_bytes()))))
}

/// `None` unless the token has been signed with this secret.
pub(super) fn verify(secret: &str, token: &str) -> Option<Result<Signed>> {
    let (signed, signature) = token.rsplit_once('.')?;
    hmac::verify(&key(secret).ok()?, signed.as_bytes(), &BASE64.decode(signature).ok()?).ok()?;
    let (header, payload) = signed.split_once('.')?;
    let header: Value = serde_json::from_slice(&BASE64.decode(header).ok()?).ok()?;
    let payload: BTreeMap<String, Option<Box<RawValue>>> =
        serde_json::from_slice(&BASE64.decode(payload).ok()?).ok()?;
    // A number keeps its digits, and a list is its JSON.
    let text =
        |json: Box<RawValue>| serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().to_owned());
    let claims: Claims = payload.into_iter().filter_map(|(name, value)| Some((name, text(value?)))).collect();
    let time = |name: &str| claims.get(name).map(|seconds| seconds.parse::<f64>().unwrap_or(f64::NAN));
    let (now, expires) = (
        Utc::now(),
        time("exp").filter(|exp| exp.is_finite()).and_then(|exp| DateTime::from_timestamp(exp as i64, 0)),
    );
    let has_begun = time("nbf").is_none_or(|start| start <= now.timestamp() as f64 + LEEWAY_SECONDS);
    let fault = match expires {
        _ if header["alg"] != "HS256" || header.get("crit").is_some() => {
            "a signed token is of the plain algorithm HS256"
        }
        None => "a signed token needs the claim exp",
        Some(expires) if expires <= now => return Some(Err(expired())),
        Some(_) if !has_begun => "the token is not valid yet",
        Some(expires) => return Some(Ok(Signed { claims: Arc::new(claims), expires })),
    };
    Some(Err(Error::new(ErrorKind::Unauthenticated, fault)))
}

fn expired() -> Error {
    Error::new(ErrorKind::Unauthenticated, "the token has expired; get a new one")
}

impl Signed {
    pub(crate) async fn expiry(&self) -> Error {
        // A timer's range is limited, and the clock may be set meanwhile.
        while let Ok(left) = (self.expires - Utc::now()).to_std() {
            tokio::time::sleep(left.min(Duration::from_secs(60))).await;
        }
        expired()
    }
}
