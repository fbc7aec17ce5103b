//! Threads that each own one lane and take tasks from a common queue.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, mpsc};

use crate::engine::base::error::{Error, Result};
use crate::engine::base::lock;
use crate::engine::kernels::Lane;

/// Unoptimised builds give the inlined vector kernels very large frames.
pub const STACK_BYTES: usize = 16 << 20;

type Task<'a> = Box<dyn FnOnce(&mut dyn Lane) + Send + 'a>;

pub struct Pool<'a> {
    tasks: mpsc::Sender<Task<'a>>,
}

/// The result of a task that may not have run yet.
pub struct Pending<T>(mpsc::Receiver<Result<T>>);

impl<'a> Pool<'a> {
    /// Runs `body` with a pool, and returns once the lanes have finished what it submitted.
    pub fn run<T>(lanes: &mut [Box<dyn Lane>], body: impl FnOnce(&Self) -> T) -> Result<T> {
        let (tasks, queue) = mpsc::channel::<Task>();
        let queue = Mutex::new(queue);
        let next = || lock(&queue).recv();
        std::thread::scope(|scope| {
            let pool = Self { tasks };
            for lane in lanes {
                let thread =
                    std::thread::Builder::new().name("lane".into()).stack_size(STACK_BYTES);
                thread.spawn_scoped(scope, || {
                    while let Ok(task) = next() {
                        // A panic drops the task's sender, which fails its job and no other.
                        let _ = catch_unwind(AssertUnwindSafe(|| task(lane.as_mut())));
                    }
                })?;
            }
            Ok(body(&pool))
        })
    }

    pub fn submit<T: Send + 'a>(
        &self,
        task: impl FnOnce(&mut dyn Lane) -> Result<T> + Send + 'a,
    ) -> Pending<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        // Either send fails only when nobody waits for the result any more.
        let _ = self.tasks.send(Box::new(move |lane| drop(sender.send(task(lane)))));
        Pending(receiver)
    }
}

impl<T> Pending<T> {
    pub fn wait(self) -> Result<T> {
        self.0.recv().unwrap_or_else(|_| Err(Error::Device("a kernel stopped unexpectedly".into())))
    }
}
