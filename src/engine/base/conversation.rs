//! A contained child that stays for many requests, since what it loads is large.
//!
//! Both sides send frames: a length of eight bytes, little-endian, and then so many bytes.

use std::io::{self, Read, Write};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::contained::{CHECK_INTERVAL, ChildLimits, start};
use super::error::Result;
use super::progress::Progress;

pub struct Conversation {
    child: Child,
    pub input: ChildStdin,
    frames: Receiver<Vec<u8>>,
}

/// The frame's bytes have to follow.
pub fn begin_frame(output: &mut impl Write, length: u64) -> io::Result<()> {
    output.write_all(&length.to_le_bytes())
}

pub fn write_frame(output: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    begin_frame(output, bytes.len() as u64).and_then(|()| output.write_all(bytes))
}

/// Reads frames on a thread of its own, until the input ends or the receiver is dropped. That thread
/// then calls `at_end`.
pub fn read_frames(
    mut input: impl Read + Send + 'static,
    at_end: fn(),
) -> io::Result<Receiver<Vec<u8>>> {
    let (sender, frames) = mpsc::sync_channel(0);
    let mut next = move || {
        let mut length = [0; 8];
        input.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        let mut frame = Vec::new();
        frame.try_reserve_exact(length as usize)?;
        let found = input.by_ref().take(length).read_to_end(&mut frame)?;
        if found as u64 == length {
            Ok(frame)
        } else {
            Err(io::Error::from(io::ErrorKind::UnexpectedEof))
        }
    };
    thread::Builder::new().spawn(move || {
        while next().is_ok_and(|frame| sender.send(frame).is_ok()) {}
        at_end();
    })?;
    Ok(frames)
}

impl Conversation {
    pub fn start(task: &str, limits: ChildLimits) -> io::Result<Self> {
        let mut child = start(task, Stdio::piped(), limits)?;
        let input = child.stdin.take().expect("it is a pipe");
        let frames = read_frames(child.stdout.take().expect("it is a pipe"), || {})?;
        Ok(Self { child, input, frames })
    }

    /// Returns `None` if the child has ended, or sends no frame in time.
    pub fn receive(&self, timeout: Duration, progress: &Progress) -> Result<Option<Vec<u8>>> {
        let deadline = Instant::now() + timeout;
        loop {
            progress.check()?;
            match self.frames.recv_timeout(CHECK_INTERVAL) {
                Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => {}
                received => return Ok(received.ok()),
            }
        }
    }
}

impl Drop for Conversation {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
