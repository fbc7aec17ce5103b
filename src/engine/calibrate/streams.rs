//! Shares work among the streams of a device.

use std::collections::HashMap;
use std::sync::{Mutex, mpsc};
use std::thread;

use crate::engine::base::error::{Error, Result};
use crate::engine::base::lock;
use crate::engine::math::Math;

/// Has the `streams` do the tasks, or `main` if there are none. `consume` gets the results in the
/// order of the tasks, so that no sum depends on how many streams there are. The tasks that are under
/// way or wait for their turn are at most twice as many as the streams.
pub fn map_in_order<'m, M: Math, T: Sync, R: Send>(
    main: &'m M,
    streams: &'m [M],
    tasks: &[T],
    work: impl Fn(&'m M, &T) -> Result<R> + Sync,
    mut consume: impl FnMut(&T, R) -> Result<()>,
) -> Result<()> {
    if streams.is_empty() {
        return tasks.iter().try_for_each(|task| consume(task, work(main, task)?));
    }
    main.wait()?;
    let (orders, queue) = mpsc::channel::<usize>();
    let queue = Mutex::new(queue);
    let next = || lock(&queue).recv().ok();
    thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        for math in streams.iter().take(tasks.len()) {
            let (sender, work, next) = (sender.clone(), &work, &next);
            scope.spawn(move || {
                std::iter::from_fn(next).try_for_each(|number| {
                    let work =
                        || work(math, &tasks[number]).and_then(|it| math.wait().map(|()| it));
                    // A panic has to reach the consumer, which would otherwise wait for this task.
                    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
                    sender.send((number, result)).ok()
                })
            });
        }
        // Leaving this closure drops `orders`, which ends the threads.
        let (orders, mut waiting) = (orders, HashMap::new());
        let mut unordered = 0..tasks.len();
        let mut order = |count| unordered.by_ref().take(count).for_each(|it| _ = orders.send(it));
        order(2 * streams.len());
        for (number, task) in tasks.iter().enumerate() {
            let result = loop {
                match waiting.remove(&number) {
                    Some(result) => break result,
                    None => waiting.extend([results.recv().or(Err(Error::Cancelled))?]),
                }
            };
            consume(task, result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)?;
            order(1);
        }
        Ok(())
    })
}
