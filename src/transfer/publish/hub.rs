//! A repository on a Hugging Face Hub. Large files are sent by Git LFS's batch protocol, and then one
//! commit makes all the files appear.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::header::{ACCEPT, CONTENT_TYPE, ETAG};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};

use super::contents::{Contents, MAX_LIST_BYTES};
use super::package::{MANIFEST, README, STREAM_BYTES};
use super::{Package, PackagedFile, PublishAttempt, PublishError, ResumeState};
use crate::engine::base::names::excerpt;
use crate::transfer::clients::{HubClient, RequestError};
use crate::transfer::config::SourceConfig;
use crate::transfer::error::Error;
use crate::transfer::sources::{Listing, Sources};

const LFS_TYPE: &str = "application/vnd.git-lfs+json";
const FILES_IN_A_REQUEST: usize = 256;
const SAMPLE_BYTES: u64 = 512;
const PARTS_IN_FLIGHT: usize = 8;
/// The files that are sent within the commit may add up to this much.
const MAX_INLINE_BYTES: u64 = 128 << 20;
/// The Hub keeps any larger file in LFS.
const LARGEST_INLINE_FILE: u64 = 10 << 20;

pub struct Repository {
    hub: Arc<HubClient>,
    reader: Sources,
    owner: String,
    name: String,
}

#[derive(Deserialize)]
struct Modes {
    files: Vec<Mode>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mode {
    path: String,
    upload_mode: String,
}

#[derive(Deserialize)]
struct LfsBatch {
    objects: [Object; 1],
}

#[derive(Deserialize)]
struct Object {
    /// There are no actions if the Hub has the content already.
    actions: Option<Actions>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Actions {
    upload: Action,
    verify: Option<Action>,
}

#[derive(Deserialize)]
struct Action {
    href: String,
    /// For an upload in parts, this holds `chunk_size`, and each part's URL under its number.
    header: Option<HashMap<String, Value>>,
}

pub fn buffer_bytes(package: &Package) -> u64 {
    let sizes = package.files.iter().map(PackagedFile::bytes);
    let inline = sizes.filter(|&bytes| bytes <= LARGEST_INLINE_FILE).sum::<u64>();
    // The commit's files are held twice, in Base64.
    PARTS_IN_FLIGHT as u64 * STREAM_BYTES + 3 * inline.min(MAX_INLINE_BYTES)
}

fn as_lfs(request: RequestBuilder, body: &Value) -> RequestBuilder {
    request.header(ACCEPT, LFS_TYPE).header(CONTENT_TYPE, LFS_TYPE).body(body.to_string())
}

impl Repository {
    pub fn new(
        config: &SourceConfig,
        token: &str,
        owner: &str,
        name: &str,
    ) -> anyhow::Result<Self> {
        let hub = HubClient::new(config, Some(token))?;
        let hub = Arc::new(hub.context("this server has no --hf-endpoint")?);
        Ok(Self {
            reader: Sources::of_hub(hub.clone()),
            hub,
            owner: owner.to_owned(),
            name: name.to_owned(),
        })
    }

    fn id(&self) -> String {
        format!("{}/{}", self.owner, self.name)
    }

    fn post(&self, route: &str) -> RequestBuilder {
        self.hub.post(&self.hub.http.url(route.split('/')))
    }

    fn api(&self, action: &str) -> RequestBuilder {
        self.post(&format!("api/models/{}/{action}/main", self.id()))
    }

    fn allowed(&self, given: &str) -> Result<Url, RequestError> {
        self.hub.allowed(given, &self.hub.http.base)
    }

    /// The URL is signed, and so the request carries no token.
    async fn put(
        &self,
        url: &Url,
        file: &PackagedFile,
        range: Range<u64>,
    ) -> Result<Response, RequestError> {
        let http = &self.hub.http;
        http.send(|| file.attach(range.clone(), http.request(Method::PUT, url.clone())), &[]).await
    }

    pub async fn publish(
        &self,
        package: &Package,
        attempt: &PublishAttempt<'_>,
    ) -> Result<(), PublishError> {
        self.validate_card(package).await?;
        let (listing, contents) = self.open().await?;
        if contents.seem_to_match(package, attempt)
            && self.has_every_file(&listing, package).await?
        {
            return Ok(());
        }
        let to_remove = contents.to_remove(package, attempt)?;
        let parent = listing.source.rsplit('@').next();

        // With its parent named, the commit fails if another has come in between.
        let header = json!({"summary": "Publish a model quantized by quantd", "description": "", "parentCommit": parent});
        let mut lines = vec![("header", header)];
        let deleted = to_remove.iter().filter(|path| package.find(path).is_none());
        lines.extend(deleted.map(|path| ("deletedFile", json!({"path": path}))));
        let mut inline_bytes = 0;
        for files in package.files.chunks(FILES_IN_A_REQUEST) {
            let large = self.large_among(files).await?;
            for file @ PackagedFile { path, sha256, .. } in files {
                if large.contains(path) && file.bytes() > 0 {
                    self.upload(file).await?;
                    lines.push(("lfsFile", json!({"path": path, "algo": "sha256", "oid": sha256, "size": file.bytes()})));
                    continue;
                }
                inline_bytes += file.bytes();
                if inline_bytes > MAX_INLINE_BYTES {
                    let problem =
                        format!("it wants over {MAX_INLINE_BYTES} bytes within the commit");
                    return Err(self.hub.http.unexpected(problem).into());
                }
                let content = BASE64_STANDARD.encode(file.read(0..file.bytes()).await?);
                lines.push((
                    "file",
                    json!({"path": path, "encoding": "base64", "content": content}),
                ));
            }
        }
        let lines = lines
            .into_iter()
            .map(|(key, value)| format!("{}\n", json!({"key": key, "value": value})));
        (attempt.record)(ResumeState::default()).await?;
        let body = Bytes::from(String::from_iter(lines));
        let commit =
            || self.api("commit").header(CONTENT_TYPE, "application/x-ndjson").body(body.clone());
        self.hub.http.send(commit, &[]).await?;
        Ok(())
    }

    /// The Hub would otherwise refuse the card only in the commit, after all the uploads.
    async fn validate_card(&self, package: &Package) -> Result<(), PublishError> {
        let Some(card) = package.find(README) else { return Ok(()) };
        let content = card.read(0..card.bytes()).await?;
        let card = json!({"repoType": "model", "content": String::from_utf8_lossy(&content)});
        let request = || self.post("api/validate-yaml").json(&card);
        // A mirror may lack the route.
        let tolerated = [StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED];
        self.hub.http.send(request, &tolerated).await.map(drop).map_err(|error| {
            let message = format!("cannot have the model card checked: {error}");
            PublishError::new(message, error.is_transient())
        })
    }

    /// Makes the repository if it is new, and lists the commit that `main` is at.
    async fn open(&self) -> Result<(Listing, Contents), PublishError> {
        let create = json!({"organization": self.owner, "name": self.name, "private": true});
        let create = || self.post("api/repos/create").json(&create);
        // A token may be good for a repository that it could not have made.
        let forbidden =
            [StatusCode::UNAUTHORIZED, StatusCode::PAYMENT_REQUIRED, StatusCode::FORBIDDEN];
        let tolerated = [&forbidden[..], &[StatusCode::CONFLICT]].concat();
        let status = self.hub.http.send(create, &tolerated).await?.status();
        self.head().await.map_err(|error| match forbidden.contains(&status) {
            true => PublishError::Permanent(format!(
                "the hub does not let the token make this repository, and answered {status}"
            )),
            false => PublishError::Transient(error.to_string()),
        })
    }

    async fn head(&self) -> Result<(Listing, Contents), Error> {
        let listing = self.reader.list_any(&format!("hf://{}", self.id())).await?;
        let mut manifest = None;
        if let Some(file) = self.files(&listing)?.find(|file| file.path == MANIFEST) {
            manifest = Some(file.read(0..MAX_LIST_BYTES).await?.into());
        }
        let files = listing.files.iter().map(|file| (file.path.clone(), file.bytes)).collect();
        Ok((listing, Contents { files, manifest, journal: None }))
    }

    fn files(
        &self,
        listing: &Listing,
    ) -> Result<impl Iterator<Item = PackagedFile> + use<>, Error> {
        let files = self.reader.open(listing)?.into_iter();
        Ok(files.map(|file| PackagedFile::found(file.path, file.source)))
    }

    /// The listing has the digests of large files, and the others are fetched.
    async fn has_every_file(
        &self,
        listing: &Listing,
        package: &Package,
    ) -> Result<bool, PublishError> {
        for (found, listed) in self.files(listing)?.zip(&listing.files) {
            let Some(wanted) = package.find(&found.path) else { continue };
            let sha256 = match listed.sha256.clone() {
                Some(sha256) => sha256,
                None => found.hash().await?,
            };
            if sha256 != wanted.sha256 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns the paths of the files that the Hub keeps in LFS.
    async fn large_among(&self, files: &[PackagedFile]) -> Result<Vec<String>, PublishError> {
        let mut described = Vec::new();
        for file in files {
            let sample = BASE64_STANDARD.encode(file.read(0..SAMPLE_BYTES).await?);
            described.push(json!({"path": file.path, "size": file.bytes(), "sample": sample}));
        }
        let request = || self.api("preupload").json(&json!({"files": described}));
        let Modes { files } = self.hub.http.json(self.hub.http.send(request, &[]).await?).await?;
        Ok(files
            .into_iter()
            .filter(|file| file.upload_mode == "lfs")
            .map(|file| file.path)
            .collect())
    }

    /// Each file is asked about when its turn comes, since the URLs expire.
    async fn upload(&self, file: &PackagedFile) -> Result<(), PublishError> {
        let object = json!({"oid": file.sha256, "size": file.bytes()});
        let batch = json!({"operation": "upload", "transfers": ["basic", "multipart"], "objects": [object],
            "hash_algo": "sha256", "ref": {"name": "main"}});
        let request =
            || as_lfs(self.post(&format!("{}.git/info/lfs/objects/batch", self.id())), &batch);
        let LfsBatch { objects: [Object { actions, error }] } =
            self.hub.http.json(self.hub.http.send(request, &[]).await?).await?;
        if let Some(error) = error {
            let cause = excerpt(error["message"].as_str().unwrap_or_default());
            return Err(PublishError::Permanent(format!(
                "the hub refuses `{}`: {cause}",
                file.path
            )));
        }
        let Some(Actions { upload, verify }) = actions else { return Ok(()) };
        let (url, header) = (self.allowed(&upload.href)?, upload.header.unwrap_or_default());
        if header.contains_key("chunk_size") {
            let parts = self.upload_parts(file, &header).await?;
            let parts = json!({"oid": file.sha256, "parts": parts});
            let complete = || as_lfs(self.hub.http.request(Method::POST, url.clone()), &parts);
            self.hub.http.send(complete, &[]).await?;
        } else {
            self.put(&url, file, 0..file.bytes()).await?;
        }
        if let Some(verify) = verify {
            let url = self.allowed(&verify.href)?;
            self.hub.http.send(|| self.hub.post(&url).json(&object), &[]).await?;
        }
        Ok(())
    }

    /// Returns each part's number and ETag.
    async fn upload_parts(
        &self,
        file: &PackagedFile,
        header: &HashMap<String, Value>,
    ) -> Result<Vec<Value>, RequestError> {
        let step = &header["chunk_size"];
        let step = step.as_u64().or_else(|| step.as_str()?.parse().ok()).unwrap_or(0);
        let numbered =
            header.iter().filter_map(|(key, url)| Some((key.parse::<u64>().ok()?, url.as_str()?)));
        let mut numbered = Vec::from_iter(numbered);
        numbered.sort_unstable();
        if step == 0 || numbered.len() as u64 != file.bytes().div_ceil(step) {
            return Err(self
                .hub
                .http
                .unexpected("the parts of an upload do not add up to the file"));
        }
        let urls = numbered
            .into_iter()
            .map(|(_, url)| self.allowed(url))
            .collect::<Result<Vec<_>, _>>()?;
        let send = |(index, url): (u64, Url)| async move {
            let range = index * step..file.bytes().min((index + 1) * step);
            let answer = self.put(&url, file, range).await?;
            let tag = answer.headers().get(ETAG).and_then(|tag| tag.to_str().ok());
            let tag = tag.ok_or_else(|| self.hub.http.unexpected("a part has no ETag"))?;
            Ok(json!({"partNumber": index + 1, "etag": tag}))
        };
        stream::iter((0..).zip(urls)).map(send).buffered(PARTS_IN_FLIGHT).try_collect().await
    }
}
