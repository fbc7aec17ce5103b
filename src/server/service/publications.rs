//! Collects the files that are published for a job.

use std::sync::Arc;

use super::{Job, Service, StoredRequest};
use crate::engine::base::error::invalid;
use crate::engine::options::Runtime;
use crate::engine::report::Report;
use crate::server::admission::WorkKind;
use crate::server::error::Result;
use crate::server::store::{Kind, StoredFile};
use crate::transfer::publish::{Address, Card, Origin, Package, PackagedFile};
use crate::transfer::storage_path::StoragePath;

impl Service {
    /// Returns what to publish of a job that has succeeded, and whether it may replace another model.
    pub async fn package(self: &Arc<Self>, id: &str, address: &Address) -> Result<(Package, bool)> {
        let row = self.records.task(Kind::Job, id).await?;
        let StoredRequest { options, adapter_id, publishing, .. } =
            serde_json::from_str(&row.request)?;
        let report = self.reader.sources(&[row.report()]).remove(0);
        let Job { name, source, checkpoint_id, output_checkpoint_id, .. } = Job::from_row(row)?;
        let input_id = checkpoint_id.unwrap_or_default();
        let result_id = output_checkpoint_id.unwrap_or_default();
        // A link may have changed since the job was accepted.
        address.check_holds_none_of(source.as_deref().and_then(StoragePath::of).as_slice())?;
        // A checkpoint that was fetched is named for its source.
        let source = source.or(self.records.checkpoint(&input_id).await?.name).unwrap_or_default();
        let input = self.input_files(&self.complete_files(&input_id).await?);
        let report =
            self.compute(WorkKind::WholeFiles, move || Report::read_without_tensors(&report));
        let report = report.await?;
        let adapter = match &adapter_id {
            Some(id) => self.input_files(&self.complete_files(id).await?),
            None => Vec::new(),
        };
        let result = self.complete_files(&result_id).await?;
        let packaged = |(file, source): (&StoredFile, _)| PackagedFile {
            path: file.path.clone(),
            sha256: file.sha256.clone().unwrap_or_default(),
            source,
        };
        let files = Vec::from_iter(result.iter().zip(self.reader.sources(&result)).map(packaged));
        let address = address.clone();
        let pack = move || -> Result<_> {
            // A job on an archive at a source was accepted without a plan.
            let ollama = report.runtimes.iter().find(|fit| fit.runtime == Runtime::Ollama);
            if let (Address::Ollama { .. }, Some(reason)) =
                (&address, ollama.and_then(|fit| fit.reason.as_ref()))
            {
                let problem = format!("the result does not suit Ollama: {reason}");
                return Err(invalid("destination", problem).into());
            }
            let origin = &Origin::of(input, &adapter, publishing.base_model.as_deref(), &source)?;
            let title = name.as_deref().unwrap_or("A quantized model");
            let (options, report) = (&options, &report);
            let card = Card { title, origin, options, report, files: &files, address: &address };
            Ok((card.package()?, publishing.overwrite))
        };
        let packed = self.compute(WorkKind::StoredHeaders, pack).await;
        self.ticket.iter().for_each(|ticket| ticket.release_parsing());
        packed
    }
}
