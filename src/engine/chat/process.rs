//! A template is a user's program, and a few lines of one can fill any memory. So it runs in a child
//! process, which takes a request as JSON on its input and answers on its output.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};

use super::{Chat, Rendered, Template, jinja, unusable};
use crate::engine::base::error::Result;

/// The hidden subcommand that calls [`serve`], once it has set these limits on itself.
pub const SUBCOMMAND: &str = "render-chats";
pub const MAX_MEMORY_BYTES: u64 = 1 << 30;
pub const MAX_CPU_SECONDS: u64 = 10;
const MAX_ANSWER_BYTES: u64 = 64 << 20;

type Answer = std::result::Result<Vec<Rendered>, String>;

impl Template {
    /// One text for each chat.
    pub fn render(&self, chats: &[Chat]) -> Result<Vec<Rendered>> {
        let request = serde_json::to_vec(&(self, chats)).map_err(io::Error::other)?;
        // This names the running program even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        // The allocator would at once reserve all the memory that the child may have.
        command.arg(SUBCOMMAND).env_clear().env("MIMALLOC_ARENA_RESERVE", "32MiB");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn()?;
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).expect("both are pipes");
        let sent = input.write_all(&request);
        drop(input);
        let mut answer = Vec::new();
        let received = output.take(MAX_ANSWER_BYTES).read_to_end(&mut answer);
        child.kill().and_then(|()| child.wait())?;
        let answer = sent.and(received).ok().and_then(|_| serde_json::from_slice(&answer).ok());
        let answer: Answer = answer.ok_or_else(|| {
            unusable(&format!(
                "it needs more than {MAX_CPU_SECONDS} s or {} MiB of memory, or writes over {} MiB",
                MAX_MEMORY_BYTES >> 20,
                MAX_ANSWER_BYTES >> 20
            ))
        })?;
        answer.map_err(|problem| unusable(&problem))
    }
}

pub fn serve() -> io::Result<()> {
    let request = io::read_to_string(io::stdin())?;
    let (template, chats): (Template, Vec<Chat>) = serde_json::from_str(&request)?;
    let answer: Answer = jinja::render(&template, &chats);
    let mut output = io::stdout();
    output.write_all(&serde_json::to_vec(&answer)?)?;
    output.flush()
}
