//! The child process in which users' chat templates, tokenizers and graphs run, and their data sets are read.

use anyhow::bail;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::engine::chat::process;
use crate::engine::inference;
use crate::engine::model::tokenize;
use crate::transfer::texts::Purpose;

fn limit(resource: Resource, most: u64) -> std::io::Result<()> {
    let most = Some(getrlimit(resource).maximum.map_or(most, |allowed| allowed.min(most)));
    Ok(setrlimit(resource, Rlimit { current: most, maximum: most })?)
}

pub fn run(arguments: &[String]) -> anyhow::Result<()> {
    let [task, memory_bytes, cpu_seconds] = arguments else {
        bail!("expected a task and two limits")
    };
    limit(Resource::Cpu, cpu_seconds.parse()?)?;
    limit(Resource::Core, 0)?;
    if cfg!(target_os = "linux") {
        limit(Resource::Data, memory_bytes.parse()?)?;
        // If a container runs out of memory, this process goes first. Not every sandbox has the file.
        _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    }
    match (task.as_str(), Purpose::named(task)) {
        (process::TASK, _) => Ok(process::serve()?),
        (inference::process::TASK, _) => Ok(inference::process::serve()?),
        (tokenize::TASK, _) => Ok(tokenize::serve()?),
        (_, Some(purpose)) => Ok(purpose.serve()?),
        _ => bail!("unknown task"),
    }
}
