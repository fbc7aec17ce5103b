//! Publishes to a place that takes one whole file at a time.

use super::package::{Contents, Package, PackagedFile};
use super::{Attempt, Footprint, Setback};

pub trait Folder {
    /// First removes the parts of any file that an earlier attempt was writing.
    async fn contents(&self, attempt: &Attempt<'_>) -> Result<Contents, Setback>;

    async fn delete(&self, path: &str) -> Result<(), Setback>;

    /// The file appears whole, or not at all.
    async fn put(&self, file: &PackagedFile, attempt: &Attempt<'_>) -> Result<(), Setback>;
}

/// An earlier model goes first, so that there is no moment at which the two are mixed.
pub async fn publish(
    folder: &impl Folder,
    package: &Package,
    attempt: &Attempt<'_>,
) -> Result<(), Setback> {
    let Some(displaced) = package.displaced(&folder.contents(attempt).await?, attempt)? else {
        return Ok(());
    };
    (attempt.record)(Footprint::default()).await?;
    for path in &displaced {
        folder.delete(path).await?;
    }
    for file in &package.files {
        // This stops an attempt that has lost its lease.
        (attempt.record)(Footprint::default()).await?;
        folder.put(file, attempt).await?;
    }
    Ok(())
}
