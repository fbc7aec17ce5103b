//! Publishes from this process, with the user's own credentials.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::FutureExt;
use reqwest::Url;
use tokio_util::task::TaskTracker;

use super::{input, terminal};
use crate::engine::base::lock;
use crate::engine::options::Options;
use crate::engine::report::Report;
use crate::server::config::DestinationConfig;
use crate::server::publish::{
    Address, Attempt, Card, Destinations, Footprint, Origin, Package, PackagedFile, Place,
};
use crate::server::service::{Publishing, take_texts};
use crate::server::store::DEFAULT_TENANT;

const RETRY_SECONDS: [u64; 3] = [1, 4, 15];
/// A command that was interrupted must end soon, even if the store hangs.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(20);
const OLLAMA_PORT: u16 = 11434;
/// Where the Hub takes large files.
const HUB_UPLOAD_DOMAIN: &str = "amazonaws.com";

pub struct Publisher {
    places: Vec<(Address, Place)>,
    /// The footprint at the place that is being published to, with that place's number.
    begun: Mutex<Option<(usize, Footprint)>>,
    overwrite: bool,
    swap: TaskTracker,
}

/// `OLLAMA_HOST` may lack the scheme and the port, as it may for Ollama's own command.
fn ollama_url() -> anyhow::Result<String> {
    let host = input::variable("OLLAMA_HOST").unwrap_or("127.0.0.1".into());
    if host.contains("://") {
        return Ok(host);
    }
    let mut url = Url::parse(&format!("http://{host}")).context("OLLAMA_HOST is no address")?;
    if url.port().is_none() && !host.ends_with(":80") {
        _ = url.set_port(Some(OLLAMA_PORT));
    }
    Ok(url.into())
}

impl Publisher {
    /// Contacts nothing, but finds the credentials that are missing.
    pub fn new(publishing: &Publishing) -> anyhow::Result<Self> {
        let mut sources = input::source_config();
        sources.hf_redirect_domain.push(HUB_UPLOAD_DOMAIN.into());
        let place =
            |address: Address| {
                let mut config = DestinationConfig::default();
                match &address {
                    Address::Directory(_) => config.destination_root.push("/".into()),
                    Address::Bucket { bucket, .. } => {
                        ensure!(
                            input::variable("AWS_ACCESS_KEY_ID").is_some(),
                            "publishing to {address} needs AWS_ACCESS_KEY_ID"
                        );
                        config.destination_root.push(format!("s3://{bucket}"));
                    }
                    Address::Hub { owner, .. } => {
                        config.hf_write_token.push(
                            sources.hf_token.first().cloned().with_context(|| {
                                format!("publishing to {address} needs HF_TOKEN")
                            })?,
                        );
                        config.destination_root.push(format!("hf://{owner}"));
                    }
                    Address::Ollama { .. } => config.ollama_url.push(ollama_url()?),
                }
                let place =
                    Destinations::new(&config, &sources, &[])?.place(DEFAULT_TENANT, &address)?;
                Ok((address, place))
            };
        let places =
            publishing.addresses()?.into_iter().map(place).collect::<anyhow::Result<_>>()?;
        Ok(Self {
            places,
            begun: Mutex::default(),
            overwrite: publishing.overwrite,
            swap: TaskTracker::new(),
        })
    }

    pub async fn publish(
        &self,
        title: &str,
        origin: &Origin,
        options: &Options,
        report: &Report,
        files: &[PackagedFile],
    ) -> anyhow::Result<()> {
        let options = &mut options.clone();
        take_texts(options);
        for (number, (address, _)) in self.places.iter().enumerate() {
            let package = Package::new(
                files.to_vec(),
                Card { title, origin, options, report, files, address }.render()?,
            );
            self.persist(number, &package)
                .await
                .with_context(|| format!("cannot publish to {address}"))?;
            terminal::note(&format!("Published {address}"));
        }
        Ok(())
    }

    /// Comes after [`Self::publish`], above all if that was given up.
    pub async fn settle(&self) {
        self.swap.close();
        self.swap.wait().await;
        let begun = lock(&self.begun).take();
        if let Some((number, footprint)) = begun {
            let abandoning = self.places[number].1.abandon(&footprint);
            _ = tokio::time::timeout(ABANDON_TIMEOUT, abandoning).await;
        }
    }

    async fn persist(&self, number: usize, package: &Package) -> anyhow::Result<()> {
        let (place, mut pauses) = (&self.places[number].1, RETRY_SECONDS.into_iter());
        let record = |latest| {
            *lock(&self.begun) = Some((number, latest));
            std::future::ready(Ok(())).boxed()
        };
        loop {
            let earlier = lock(&self.begun).clone().map(|(_, footprint)| footprint);
            let attempt = Attempt {
                overwrite: self.overwrite,
                is_anothers: false,
                earlier,
                swap: &self.swap,
                record: &record,
            };
            let Err(setback) = place.publish(package, &attempt).await else {
                *lock(&self.begun) = None;
                return Ok(());
            };
            let Some(pause) = pauses.next().filter(|_| setback.may_pass) else {
                return Err(setback.into());
            };
            terminal::note(&format!("Trying again, since {setback}"));
            tokio::time::sleep(Duration::from_secs(pause)).await;
        }
    }
}
