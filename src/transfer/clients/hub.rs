//! Requests to a Hugging Face Hub, and to the hosts on which it keeps large files.

use anyhow::Context;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, LINK, LOCATION, RANGE};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;

use super::{Client, RequestError, Retries};
use crate::engine::base::names::excerpt;
use crate::transfer::config::SourceConfig;

const MAX_REDIRECTS: usize = 5;

pub struct HubClient {
    pub http: Client,
    authorization: Option<HeaderValue>,
    storage_domains: Vec<String>,
}

impl HubClient {
    /// Returns `None` if the operator has named no Hub.
    pub fn new(config: &SourceConfig, token: Option<&str>) -> anyhow::Result<Option<Self>> {
        let Some(endpoint) = &config.hf_endpoint else { return Ok(None) };
        let endpoint =
            Url::parse(endpoint).ok().filter(Url::has_host).context("--hf-endpoint is no URL")?;
        let bearer = token.map(|token| HeaderValue::try_from(format!("Bearer {}", token.trim())));
        let mut authorization = bearer.transpose().context("the Hub token is not valid")?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        Ok(Some(Self {
            http: Client::new("the hub", endpoint)?,
            authorization,
            storage_domains: config.hf_redirect_domain.clone(),
        }))
    }

    /// Only the endpoint itself is shown the token.
    fn authorized(&self, request: RequestBuilder, url: &Url) -> RequestBuilder {
        match &self.authorization {
            Some(value) if url.origin() == self.http.base.origin() => {
                request.header(AUTHORIZATION, value.clone())
            }
            _ => request,
        }
    }

    /// Redirects of a POST are not followed, since they could lead to a repository that nobody has allowed.
    pub fn post(&self, url: &Url) -> RequestBuilder {
        self.authorized(self.http.request(Method::POST, url.clone()), url)
    }

    /// Resolves an address that the Hub gave, and refuses it unless the operator has named its host.
    pub fn allowed(&self, given: &str, base: &Url) -> Result<Url, RequestError> {
        let url = base.join(given).map_err(|error| self.http.unexpected(error))?;
        let (endpoint, host) = (&self.http.base, url.host_str().unwrap_or_default());
        let is_named = (self.storage_domains.iter())
            .any(|domain| host == domain || host.ends_with(&format!(".{domain}")));
        let is_as_secure = url.scheme() == "https" || url.scheme() == endpoint.scheme();
        if url.origin() == endpoint.origin() || (is_named && is_as_secure) {
            return Ok(url);
        }
        Err(RequestError::new(format!(
            "the hub points to {}, which is no --hf-redirect-domain of this server",
            excerpt(host)
        )))
    }

    /// Makes one try. `range` is that header's value.
    pub async fn get(&self, url: &Url, range: Option<&str>) -> Result<Response, RequestError> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let request = self.authorized(self.http.download(url.clone()), &url);
            let request =
                range.into_iter().fold(request, |request, range| request.header(RANGE, range));
            let answer = self.http.read(request.send()).await?;
            let location = answer.headers().get(LOCATION).and_then(|value| value.to_str().ok());
            match (answer.status(), location) {
                (StatusCode::OK | StatusCode::PARTIAL_CONTENT, _) => return Ok(answer),
                (status, Some(next)) if status.is_redirection() => {
                    url = self.allowed(next, &url)?
                }
                _ => return Err(with_advice(self.http.refusal(answer).await)),
            }
        }
        Err(RequestError::new("the hub redirects in circles".into()))
    }

    /// Returns a page of a listing, and the URL of the next.
    pub async fn get_page<T: DeserializeOwned>(
        &self,
        url: &Url,
    ) -> Result<(T, Option<Url>), RequestError> {
        let mut retries = Retries::default();
        loop {
            match self.get_page_once(url).await {
                Ok(page) => return Ok(page),
                Err(error) => retries.pause(error).await?,
            }
        }
    }

    async fn get_page_once<T: DeserializeOwned>(
        &self,
        url: &Url,
    ) -> Result<(T, Option<Url>), RequestError> {
        let answer = self.get(url, None).await?;
        // Only the query is taken: a mirror's link may name the Hub itself, which nobody has allowed.
        let next = next_link(answer.headers()).and_then(|link| url.join(link).ok()).map(|link| {
            let mut next = url.clone();
            next.set_query(link.query());
            next
        });
        Ok((self.http.json(answer).await?, next))
    }
}

fn with_advice(mut error: RequestError) -> RequestError {
    if error.status == Some(StatusCode::TOO_MANY_REQUESTS) {
        error.message += "; its rate limit is higher with a Hub token";
    } else if !error.is_transient() {
        error.message += "; check the name, and that the Hub token may read it";
    }
    error
}

fn next_link(headers: &HeaderMap) -> Option<&str> {
    let links =
        headers.get(LINK)?.to_str().ok()?.split('<').filter_map(|link| link.split_once('>'));
    links.filter(|(_, relation)| relation.contains("next")).map(|(url, _)| url).next()
}
