//! A model on an Ollama server: its weights are sent as a blob, and then the model is made of that.

use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde::Deserialize;
use serde_json::json;

use super::{Address, Package, PackagedFile, PublishAttempt, PublishError, ResumeState};
use crate::engine::base::text;
use crate::engine::targets::gguf::Modelfile;
use crate::transfer::clients::Client;
use crate::transfer::digests::sha256;

const MAX_TEXT_BYTES: u64 = 1 << 20;

pub struct OllamaModel {
    ollama: Client,
    name: String,
}

#[derive(Deserialize)]
struct Shown {
    /// The Modelfile names the blob of the weights.
    modelfile: String,
}

async fn read_text(file: &PackagedFile) -> Result<String, PublishError> {
    Ok(text::decode(&file.read(0..MAX_TEXT_BYTES).await?).text.into_owned())
}

impl OllamaModel {
    pub fn new(url: Url, address: &Address) -> anyhow::Result<Self> {
        let name = address.to_string().trim_start_matches("ollama://").to_owned();
        Ok(Self { ollama: Client::new("Ollama", url)?, name })
    }

    /// The server's URL may hold a password, so it is hashed.
    pub fn key(&self) -> String {
        format!("{} at {}", self.name.to_lowercase(), sha256(self.ollama.base.as_str()))
    }

    fn api(&self, method: Method, route: &str) -> RequestBuilder {
        self.ollama.request(method, self.ollama.url(["api"].into_iter().chain(route.split('/'))))
    }

    pub async fn publish(
        &self,
        package: &Package,
        attempt: &PublishAttempt<'_>,
    ) -> Result<(), PublishError> {
        let unsuited = || {
            PublishError::Permanent("the result has no Modelfile, so Ollama cannot run it".into())
        };
        let modelfile = read_text(package.find("Modelfile").ok_or_else(unsuited)?).await?;
        let Modelfile { weights, template, parser, parameters } =
            Modelfile::read(&modelfile).ok_or_else(unsuited)?;
        let weights = package.find(weights).ok_or_else(unsuited)?;
        let (ollama, absent) = (&self.ollama, StatusCode::NOT_FOUND);

        let show = || self.api(Method::POST, "show").json(&json!({"model": self.name}));
        let shown = ollama.send(show, &[absent]).await?;
        if shown.status() != absent && !attempt.overwrite {
            let is_this_result =
                ollama.json::<Shown>(shown).await?.modelfile.contains(&weights.sha256);
            let taken = || attempt.occupied("Ollama has another model of this name");
            return is_this_result.then_some(()).ok_or_else(taken);
        }
        (attempt.record)(ResumeState::default()).await?;
        let digest = format!("sha256:{}", weights.sha256);
        let blob = |method| self.api(method, &format!("blobs/{digest}"));
        if ollama.send(|| blob(Method::HEAD), &[absent]).await?.status() == absent {
            ollama.send(|| weights.attach(0..weights.bytes(), blob(Method::POST)), &[]).await?;
        }
        let mut licences = Vec::new();
        for file in
            package.files.iter().filter(|file| file.path.to_lowercase().starts_with("licen"))
        {
            licences.push(read_text(file).await?);
        }
        let create = json!({
            "model": self.name,
            "files": {&weights.path: digest},
            "template": template,
            "parser": parser,
            "parameters": parameters,
            "license": licences,
            "stream": false,
        });
        ollama.send(|| self.api(Method::POST, "create").json(&create), &[]).await?;
        Ok(())
    }
}
