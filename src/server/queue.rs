//! Tells workers of changes, and an autoscaler of the work that is left, through NATS JetStream.
//!
//! Each unfinished task has one message, on the subject `STREAM.tasks.DEVICE.PRIORITY.ID`, so a
//! consumer's lag is the work left, as KEDA needs. Nothing consumes them: only the table knows whose
//! turn it is, so workers take their tasks from there, and replicas delete the messages of those that
//! have ended.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use async_nats::jetstream;
use async_nats::jetstream::consumer::pull;
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy, Stream};
use async_nats::{Client, ConnectOptions};
use futures::{StreamExt, TryStreamExt};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::store::{Database, DeviceClass, Priority, Waiting};
use crate::engine::base::names::Named;

const DEFAULT_STREAM: &str = "quantd";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const SETTLE_TIME: Duration = Duration::from_millis(500);

pub struct JetStream {
    client: Client,
    context: jetstream::Context,
    name: String,
    installation: String,
    lease: Duration,
    hint_wanted: Arc<Notify>,
}

fn consumers() -> impl Iterator<Item = (DeviceClass, Priority)> {
    Priority::ALL
        .iter()
        .flat_map(|&priority| DeviceClass::ALL.iter().map(move |&device| (device, priority)))
}

async fn connect(url: &Url) -> anyhow::Result<Client> {
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let options = match (url.username(), url.password()) {
        ("", _) => ConnectOptions::new(),
        (token, None) => ConnectOptions::with_token(decoded(token)),
        (user, Some(password)) => {
            ConnectOptions::with_user_and_password(decoded(user), decoded(password))
        }
    };
    let address = format!(
        "{}://{}:{}",
        url.scheme(),
        url.host_str().unwrap_or_default(),
        url.port().unwrap_or(4222)
    );
    let options = options.name("quantd").no_echo().ignore_discovered_servers();
    let options =
        options.ping_interval(Duration::from_secs(10)).request_timeout(Some(REQUEST_TIMEOUT));
    options.connect(&address).await.with_context(|| format!("cannot connect to NATS at {address}"))
}

impl JetStream {
    pub async fn open(url: &str, installation: String, lease: Duration) -> anyhow::Result<Self> {
        let usage = "--queue-url takes nats://HOST:PORT or tls://HOST:PORT, and then a stream's name of letters, digits and `-`";
        let url = Url::parse(url).ok().filter(|url| ["nats", "tls"].contains(&url.scheme()));
        let url = url.context(usage)?;
        let name = Some(url.path().trim_matches('/')).filter(|name| !name.is_empty());
        let name = name.unwrap_or(DEFAULT_STREAM).to_owned();
        ensure!(name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)), usage);
        let client = connect(&url).await?;
        let mut context = jetstream::new(client.clone());
        context.set_timeout(REQUEST_TIMEOUT);
        let queue =
            Self { client, context, name, installation, lease, hint_wanted: Arc::default() };
        queue.set_up().await.context("cannot set up the queue in JetStream")?;
        Ok(queue)
    }

    /// Creates whatever is missing, also after NATS has lost its data.
    async fn set_up(&self) -> anyhow::Result<()> {
        let Self { name, installation, .. } = self;
        let config = stream::Config {
            name: name.clone(),
            description: Some(installation.clone()),
            subjects: vec![format!("{name}.tasks.>")],
            retention: RetentionPolicy::WorkQueue,
            // A task that is published twice keeps its one message and its place.
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            discard_new_per_subject: true,
            ..stream::Config::default()
        };
        let stream = self.context.get_or_create_stream(config).await?;
        ensure!(
            stream.cached_info().config.description.as_ref() == Some(installation),
            "the stream `{name}` belongs to another database; delete it, or end --queue-url with another name"
        );
        for (device, priority) in consumers() {
            let config = pull::Config {
                durable_name: Some(format!("{device}-{priority}")),
                filter_subject: format!("{name}.tasks.{device}.{priority}.*"),
                ack_wait: self.lease,
                max_ack_pending: -1,
                ..pull::Config::default()
            };
            stream.create_consumer(config).await?;
        }
        Ok(())
    }

    async fn stream(&self) -> anyhow::Result<Stream> {
        let stream = self.context.get_stream(&self.name).await?;
        ensure!(
            stream.cached_info().state.consumer_count >= consumers().count(),
            "consumers are missing"
        );
        Ok(stream)
    }

    fn subject(&self, Waiting { id, wanted_device, priority }: &Waiting) -> String {
        format!("{}.tasks.{wanted_device}.{priority}.{id}", self.name)
    }

    /// Stops at the first failure, which is most often a message that is there already.
    pub async fn publish(&self, tasks: impl IntoIterator<Item = &Waiting>) {
        for task in tasks {
            let publish =
                async { self.context.publish(self.subject(task), "".into()).await?.await };
            if !matches!(timeout(REQUEST_TIMEOUT, publish).await, Ok(Ok(_))) {
                return tracing::debug!(job.id = task.id, "not published");
            }
        }
    }

    /// Returns whether the stream holds messages that no consumer counts, which a crash of NATS can cause.
    async fn has_lost_track(stream: &Stream) -> anyhow::Result<bool> {
        let contents = |info: &stream::Info| (info.state.messages, info.state.last_sequence);
        let before = contents(stream.cached_info());
        // An acknowledged message leaves its consumer a moment before it leaves the stream.
        for _ in 0..2 {
            let lags = stream
                .consumers()
                .map_ok(|info| info.num_pending.saturating_add(info.num_ack_pending as u64));
            if lags.try_collect::<Vec<_>>().await?.into_iter().fold(0, u64::saturating_add)
                >= before.0
            {
                return Ok(false);
            }
            tokio::time::sleep(SETTLE_TIME).await;
        }
        Ok(contents(&stream.get_info().await?) == before)
    }

    /// Makes the messages match the table. Returns whether any was missing.
    pub async fn reconcile(&self, database: &Database) -> anyhow::Result<bool> {
        let stream = match self.stream().await {
            Ok(stream) if !Self::has_lost_track(&stream).await? => stream,
            Ok(_) => {
                tracing::warn!("the queue's consumers have skipped messages; building it again");
                self.context.delete_stream(&self.name).await?;
                self.set_up().await.and(self.stream().await)?
            }
            Err(_) => self.set_up().await.and(self.stream().await)?,
        };
        // The table is read last. A row is committed before its message, so none can look stale.
        let subjects = stream.info_with_subjects(">").await?.map_ok(|(subject, _)| subject);
        let mut stale: HashSet<String> = subjects.try_collect().await?;
        let mut missing = database.all_waiting().await?;
        missing.retain(|task| !stale.remove(&self.subject(task)));
        self.publish(&missing).await;
        for subject in stale {
            // After a purge, the consumers of NATS 2.9 skip the other messages too, so each message is
            // deleted by itself.
            if let Ok(message) = stream.get_last_raw_message_by_subject(&subject).await {
                _ = stream.delete_message(message.sequence).await;
            }
        }
        Ok(!missing.is_empty())
    }

    /// Tells the other processes that some task has changed. Hints in quick succession become one.
    pub fn hint(&self) {
        self.hint_wanted.notify_one();
    }

    /// Sends this process's hints, and passes the others' to `changes`, for as long as it lives.
    pub async fn relay_hints(&self, changes: watch::Sender<()>) -> anyhow::Result<()> {
        let (client, wanted) = (self.client.clone(), self.hint_wanted.clone());
        let subject = format!("{}.changed", self.name);
        let heard = client.subscribe(subject.clone()).await?;
        tokio::spawn(heard.for_each(move |_| {
            changes.send_replace(());
            std::future::ready(())
        }));
        tokio::spawn(async move {
            loop {
                wanted.notified().await;
                _ = client.publish(subject.clone(), "".into()).await;
            }
        });
        Ok(())
    }
}
