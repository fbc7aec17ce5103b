//! `/webhooks`.

use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use super::App;
use crate::server::error::Result;

/// What the tenant's webhooks are signed with.
#[derive(Serialize, ToSchema)]
pub struct WebhookSecret {
    /// The secret has the form that Standard Webhooks libraries take: `whsec_` and then Base64.
    secret: String,
}

/// Read the secret that verifies your webhooks.
#[utoipa::path(get, path = "/webhooks/secret", tag = "jobs",
    responses((status = 200, description = "The secret.", body = WebhookSecret)))]
pub async fn get_webhook_secret(Extension(service): App) -> Result<Json<WebhookSecret>> {
    Ok(Json(WebhookSecret { secret: service.webhook_secret(false).await? }))
}

/// Replace the secret that verifies your webhooks.
///
/// From now on they are signed with the new one, retries included. For a day they also carry the
/// old one's signature, so that receivers can change over. Replace it twice to end that at once.
#[utoipa::path(post, path = "/webhooks/secret", tag = "jobs",
    responses((status = 200, description = "The new secret.", body = WebhookSecret)))]
pub async fn replace_webhook_secret(Extension(service): App) -> Result<Json<WebhookSecret>> {
    Ok(Json(WebhookSecret { secret: service.webhook_secret(true).await? }))
}
