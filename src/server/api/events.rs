//! A job's progress as server-sent events. They come from its row, so any replica can send them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures::{StreamExt, stream};

use super::App;
use super::query::{Path, Query};
use crate::server::error::Result;
use crate::server::service::{Job, Service};

const INTERVAL: Duration = Duration::from_millis(250);

/// Follow a job's progress.
///
/// Each event's data is the whole job, so a client that reconnects misses nothing. The events are
/// `progress` at once and at each change, and then `finished`, after which the stream ends.
#[utoipa::path(get, path = "/jobs/{id}/events", tag = "jobs", params(("id" = String, Path)),
    responses((status = 200, description = "The events.", content_type = "text/event-stream")))]
pub async fn follow_job(
    Extension(service): App,
    Path(id): Path<String>,
    _: Query<()>,
) -> Result<impl IntoResponse> {
    let first = Snapshot::of(service.job(&id, Duration::ZERO).await?);
    let later = stream::unfold(first.clone(), move |last| {
        let (service, id) = (service.clone(), id.clone());
        async move { last.next(&service, &id).await.map(|next| (next.clone(), next)) }
    });
    let events =
        stream::iter([first]).chain(later).zip(stream::iter(1u64..)).map(|(job, number)| {
            let name = if job.is_final { "finished" } else { "progress" };
            Ok::<_, Infallible>(Event::default().event(name).id(number.to_string()).data(job.json))
        });
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())))
}

#[derive(Clone, PartialEq)]
struct Snapshot {
    json: String,
    is_final: bool,
}

impl Snapshot {
    fn of(job: Job) -> Self {
        Self { is_final: job.has_fully_ended(), json: serde_json::json!(job).to_string() }
    }

    /// Returns `None` if the job has ended or is gone, or the server is stopping.
    async fn next(&self, service: &Arc<Service>, id: &str) -> Option<Self> {
        while !self.is_final && !service.node.draining.is_cancelled() {
            match service.job(id, INTERVAL).await.map(Self::of) {
                Ok(current) if current != *self => return Some(current),
                Err(error) if !error.is_unavailable() => return None,
                _ => {}
            }
        }
        None
    }
}
