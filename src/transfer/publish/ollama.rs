//! A model on an Ollama server: its files are sent as blobs, and then the model is made of those.

use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Address, Package, PackagedFile, PublishAttempt, PublishError, ResumeState};
use crate::engine::base::names::excerpt;
use crate::engine::base::text;
use crate::engine::runtimes::ollama::Modelfile;
use crate::engine::runtimes::version_numbers;
use crate::transfer::clients::{Client, with_time_for};
use crate::transfer::digests::sha256;

const MAX_TEXT_BYTES: u64 = 1 << 20;

pub struct OllamaModel {
    ollama: Client,
    name: String,
}

#[derive(Deserialize)]
struct Shown {
    modelfile: String,
}

#[derive(Deserialize)]
struct Release {
    version: String,
}

/// Returns the major and the minor number. A build from source has none, and calls itself 0.0.0.
fn release_numbers(version: &str) -> Option<[u32; 2]> {
    version_numbers(version).first_chunk().copied().filter(|numbers| *numbers != [0, 0])
}

fn digest(file: &PackagedFile) -> String {
    format!("sha256:{}", file.sha256)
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

    async fn check_version(&self, required: &str) -> Result<(), PublishError> {
        let answer = self.ollama.send(|| self.api(Method::GET, "version"), &[]).await?;
        let Release { version } = self.ollama.json(answer).await?;
        match release_numbers(&version).zip(release_numbers(required)) {
            Some((found, needed)) if found < needed => Err(PublishError::Permanent(format!(
                "the result needs Ollama {required} or later, and the server has {}; update it",
                excerpt(&version)
            ))),
            _ => Ok(()),
        }
    }

    async fn upload(&self, file: &PackagedFile) -> Result<(), PublishError> {
        let blob = |method| self.api(method, &format!("blobs/{}", digest(file)));
        let absent = StatusCode::NOT_FOUND;
        if self.ollama.send(|| blob(Method::HEAD), &[absent]).await?.status() == absent {
            self.ollama.send(|| file.attach(0..file.bytes(), blob(Method::POST)), &[]).await?;
        }
        Ok(())
    }

    /// From 0.30, Ollama may copy the files before it answers. The copies have other digests, so a comment in
    /// the template records ours.
    fn create(
        &self,
        modelfile: &Modelfile,
        files: &[&PackagedFile],
        licences: &[String],
    ) -> RequestBuilder {
        let digests = Vec::from_iter(files.iter().copied().map(digest));
        let made_of = format!("{{{{/* Made of {} */}}}}", digests.join(" "));
        let paths = files.iter().map(|file| file.path.clone());
        let create = json!({
            "model": self.name,
            "files": Map::from_iter(paths.zip(digests.into_iter().map(Value::from))),
            "requires": modelfile.requires,
            "template": modelfile.template.map(|template| format!("{template}{made_of}")),
            "renderer": modelfile.renderer,
            "parser": modelfile.parser,
            "parameters": modelfile.parameters_as_json(),
            "license": licences,
            "stream": false,
        });
        let bytes = files.iter().map(|file| file.bytes()).sum();
        with_time_for(self.api(Method::POST, "create"), bytes).json(&create)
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
        let modelfile = Modelfile::read(&modelfile).ok_or_else(unsuited)?;
        let files: Option<Vec<_>> = modelfile.files.iter().map(|path| package.find(path)).collect();
        let files = files.ok_or_else(unsuited)?;
        if let Some(required) = modelfile.requires {
            self.check_version(required).await?;
        }

        let show = || self.api(Method::POST, "show").json(&json!({"model": self.name}));
        let shown = self.ollama.send(show, &[StatusCode::NOT_FOUND]).await?;
        if shown.status() != StatusCode::NOT_FOUND && !attempt.overwrite {
            let shown = self.ollama.json::<Shown>(shown).await?.modelfile;
            let is_this_result = files.iter().all(|file| shown.contains(&file.sha256));
            let taken = || attempt.occupied("Ollama has another model of this name");
            return is_this_result.then_some(()).ok_or_else(taken);
        }
        (attempt.record)(ResumeState::default()).await?;
        for file in &files {
            self.upload(file).await?;
        }
        let mut licences = Vec::new();
        for file in
            package.files.iter().filter(|file| file.path.to_lowercase().starts_with("licen"))
        {
            licences.push(read_text(file).await?);
        }
        self.ollama.send(|| self.create(&modelfile, &files, &licences), &[]).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn ollama_gets_longer_to_copy_larger_files() {
        let address = Address::Ollama { name: "bot".into(), tag: None };
        let model = OllamaModel::new("http://127.0.0.1:1".parse().unwrap(), &address).unwrap();
        let file = PackagedFile::of_bytes("model.gguf", vec![0; 1_000_000]);
        let allowed = |files: &[&PackagedFile]| {
            *model.create(&Modelfile::default(), files, &[]).build().unwrap().timeout().unwrap()
        };
        assert_eq!(allowed(&[&file; 900]) - allowed(&[]), Duration::from_secs(900));
    }
}
