//! Decides whose request this is.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::Response;
use reqwest::Url;

use crate::engine::base::names::excerpt;
use crate::server::config::AccessConfig;
use crate::server::error::{Refusal, Result};
use crate::server::node::Node;
use crate::server::secrets::hash_api_key;
use crate::server::service::Service;
use crate::server::store::{DEFAULT_TENANT, Tenant};

pub async fn admit(
    State((node, config)): State<(Arc<Node>, Arc<AccessConfig>)>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let tenant = identify(&node, &config, request.headers(), key_of(&request)).await?;
    tracing::Span::current().record("tenant", &tenant.name);
    let service = Service::for_request(&node, tenant);
    request.extensions_mut().insert(service.clone());
    let response = next.run(request).await;
    service.reader.check_undamaged().map(|()| response)
}

fn text(headers: &HeaderMap, name: header::HeaderName) -> Option<String> {
    Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()).into_owned())
}

/// The web page's links carry the key as a cookie. A browser may send that unasked, so it only reads.
fn key_of(request: &Request) -> Option<String> {
    let bearer = text(request.headers(), header::AUTHORIZATION).and_then(|authorization| {
        let (scheme, key) = authorization.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| key.to_owned())
    });
    bearer.or_else(|| {
        let cookies =
            text(request.headers(), header::COOKIE).filter(|_| request.method() == Method::GET)?;
        cookies
            .split(';')
            .find_map(|cookie| Some(cookie.trim().strip_prefix("quantd_key=")?.to_owned()))
    })
}

async fn identify(
    node: &Node,
    config: &AccessConfig,
    headers: &HeaderMap,
    key: Option<String>,
) -> Result<Tenant> {
    if let Some(key) = &key
        && let Some(tenant) = node.database.tenant_of_key(&hash_api_key(key.trim())).await?
    {
        return Ok(tenant);
    }
    if config.require_keys || node.database.has_keys().await? {
        return Err(match key {
            Some(_) => Refusal::InvalidKey.because("this API key is unknown, or has been revoked"),
            None => Refusal::MissingKey.because(
                "send an API key, as in curl -H 'Authorization: Bearer KEY'; the operator makes one with `quantd keys create`",
            ),
        });
    }
    check_not_foreign(config, headers)?;
    node.database.tenant(DEFAULT_TENANT).await
}

/// With no keys, any web page could use the server through its visitor's browser: by posting a form,
/// which has the page's `Origin`, or by pointing a name of its own here, which is then the `Host`.
fn check_not_foreign(config: &AccessConfig, headers: &HeaderMap) -> Result<()> {
    let is_listed = |url: &Url| {
        let name = url.host_str().unwrap_or_default();
        config.allowed_host.iter().any(|allowed| allowed.trim().eq_ignore_ascii_case(name))
    };
    let is_own = |url: &Url| {
        let name = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = |address: IpAddr| address.is_loopback() || config.allow_anonymous;
        name == "localhost" || name.parse().is_ok_and(is_local) || is_listed(url)
    };
    let host = text(headers, header::HOST).unwrap_or_else(|| "localhost".into());
    if !Url::parse(&format!("http://{host}")).is_ok_and(|url| is_own(&url)) {
        return Err(Refusal::ForeignHost.because(format!(
            "a server with no API keys does not answer to `{}`; the operator allows a name with --allowed-host",
            excerpt(&host)
        )));
    }
    let is_same = |origin: &String| {
        let same_host =
            origin.split_once("://").is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(&host));
        same_host || Url::parse(origin).is_ok_and(|url| is_listed(&url))
    };
    match text(headers, header::ORIGIN).filter(|origin| !is_same(origin)) {
        None => Ok(()),
        Some(origin) => Err(Refusal::ForeignOrigin.because(format!(
            "a server with no API keys takes no requests from pages of `{}`",
            excerpt(&origin)
        ))),
    }
}
