//! Shares work among the streams of a device.

use std::sync::mpsc;
use std::thread;

use crate::engine::base::error::{Error, Result};
use crate::engine::math::Math;

/// Has the `streams` do the tasks, or `main` if there are none. `consume` gets the results in the
/// order of the tasks, so that no sum depends on how many streams there are.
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
    thread::scope(|scope| {
        let start = |(first, math): (usize, &'m M)| {
            let (sender, results) = mpsc::sync_channel(0);
            let work = &work;
            scope.spawn(move || {
                let mut own = tasks.iter().skip(first).step_by(streams.len());
                own.try_for_each(|task| {
                    let result = work(math, task).and_then(|result| math.wait().map(|()| result));
                    sender.send(result).ok()
                })
            });
            results
        };
        let queues = Vec::from_iter(streams.iter().take(tasks.len()).enumerate().map(start));
        let mut turns = tasks.iter().zip(queues.iter().cycle());
        turns.try_for_each(|(task, queue)| consume(task, queue.recv().or(Err(Error::Cancelled))??))
    })
}
