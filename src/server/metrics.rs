//! What Prometheus reads. Labels come from fixed sets, and none names a tenant.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::error::Result;
use super::store::{Database, DeviceClass, State};
use crate::engine::base::names::Named;
use crate::engine::report::StageTime;

pub const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels<const COUNT: usize> = [(&'static str, String); COUNT];
type Timer<const COUNT: usize> = Family<Labels<COUNT>, Histogram>;

pub struct Metrics {
    registry: Registry,
    requests: Family<Labels<3>, Counter>,
    request_seconds: Timer<2>,
    attempt_seconds: Timer<2>,
    stage_seconds: Timer<1>,
    backlog: Family<Labels<2>, Gauge>,
    workers: Gauge,
    pub uploaded_bytes: Counter,
    pub expired_leases: Counter,
    pub failed_webhooks: Counter,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// The buckets reach from a millisecond to 18 hours, since calibrating a large model takes hours.
fn timer<const COUNT: usize>(registry: &mut Registry, name: &str, help: &str) -> Timer<COUNT> {
    let timer = Timer::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 14)));
    registry.register(name, help, timer.clone());
    timer
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("quantd");
        let to = &mut registry;
        Self {
            requests: add(to, "http_requests", "Requests answered"),
            request_seconds: timer(to, "http_request_seconds", "Time to an answer's headers"),
            attempt_seconds: timer(to, "attempt_seconds", "Attempts by this process's workers"),
            stage_seconds: timer(to, "stage_seconds", "Stages of this process's jobs"),
            backlog: add(to, "jobs", "Unfinished jobs and comparisons of the whole service"),
            workers: add(to, "workers", "Workers of the whole service"),
            uploaded_bytes: add(to, "uploaded_bytes", "Bytes of files received"),
            expired_leases: add(to, "expired_leases", "Attempts whose worker fell silent"),
            failed_webhooks: add(to, "failed_webhooks", "Tries that were not accepted"),
            registry,
        }
    }
}

impl Metrics {
    pub fn count_request(&self, method: &str, route: &str, status: u16, took: Duration) {
        let (method, route) = (("method", method.to_owned()), ("route", route.to_owned()));
        let timed = [method.clone(), route.clone()];
        self.request_seconds.get_or_create(&timed).observe(took.as_secs_f64());
        self.requests.get_or_create(&[method, route, ("status", status.to_string())]).inc();
    }

    pub fn count_attempt(&self, device: &str, outcome: &str, took: Duration) {
        let labels = [("device", device.to_owned()), ("outcome", outcome.to_owned())];
        self.attempt_seconds.get_or_create(&labels).observe(took.as_secs_f64());
    }

    pub fn count_stages(&self, stages: &[StageTime]) {
        for StageTime { stage, seconds } in stages {
            self.stage_seconds.get_or_create(&[("stage", stage.to_string())]).observe(*seconds);
        }
    }

    pub async fn render(&self, database: &Database) -> Result<String> {
        let backlog = database.backlog().await?;
        for state in [State::Queued, State::Running].map(State::name) {
            for device in DeviceClass::ALL.iter().map(|device| device.name()) {
                let count = backlog.iter().find(|row| row.0 == state && row.1 == device);
                let labels = [("state", state.to_owned()), ("device", device.to_owned())];
                self.backlog.get_or_create(&labels).set(count.map_or(0, |row| row.2));
            }
        }
        self.workers.set(database.worker_renewals().await?.len() as i64);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .map_err(std::io::Error::other)?;
        Ok(text)
    }
}
