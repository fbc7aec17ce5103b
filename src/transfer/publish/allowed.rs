//! Where the operator lets each tenant publish, and with which credentials.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use reqwest::Url;

use super::bucket::Bucket;
use super::directory::Directory;
use super::hub::Repository;
use super::{Address, OllamaModel, Publisher, is_hub_id};
use crate::engine::base::names::excerpt;
use crate::transfer::clients::s3_builder;
use crate::transfer::config::{DestinationConfig, SourceConfig};
use crate::transfer::error::{Error, Result};
use crate::transfer::per_tenant::PerTenant;
use crate::transfer::storage_path::StoragePath;

enum Root {
    /// The `real` path is the `given` one with its links resolved.
    Directory {
        given: PathBuf,
        real: PathBuf,
    },
    Bucket {
        bucket: String,
        prefix: PathBuf,
    },
    Hub {
        owner: String,
    },
}

impl Root {
    fn parse(text: &str) -> anyhow::Result<Self> {
        if let Some(owner) = text.strip_prefix("hf://").map(|owner| owner.trim_end_matches('/')) {
            ensure!(is_hub_id(&format!("{owner}/name")), "expected hf://ORG");
            return Ok(Self::Hub { owner: owner.to_owned() });
        }
        if !text.contains("://") {
            let given = std::path::absolute(text)?;
            return Ok(Self::Directory { real: given.canonicalize()?, given });
        }
        match Address::parse(text)? {
            Address::Bucket { bucket, prefix } => {
                Ok(Self::Bucket { bucket, prefix: prefix.into() })
            }
            _ => bail!(
                "expected a directory, s3://BUCKET/PREFIX or hf://ORG; Ollama has --ollama-url"
            ),
        }
    }

    fn holds(&self, address: &Address) -> bool {
        match (self, address) {
            (Self::Directory { given, real }, Address::Directory(path)) => {
                path.starts_with(given) || path.starts_with(real)
            }
            (Self::Bucket { bucket, prefix }, Address::Bucket { bucket: wanted, prefix: key }) => {
                bucket == wanted && PathBuf::from(key).starts_with(prefix)
            }
            (Self::Hub { owner }, Address::Hub { owner: wanted, .. }) => {
                owner.eq_ignore_ascii_case(wanted)
            }
            _ => false,
        }
    }
}

pub struct Destinations {
    roots: PerTenant<Root>,
    s3_keys: PerTenant<(String, String)>,
    instance_role: bool,
    hub: SourceConfig,
    hub_tokens: PerTenant<String>,
    ollama_urls: PerTenant<Url>,
    storage: Vec<StoragePath>,
}

fn not_allowed(address: &Address, why: &str) -> Error {
    let address = excerpt(&address.to_string());
    Error::DestinationNotAllowed(format!("the destination `{address}` is not allowed: {why}"))
}

impl Destinations {
    /// `sources` say where the Hub is. No destination may touch the service's own `storage`.
    pub fn new(
        config: &DestinationConfig,
        sources: &SourceConfig,
        storage: &[StoragePath],
    ) -> anyhow::Result<Self> {
        let root = |text: &str| {
            Root::parse(text).with_context(|| format!("cannot use --destination-root {text}"))
        };
        let key = |text: &str| {
            let (id, secret) =
                text.split_once(':').context("--destination-s3-key takes ID:SECRET")?;
            Ok((id.to_owned(), secret.to_owned()))
        };
        let url = |text: &str| {
            let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
            url.context("--ollama-url takes a URL such as http://127.0.0.1:11434")
        };
        Ok(Self {
            roots: PerTenant::new(&config.destination_root, root)?,
            s3_keys: PerTenant::new(&config.destination_s3_key, key)?,
            instance_role: config.destination_instance_role,
            hub: SourceConfig { source_root: Vec::new(), ..sources.clone() },
            hub_tokens: PerTenant::new(&config.hf_write_token, |token| Ok(token.to_owned()))?,
            ollama_urls: PerTenant::new(&config.ollama_url, url)?,
            storage: storage.to_vec(),
        })
    }

    /// Contacts nothing.
    pub fn publisher(&self, tenant: &str, address: &Address) -> Result<Publisher> {
        let refuse = |why: &str| not_allowed(address, why);
        let root = self.roots.of(tenant).find(|root| root.holds(address));
        if let Some(storage_path) = root.and(address.storage_path())
            && self.storage.iter().any(|own| own.overlaps(&storage_path))
        {
            return Err(refuse("it overlaps the place where the server keeps its own data"));
        }
        let publisher = match (address, root) {
            (Address::Ollama { .. }, _) => {
                let url = self.ollama_urls.of(tenant).next();
                let url = url.ok_or_else(|| refuse("this server has no --ollama-url for you"))?;
                OllamaModel::new(url.clone(), address).map(Publisher::Ollama)
            }
            (Address::Directory(path), Some(Root::Directory { real, .. })) => {
                Ok(Publisher::Directory(Directory::new(real.clone(), path.clone())))
            }
            (Address::Bucket { bucket, prefix }, Some(_)) => {
                let (mut builder, has_keys) = s3_builder(bucket);
                if let Some((id, secret)) = self.s3_keys.of(tenant).next() {
                    builder = Bucket::with_key(builder, id, secret);
                } else if !has_keys && !self.instance_role {
                    return Err(refuse(
                        "there is no AWS_ACCESS_KEY_ID, and no --destination-s3-key for you",
                    ));
                }
                Bucket::new(builder, prefix).map(Publisher::Bucket)
            }
            (Address::Hub { owner, name }, Some(_)) => {
                let token = self.hub_tokens.of(tenant).next();
                let token =
                    token.ok_or_else(|| refuse("this server has no --hf-write-token for you"))?;
                Repository::new(&self.hub, token, owner, name).map(Publisher::Hub)
            }
            _ => return Err(refuse("it is under no --destination-root that you may use")),
        };
        publisher.map_err(|error| refuse(&error.to_string()))
    }
}
