//! The child process in which users' chat templates run.

use std::process::ExitCode;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::engine::chat::process::{self, MAX_CPU_SECONDS, MAX_MEMORY_BYTES};

pub fn run() -> ExitCode {
    let limit = |(resource, most): (Resource, u64)| {
        let most = Some(getrlimit(resource).maximum.map_or(most, |allowed| allowed.min(most)));
        setrlimit(resource, Rlimit { current: most, maximum: most }).map_err(Into::into)
    };
    let limits =
        [(Resource::Data, MAX_MEMORY_BYTES), (Resource::Cpu, MAX_CPU_SECONDS), (Resource::Core, 0)];
    let served = limits.into_iter().try_for_each(limit).and_then(|()| process::serve());
    served.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
