//! Runs a user's program, such as a chat template or a tokenizer, in a child process. A stack
//! overflow, a runaway loop or a huge allocation then ends only that.
//!
//! The child is this program again. It takes a request as JSON on its input, and answers on its output.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::Result;
use super::supervisor;

/// The hidden subcommand. Its arguments are the task, and the [`ChildLimits`] that it sets on itself.
pub const SUBCOMMAND: &str = "run-contained";
const MAX_ANSWER_BYTES: u64 = 64 << 20;
/// The wall-clock deadline is this multiple of the CPU limit.
const SECONDS_PER_CPU_SECOND: u64 = 12;
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub struct ChildLimits {
    pub memory_bytes: u64,
    pub cpu_seconds: u64,
}

/// The error says what is wrong with the user's program.
pub type Answer<T> = std::result::Result<T, String>;

pub fn run<T: DeserializeOwned>(
    task: &str,
    request: &impl Serialize,
    limits: ChildLimits,
) -> Result<Answer<T>> {
    let request = serde_json::to_vec(request).map_err(io::Error::other)?;
    exchange(task, Stdio::piped(), request, limits)
}

/// The child has the file as its input, in place of a request.
pub fn run_on_file<T: DeserializeOwned>(
    task: &str,
    file: File,
    limits: ChildLimits,
) -> Result<Answer<T>> {
    exchange(task, file.into(), Vec::new(), limits)
}

fn exchange<T: DeserializeOwned>(
    task: &str,
    input: Stdio,
    request: Vec<u8>,
    limits: ChildLimits,
) -> Result<Answer<T>> {
    supervisor::claim_for_child(limits.memory_bytes)?;
    let mut child = start(task, input, limits)?;
    let input = child.stdin.take();
    let output = child.stdout.take().expect("it is a pipe");
    let (sender, receiver) = mpsc::channel();
    // This thread ends when the child does, at the latest.
    let exchange = thread::Builder::new().spawn(move || {
        let sent = input.map_or(Ok(()), |mut input| input.write_all(&request));
        let mut answer = Vec::new();
        _ = sent.and_then(|()| output.take(MAX_ANSWER_BYTES).read_to_end(&mut answer));
        _ = sender.send(answer);
    });
    let answer = exchange.map_err(Into::into).and_then(|_| wait(&receiver, limits));
    child.kill().and_then(|()| child.wait())?;
    Ok(serde_json::from_slice(&answer?).unwrap_or_else(|_| {
        Err(format!(
            "it crashes, needs more than {} s or {} MiB of memory, or writes over {} MiB",
            limits.cpu_seconds,
            limits.memory_bytes >> 20,
            MAX_ANSWER_BYTES >> 20
        ))
    }))
}

pub(super) fn start(task: &str, input: Stdio, limits: ChildLimits) -> io::Result<Child> {
    let ChildLimits { memory_bytes, cpu_seconds } = limits;
    // Linux's link names the running program even after an upgrade has replaced its file.
    let program =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    command.args([SUBCOMMAND, task, &memory_bytes.to_string(), &cpu_seconds.to_string()]);
    // The allocator would at once reserve all the memory that the child may have.
    command.env_clear().env("MIMALLOC_ARENA_RESERVE", "32MiB");
    command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()
}

/// Past the deadline, the answer is empty.
fn wait(receiver: &mpsc::Receiver<Vec<u8>>, limits: ChildLimits) -> Result<Vec<u8>> {
    let deadline =
        Instant::now() + Duration::from_secs(limits.cpu_seconds * SECONDS_PER_CPU_SECOND);
    loop {
        match receiver.recv_timeout(CHECK_INTERVAL) {
            Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => supervisor::check()?,
            received => return Ok(received.unwrap_or_default()),
        }
    }
}

/// Runs in the child: reads the request, and replies with what `work` makes of it.
pub fn answer<R: DeserializeOwned, T: Serialize>(work: fn(R) -> Answer<T>) -> io::Result<()> {
    let request = serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    reply(&work(request))
}

pub fn reply<T: Serialize>(answer: &Answer<T>) -> io::Result<()> {
    let mut output = io::stdout();
    output.write_all(&serde_json::to_vec(answer)?)?;
    output.flush()
}
