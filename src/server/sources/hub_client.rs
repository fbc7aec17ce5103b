//! Requests to a Hugging Face Hub, which are repeated while it fails or limits their rate.

use std::time::Duration;

use anyhow::Context;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, LINK, RANGE};
use reqwest::redirect::{Attempt, Policy};
use reqwest::{Client, Response, StatusCode, Url};
use serde::de::DeserializeOwned;

use crate::engine::base::names::excerpt;
use crate::server::config::SourceConfig;
use crate::server::retry::{Remedy, Retries};

const MAX_LISTING_BYTES: usize = 16 << 20;
const MAX_REDIRECTS: usize = 5;

pub struct HubClient {
    endpoint: Url,
    client: Client,
}

/// A failed request.
pub struct Setback {
    pub problem: String,
    pub remedy: Remedy,
}

impl Setback {
    pub fn cut_short() -> Self {
        Self { problem: "the hub sends less of it than it listed".into(), remedy: Remedy::Retry }
    }
}

impl From<reqwest::Error> for Setback {
    fn from(error: reqwest::Error) -> Self {
        let remedy = if error.is_redirect() { Remedy::None } else { Remedy::Retry };
        let error = error.without_url();
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        Self { problem: causes.last().map(ToString::to_string).unwrap_or_default(), remedy }
    }
}

impl From<&Response> for Setback {
    fn from(response: &Response) -> Self {
        let (status, headers) = (response.status(), response.headers());
        let remedy = Remedy::of(response);
        let hint = match status {
            StatusCode::TOO_MANY_REQUESTS => "; its rate limit is higher with a Hub token",
            _ if remedy == Remedy::None => "; check the name, and that the Hub token may read it",
            _ => "",
        };
        let message =
            headers.get("x-error-message").map(|text| String::from_utf8_lossy(text.as_bytes()));
        let message = message.map(|text| format!(" ({})", excerpt(&text))).unwrap_or_default();
        Self { problem: format!("the hub answered {status}{message}{hint}"), remedy }
    }
}

impl HubClient {
    pub fn new(config: &SourceConfig) -> anyhow::Result<Option<Self>> {
        let Some(endpoint) = &config.hf_endpoint else { return Ok(None) };
        let endpoint =
            Url::parse(endpoint).ok().filter(Url::has_host).context("--hf-endpoint is no URL")?;
        let mut headers = HeaderMap::new();
        if let Some(token) = config.hf_token.first() {
            let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))
                .context("--hf-token is not valid")?;
            value.set_sensitive(true);
            // The client drops this header when a redirect leaves the endpoint's host.
            headers.insert(AUTHORIZATION, value);
        }
        let client = Client::builder()
            .user_agent(concat!("quantd/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            // Over HTTP/2, the answers that wait to be read would stall the others.
            .http1_only()
            .redirect(redirect_policy(endpoint.clone(), config.hf_redirect_domain.clone()))
            .connect_timeout(Duration::from_secs(15))
            .read_timeout(Duration::from_secs(120));
        Ok(Some(Self { client: client.build()?, endpoint }))
    }

    pub fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    /// `range` is that header's value.
    pub async fn get(&self, url: &Url, range: Option<String>) -> Result<Response, Setback> {
        let request = self.client.get(url.clone());
        let response =
            range.into_iter().fold(request, |request, range| request.header(RANGE, range));
        match response.send().await? {
            response if matches!(response.status().as_u16(), 200 | 206) => Ok(response),
            response => Err(Setback::from(&response)),
        }
    }

    /// A page of a listing, and the URL of the next.
    pub async fn get_page<T: DeserializeOwned>(
        &self,
        url: &Url,
    ) -> Result<(T, Option<Url>), String> {
        let mut retries = Retries::default();
        let (json, next) = loop {
            match self.get_page_once(url).await {
                Ok(page) => break page,
                Err(Setback { problem, remedy }) => retries.pause(remedy, problem).await?,
            }
        };
        Ok((serde_json::from_slice(&json).map_err(|error| error.to_string())?, next))
    }

    async fn get_page_once(&self, url: &Url) -> Result<(Vec<u8>, Option<Url>), Setback> {
        let (mut response, mut json) = (self.get(url, None).await?, Vec::new());
        while json.len() < MAX_LISTING_BYTES
            && let Some(chunk) = response.chunk().await?
        {
            json.extend_from_slice(&chunk);
        }
        // Only the query is taken: a mirror's link may name the Hub itself, which nobody has allowed.
        let next = next_link(response.headers()).and_then(|link| url.join(link).ok()).map(|link| {
            let mut next = url.clone();
            next.set_query(link.query());
            next
        });
        Ok((json, next))
    }
}

fn next_link(headers: &HeaderMap) -> Option<&str> {
    let links =
        headers.get(LINK)?.to_str().ok()?.split('<').filter_map(|link| link.split_once('>'));
    links.filter(|(_, relation)| relation.contains("next")).map(|(url, _)| url).next()
}

/// The Hub keeps large files on other hosts. Only those that the operator named are contacted.
pub fn may_follow(endpoint: &Url, domains: &[String], url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let named =
        domains.iter().any(|domain| host == domain || host.ends_with(&format!(".{domain}")));
    let as_secure = url.scheme() == "https" || url.scheme() == endpoint.scheme();
    url.origin() == endpoint.origin() || (named && as_secure)
}

fn redirect_policy(endpoint: Url, domains: Vec<String>) -> Policy {
    Policy::custom(move |attempt: Attempt| {
        let (url, host) = (attempt.url(), attempt.url().host_str().unwrap_or_default().to_owned());
        if attempt.previous().len() > MAX_REDIRECTS {
            attempt.error("the hub redirects in circles")
        } else if may_follow(&endpoint, &domains, url) {
            attempt.follow()
        } else {
            attempt.error(format!(
                "the hub redirects to {host}, which is no --hf-redirect-domain of this server"
            ))
        }
    })
}
