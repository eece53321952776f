//! `dovetail token`: signs a token for a tenant. It asks no server.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use chrono::{TimeDelta, Utc};
use clap::Args;
use dovetail_shared_logic::catalog::Claims;

#[derive(Args)]
pub struct Token {
    /// What a policy reads with claim('NAME'); repeat the flag for more
    #[arg(long, value_name = "NAME=VALUE")]
    claim: Vec<String>,
    /// How long the token is valid
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    expires: Duration,
    /// The server's secret
    #[arg(long, value_name = "SECRET")]
    jwt_secret: String,
}

pub fn run(flags: &Token) -> Result<()> {
    let mut claims = Claims::new();
    for claim in &flags.claim {
        let (name, value) = claim.split_once('=').context("give --claim NAME=VALUE, such as tenant=a")?;
        if name == "exp" || claims.insert(name.into(), value.into()).is_some() {
            bail!("the claim {name} is given twice; --expires sets exp");
        }
    }
    let expires =
        TimeDelta::from_std(flags.expires).ok().and_then(|time| Utc::now().checked_add_signed(time));
    let token =
        dovetail::sign_token(&flags.jwt_secret, &claims, expires.context("--expires is too far off")?)?;
    Ok(writeln!(io::stdout(), "{token}")?)
}
