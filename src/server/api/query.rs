//! The parameters in a request's URL. As with options, an unknown one is refused.

use std::time::Duration;

use axum::extract::{self, FromRequestParts};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use crate::engine::base::error::invalid;
use crate::engine::options::Fields;
use crate::render::ReportFormat;
use crate::server::error::{Error, Refusal, Result};
use crate::server::store::Page;

const MAX_WAIT_SECONDS: f64 = 3600.0;
const DEFAULT_PAGE: u64 = 50;
const MAX_PAGE: u64 = 1000;

/// This extracts path parameters, and turns a failure into a problem response.
pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        if parts.uri.path().contains("%00") {
            return Err(Refusal::InvalidRequest.because("the URL's path holds a NUL character"));
        }
        let path = extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0))
            .map_err(|rejection| Refusal::InvalidRequest.because(rejection.body_text()))
    }
}

pub trait Parameters: Sized {
    fn take(fields: &mut Fields) -> Result<Self>;
}

pub struct Query<T>(pub T);

impl<T: Parameters, S: Send + Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let pairs = extract::Query::<Vec<(String, String)>>::try_from_uri(&parts.uri);
        let pairs =
            pairs.map_err(|rejection| Refusal::InvalidRequest.because(rejection.body_text()))?;
        let mut fields = Fields::new(pairs.0.into_iter().map(|(key, value)| (key, value.into())))?;
        let parameters = T::take(&mut fields)?;
        fields.finish().map_err(|error| error.in_file("the URL's query"))?;
        Ok(Self(parameters))
    }
}

impl Parameters for () {
    fn take(_: &mut Fields) -> Result<Self> {
        Ok(())
    }
}

impl<A: Parameters, B: Parameters> Parameters for (A, B) {
    fn take(fields: &mut Fields) -> Result<Self> {
        Ok((A::take(fields)?, B::take(fields)?))
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// Seconds to wait for a final state, also of any publishing, before answering. More than 3600 counts as 3600.
    #[param(minimum = 0)]
    wait: Option<f64>,
}

impl Parameters for Wait {
    fn take(fields: &mut Fields) -> Result<Self> {
        match fields.take::<f64>("wait")? {
            Some(seconds) if seconds < 0.0 => {
                Err(invalid("wait", "expected seconds, found a negative number").into())
            }
            wait => Ok(Self { wait }),
        }
    }
}

impl Wait {
    pub fn duration(&self) -> Duration {
        Duration::from_secs_f64(self.wait.unwrap_or(0.0).abs().min(MAX_WAIT_SECONDS))
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The most items on a page; 50 by default. A page of very large items has fewer.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u64>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

impl Parameters for Paging {
    fn take(fields: &mut Fields) -> Result<Self> {
        let paging = Self { limit: fields.take("limit")?, cursor: fields.take("cursor")? };
        if paging.limit.is_some_and(|limit| !(1..=MAX_PAGE).contains(&limit)) {
            return Err(invalid("limit", format!("expected 1 to {MAX_PAGE}")).into());
        }
        if paging.cursor.as_deref().is_some_and(|cursor| uuid::Uuid::try_parse(cursor).is_err()) {
            return Err(invalid("cursor", "expected the `next_cursor` of an earlier page").into());
        }
        Ok(paging)
    }
}

impl Paging {
    pub fn page(self) -> Page {
        Page { limit: self.limit.unwrap_or(DEFAULT_PAGE), before: self.cursor }
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Rendering {
    /// `json` by default.
    format: Option<ReportFormat>,
}

impl Parameters for Rendering {
    fn take(fields: &mut Fields) -> Result<Self> {
        Ok(Self { format: fields.take("format")? })
    }
}

impl Rendering {
    /// `None` stands for JSON, which is what the service has in any case.
    pub fn format(&self) -> Option<ReportFormat> {
        self.format.filter(|&format| format != ReportFormat::Json)
    }
}

pub fn rendered(format: ReportFormat, content: impl IntoResponse) -> Response {
    ([(header::CONTENT_TYPE, format.media_type())], content).into_response()
}
