//! A source that names one ONNX file also brings the external data that this file names.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use futures::{StreamExt, TryStreamExt, stream};

use super::{ListedFile, Listing, MAX_LISTED_FILES, SourceKind, Sources};
use crate::engine::base::error::{Result as EngineResult, invalid};
use crate::engine::base::names::excerpt;
use crate::engine::checkpoint::{InputFile, graph_data_paths, is_graph};
use crate::engine::options::Options;
use crate::transfer::error::{Error, Result};

const LOOKUPS_AT_ONCE: usize = 16;

/// The ONNX file of a source that has no other.
pub struct LoneGraph(InputFile);

impl LoneGraph {
    /// Reads the graph, and so blocks. None of the paths is absolute, or goes through a parent.
    pub fn data_paths(self) -> EngineResult<BTreeSet<String>> {
        let InputFile { path, source } = self.0;
        let mut paths = graph_data_paths(&source).map_err(|error| error.in_file(&path))?;
        paths.remove(&path);
        Ok(paths)
    }
}

impl Sources {
    pub fn lone_graph(&self, listing: &Listing) -> Result<Option<LoneGraph>> {
        match &listing.files[..] {
            [only]
                if is_graph(&only.path) && listing.source.ends_with(&format!("/{}", only.path)) =>
            {
                Ok(self.open(listing)?.pop().map(LoneGraph))
            }
            _ => Ok(None),
        }
    }

    /// Adds the files at these `paths` from a lone graph's folder. The engine names any that is missing.
    pub async fn add_data(&self, listing: &mut Listing, paths: BTreeSet<String>) -> Result<()> {
        if paths.len() >= MAX_LISTED_FILES {
            let message = format!("the model has its data in more than {MAX_LISTED_FILES} files");
            return Err(Error::TooLarge(message));
        }
        let found = match self.kind(&listing.source)? {
            _ if paths.is_empty() => Vec::new(),
            SourceKind::Hub(hub, name) => hub.beside(name, &paths).await?,
            SourceKind::Bucket(_, key) if key.as_ref() != listing.files[0].location => Vec::new(),
            SourceKind::Bucket(..) => self.objects_beside(&listing.source, paths).await?,
            SourceKind::Local(path) => {
                let (directories, model) = (self.directories.clone(), PathBuf::from(path));
                let listed =
                    tokio::task::spawn_blocking(move || directories.beside(&model, &paths));
                listed.await.map_err(io::Error::from)??
            }
        };
        listing.files.extend(found);
        Ok(())
    }

    /// Each object has to be one that could be named as a source by itself.
    async fn objects_beside(
        &self,
        source: &str,
        paths: BTreeSet<String>,
    ) -> Result<Vec<ListedFile>> {
        let folder = source.rsplit_once('/').map_or(source, |(folder, _)| folder);
        let find = |path: String| async move {
            match self.kind(&format!("{folder}/{path}"))? {
                SourceKind::Bucket(root, key) => root.find(&key, &path).await,
                _ => Ok(None),
            }
        };
        let found: Vec<_> =
            stream::iter(paths).map(find).buffered(LOOKUPS_AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }
}

/// An ONNX file that a source has beside other weights, which were taken in its place.
#[derive(Clone, Default)]
pub struct UnusedGraph(Option<String>);

impl UnusedGraph {
    /// `source` is as the user wrote it, and `taken` are the files that are its model.
    pub fn of(source: &str, listing: &Listing, taken: &[InputFile]) -> Self {
        let graphs = listing.files.iter().map(|file| &file.path).filter(|path| is_graph(path));
        let best = graphs.min_by_key(|path| (!path.ends_with("model.onnx"), path.len(), *path));
        let unused = best.filter(|_| !taken.iter().any(|file| is_graph(&file.path)));
        let at = source.find('@').filter(|_| listing.is_on_hub());
        let (place, revision) = source.split_at(at.unwrap_or(source.len()));
        let place = place.trim_end_matches('/');
        Self(unused.map(|path| format!("{place}/{}{revision}", excerpt(path))))
    }

    /// Refuses a job that wants the graph, and says how to name that.
    pub fn check(&self, options: &Options) -> EngineResult<()> {
        let Some(name) = self.0.as_ref().filter(|_| options.format.holds_graph()) else {
            return Ok(());
        };
        let problem = format!(
            "onnx needs the ONNX file, and the model has other weights, which come first; name the model as `{name}`"
        );
        Err(invalid("format", problem))
    }
}
