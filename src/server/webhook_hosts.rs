//! Where webhooks may go.

use anyhow::Context;
use reqwest::Url;

use super::error::{Refusal, Result};
use crate::engine::base::error::invalid;
use crate::engine::base::names::excerpt;

const MAX_URL_BYTES: usize = 2048;

/// A host without a port is allowed on the default port of the URL's scheme.
pub struct AllowedHosts(Vec<(String, Option<u16>)>);

impl AllowedHosts {
    pub fn new(entries: &[String]) -> anyhow::Result<Self> {
        let parse = |entry: &String| {
            let url = Url::parse(&format!("http://{}", entry.trim())).ok();
            let url = url.filter(|url| url.path() == "/" && url.username().is_empty());
            let host = url.as_ref().and_then(Url::host_str).filter(|host| !host.contains('*'));
            let port = entry.trim().rsplit_once(':').and_then(|(_, port)| port.parse().ok());
            let host = host.with_context(|| {
                format!("--webhook-host takes HOST or HOST:PORT, not `{entry}`")
            })?;
            anyhow::Ok((host.to_owned(), port))
        };
        entries.iter().map(parse).collect::<anyhow::Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn check(&self, text: &str) -> Result<Url> {
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.filter(|_| text.len() <= MAX_URL_BYTES).ok_or_else(|| {
            invalid(
                "webhook_url",
                format!("expected an http or https URL of up to {MAX_URL_BYTES} bytes"),
            )
        })?;
        let allows = |(host, port): &(String, Option<u16>)| {
            let port_matches =
                port.map_or(url.port().is_none(), |_| *port == url.port_or_known_default());
            url.host_str() == Some(host) && port_matches
        };
        if !self.0.iter().any(allows) {
            let origin = excerpt(&url.origin().ascii_serialization());
            let message = format!(
                "webhooks may not go to {origin}; the operator allows a host with --webhook-host"
            );
            return Err(Refusal::WebhookNotAllowed.because(message));
        }
        Ok(url)
    }
}
