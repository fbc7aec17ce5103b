//! Dry runs, also on files of which only the start has been sent.

use std::sync::Arc;

use super::lengths::{Lengths, stand_in};
use super::request::{InputSpec, JobSettings};
use super::{JobRequest, Service, header_work};
use crate::engine::base::error::invalid;
use crate::engine::base::names;
use crate::engine::checkpoint::{ADAPTER_FOLDER, InputFile};
use crate::engine::plan::{Hardware, PlanSummary};
use crate::server::error::Result;

impl Service {
    /// `lengths` gives the true size of each file that was cut short.
    pub async fn plan(
        self: &Arc<Self>,
        JobRequest { mut inputs, settings }: JobRequest<'_>,
        mut lengths: Lengths,
    ) -> Result<PlanSummary> {
        let JobSettings { mut options, handling, publishing, .. } = settings;
        self.check_destinations(&publishing)?;
        if let InputSpec::Stored(id) = &inputs.input
            && !lengths.is_empty()
            && self.records.checkpoint(id).await?.is_open()
        {
            inputs.lengths = Some(std::mem::take(&mut lengths));
        }
        let mut located = self.locate_base(&mut inputs).await?;
        if located.files.is_none() {
            let problem = "an archive cannot be planned before it is fetched";
            return Err(invalid("source", problem).into());
        }
        self.attach(&mut inputs, &mut located).await?;
        publishing.check_inputs(&located.storage_paths)?;
        located.unused_graph.check(&options)?;
        let mut files = located.files.unwrap_or_default();
        for (path, size) in lengths {
            let is_it = |file: &&mut InputFile| {
                file.path.trim_start_matches(ADAPTER_FOLDER) == path && file.source.size() <= size
            };
            let file = files.iter_mut().find(is_it).ok_or_else(|| {
                let path = names::excerpt(&path);
                invalid("lengths", format!("no file `{path}` of at most {size} bytes was sent"))
            })?;
            file.source = stand_in(path, file.source.clone(), size);
        }
        let work = header_work(located.listing.as_ref());
        let (source, ignored) =
            located.listing.map(|it| (it.source, it.ignored)).unwrap_or_default();
        let hardware = Hardware::any(self.likely_processor(handling.device).await?);
        let mut plan =
            self.plan_files(work, (files, ignored), &mut options, &publishing, hardware).await?;
        plan.check_name(&source);
        if !plan.findings.is_blocked() {
            let suited = publishing.check_plan(&plan);
            plan.findings.unless_blocked(suited)?;
        }
        Ok(plan.summary())
    }
}
