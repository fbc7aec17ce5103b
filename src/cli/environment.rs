//! Finds the Hub, S3 and Ollama, and the user's credentials, as their own tools do.

use anyhow::{Context, ensure};
use reqwest::Url;

use crate::transfer::clients::s3_builder;
use crate::transfer::config::SourceConfig;
use crate::transfer::publish::{Address, Bucket, Directory, OllamaModel, Publisher, Repository};

const HUB: &str = "https://huggingface.co";
const HUB_STORAGE_DOMAIN: &str = "hf.co";
/// The Hub takes large files at this domain.
const HUB_UPLOAD_DOMAIN: &str = "amazonaws.com";
const OLLAMA_PORT: u16 = 11434;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Allows all of the user's own files, and the Hub.
pub fn source_config() -> SourceConfig {
    SourceConfig {
        source_root: vec!["/".into()],
        source_instance_role: false,
        hf_endpoint: variable("HF_ENDPOINT").or(Some(HUB.into())),
        hf_token: Vec::from_iter(variable("HF_TOKEN")),
        hf_redirect_domain: vec![HUB_STORAGE_DOMAIN.into()],
    }
}

/// `OLLAMA_HOST` may lack the scheme and the port, as it may for Ollama's own command.
fn ollama_url() -> anyhow::Result<Url> {
    let host = variable("OLLAMA_HOST").unwrap_or("127.0.0.1".into());
    let has_scheme = host.contains("://");
    let url = Url::parse(&if has_scheme { host.clone() } else { format!("http://{host}") }).ok();
    let url = url.filter(|url| ["http", "https"].contains(&url.scheme()));
    let mut url = url.context("OLLAMA_HOST takes an address such as 127.0.0.1:11434")?;
    if !has_scheme && url.port().is_none() && !host.ends_with(":80") {
        _ = url.set_port(Some(OLLAMA_PORT));
    }
    Ok(url)
}

/// Contacts nothing, but fails if credentials are missing.
pub fn publisher(address: &Address) -> anyhow::Result<Publisher> {
    Ok(match address {
        Address::Directory(path) => Publisher::Directory(Directory::new("/".into(), path.clone())),
        Address::Bucket { bucket, prefix } => {
            let (builder, has_keys) = s3_builder(bucket);
            ensure!(has_keys, "publishing to {address} needs AWS_ACCESS_KEY_ID");
            Publisher::Bucket(Bucket::new(builder, prefix)?)
        }
        Address::Hub { owner, name } => {
            let token = variable("HF_TOKEN");
            let token = token.with_context(|| format!("publishing to {address} needs HF_TOKEN"))?;
            let mut config = source_config();
            config.hf_redirect_domain.push(HUB_UPLOAD_DOMAIN.into());
            Publisher::Hub(Repository::new(&config, &token, owner, name)?)
        }
        Address::Ollama { .. } => Publisher::Ollama(OllamaModel::new(ollama_url()?, address)?),
    })
}
