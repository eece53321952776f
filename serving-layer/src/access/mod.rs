//! Who may do what: the three tokens and their roles, and [signed] tokens.

mod signed;

use std::net::IpAddr;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{Query, visit_relations};
use dovetail_shared_logic::catalog::{Catalog, Claims, Policy};
use dovetail_shared_logic::statement::Statement;
use dovetail_shared_logic::{Error, ErrorKind, Result};
use subtle::{Choice, ConstantTimeEq};

pub(crate) use self::signed::Signed;
pub use self::signed::sign_token;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Everything.
    Admin,
    /// Events, loads and `INSERT`.
    Write,
    /// Queries, feeds and the server's state.
    Read,
    /// Queries and feeds, of the rows that policies show it.
    Tenant,
}

/// Who is asking.
#[derive(Clone)]
pub struct Caller {
    pub role: Role,
    /// A tenant's token.
    pub(crate) signed: Option<Signed>,
}

impl Caller {
    pub const ADMIN: Self = Self { role: Role::Admin, signed: None };
    pub const READER: Self = Self { role: Role::Read, signed: None };

    pub(crate) fn claims(&self) -> Option<Arc<Claims>> {
        self.signed.as_ref().map(|signed| signed.claims.clone())
    }

    /// Whether it may know that there is a stream or a view of this name.
    pub(crate) fn knows_of(&self, catalog: &Catalog, name: &str) -> bool {
        match self.role {
            Role::Admin | Role::Read => true,
            Role::Write => catalog.streams.contains_key(name),
            Role::Tenant => !catalog.policies_on(name).is_empty(),
        }
    }

    /// A definition's SQL names what a tenant may not know of.
    pub(crate) fn may_see<T>(&self, sql: T) -> Option<T> {
        self.signed.is_none().then_some(sql)
    }

    /// The same refusal for what is closed and what does not exist.
    pub(crate) fn require_known(&self, catalog: &Catalog, name: &str) -> Result<()> {
        if self.knows_of(catalog, name) { Ok(()) } else { Err(Policy::refusal(name)) }
    }
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Write => "write",
            Self::Read => "read",
            Self::Tenant => "tenant",
        }
    }

    /// The write token may send rows, and ask what a driver must. It reads no stream and no view.
    pub(crate) fn allow(self, statement: &Statement) -> Result<()> {
        let reads_nothing = |query: &Query| visit_relations(query, |_| ControlFlow::Break(())).is_continue();
        self.require(match statement {
            Statement::Insert { query, .. } if reads_nothing(query) => &[Self::Write],
            Statement::Query(query) if reads_nothing(query) => &[Self::Read, Self::Write, Self::Tenant],
            Statement::Query(_) | Statement::Describe(_) => &[Self::Read, Self::Tenant],
            Statement::ShowStreams | Statement::ShowTables | Statement::ShowViews => {
                &[Self::Read, Self::Tenant]
            }
            _ if statement.writes() => &[],
            _ => &[Self::Read],
        })
    }

    /// Passes for an administrator and for the roles in `allowed`.
    pub(crate) fn require(self, allowed: &[Self]) -> Result<()> {
        if self == Self::Admin || allowed.contains(&self) {
            return Ok(());
        }
        let message = match self {
            Self::Write => "the write token only sends events; use the read or the admin token",
            Self::Tenant => "a signed token only reads the rows that policies show it",
            _ => "the read token only runs queries; use the admin token, or the write token for events",
        };
        Err(Error::new(ErrorKind::Forbidden, message))
    }
}

pub(crate) fn policy_changed() -> Error {
    Error::new(
        ErrorKind::Forbidden,
        "a policy has changed, so this token's feeds and connections end; open them again",
    )
}

/// Not `Debug`, so that no log line can hold a token.
#[derive(Clone, Default)]
pub struct Tokens {
    pub admin: Option<String>,
    pub write: Option<String>,
    pub read: Option<String>,
    /// With it, tokens that it has signed read what has a policy.
    pub jwt_secret: Option<String>,
    /// The origins whose pages may call, such as `https://app.example.com`.
    pub cors_origins: Vec<String>,
    /// With no tokens, whether other machines may connect all the same.
    pub allow_anonymous: bool,
}

impl Tokens {
    pub fn is_empty(&self) -> bool {
        self.admin.is_none() && self.write.is_none() && self.read.is_none() && self.jwt_secret.is_none()
    }

    /// Refuses settings that would give someone more than was meant.
    pub fn check(&self) -> Result<()> {
        let same = |a: &Option<String>, b: &Option<String>| a.is_some() && a == b;
        if same(&self.admin, &self.write) || same(&self.admin, &self.read) || same(&self.write, &self.read) {
            return Err(Error::invalid(
                "two roles have the same token; give each its own, or leave one unset",
            ));
        }
        self.jwt_secret.as_deref().map(signed::check_secret).transpose()?;
        if [&self.admin, &self.write, &self.read].into_iter().any(|token| same(token, &self.jwt_secret)) {
            return Err(Error::invalid(
                "DOVETAIL_JWT_SECRET is also a token, whose holder could sign any other; choose another",
            ));
        }
        let is_origin = |text: &&String| {
            reqwest::Url::parse(text)
                .is_ok_and(|url| url.origin().ascii_serialization() == **text && !text.contains('*'))
        };
        if let Some(text) = self.cors_origins.iter().find(|text| !is_origin(text)) {
            return Err(Error::invalid(format!(
                "--cors-origin {text} is not an origin as a browser sends it: write it like https://app.example.com, with no path"
            )));
        }
        if self.allow_anonymous && !self.is_empty() {
            return Err(Error::invalid(
                "--allow-anonymous is for a server without tokens; set one or the other",
            ));
        }
        Ok(())
    }

    /// Whoever presents this token. With no tokens set, everyone is an administrator.
    pub fn caller(&self, presented: Option<&str>) -> Result<Caller> {
        if self.is_empty() {
            return Ok(Caller::ADMIN);
        }
        let refuse = |message| Error::new(ErrorKind::Unauthenticated, message);
        let presented = presented
            .ok_or_else(|| refuse("this server needs a token: send `Authorization: Bearer TOKEN`"))?;
        // All three are compared, so the time taken does not tell which one matched.
        let mut role = None;
        for (token, granted) in
            [(&self.read, Role::Read), (&self.write, Role::Write), (&self.admin, Role::Admin)]
        {
            if token.as_ref().is_some_and(|token| equal(token.as_bytes(), presented.as_bytes())) {
                role = Some(granted);
            }
        }
        let signed = || signed::verify(self.jwt_secret.as_deref()?, presented);
        let tenant = || Some(signed()?.map(|signed| Caller { role: Role::Tenant, signed: Some(signed) }));
        let caller = role.map(|role| Ok(Caller { role, signed: None })).or_else(tenant);
        caller.unwrap_or_else(|| Err(refuse("the token is not one of this server's")))
    }

    /// Refuses to listen where other machines could connect with no token.
    pub fn check_address(&self, address: IpAddr) -> Result<()> {
        if self.is_empty() && !self.allow_anonymous && !address.to_canonical().is_loopback() {
            return Err(Error::invalid(format!(
                "listening on {address} would let anyone in: set DOVETAIL_ADMIN_TOKEN, listen on 127.0.0.1, or \
                 pass --allow-anonymous if that is meant"
            )));
        }
        Ok(())
    }
}

/// Takes a time that depends on the length of `presented` alone. Comparing slices would show the token's.
fn equal(token: &[u8], presented: &[u8]) -> bool {
    let pairs = presented.iter().zip(token.iter().cycle());
    let same: Choice = pairs.fold(token.len().ct_eq(&presented.len()), |same, (a, b)| same & a.ct_eq(b));
    same.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_exact_token_gives_its_role() {
        let tokens = Tokens { admin: Some("aaa".into()), read: Some("rrr".into()), ..Tokens::default() };
        let role = |token| tokens.caller(token).map(|caller| caller.role);
        assert_eq!(role(Some("aaa")), Ok(Role::Admin));
        assert_eq!(role(Some("rrr")), Ok(Role::Read));
        for wrong in [None, Some(""), Some("aa"), Some("aaaa")] {
            assert_eq!(role(wrong).unwrap_err().kind, ErrorKind::Unauthenticated);
        }
    }

    #[test]
    fn a_public_address_needs_a_token() {
        let everywhere = IpAddr::from([0, 0, 0, 0]);
        assert!(Tokens::default().check_address(everywhere).is_err());
        assert!(Tokens::default().check_address(IpAddr::from([127, 0, 0, 1])).is_ok());
        assert!(Tokens { allow_anonymous: true, ..Tokens::default() }.check_address(everywhere).is_ok());
        assert!(Tokens { admin: Some("a".into()), ..Tokens::default() }.check_address(everywhere).is_ok());
    }
}
