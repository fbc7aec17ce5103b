//! Runs blocking work on a thread of its own. Such work waits for reads and writes that run in
//! tokio's blocking pool, so enough of it in that pool would wait forever.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::Service;
use crate::engine::base::error::Error as EngineError;
use crate::engine::base::supervisor;
use crate::server::admission::{Ticket, WorkKind};
use crate::server::error::{Error, Result};

impl Service {
    /// The work stops at its next read if this future is dropped. Its memory stays claimed, for its
    /// result, until the request's next work or its end.
    pub async fn compute<T: Send + 'static, E: Into<Error>>(
        &self,
        kind: WorkKind,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> Result<T> {
        let mut thread_slot = None;
        if let Some(ticket) = &self.ticket {
            ticket.release_parsing();
            thread_slot = Some(ticket.thread_slot(kind).await?);
        }
        let ticket = self.ticket.clone().filter(|_| kind != WorkKind::WholeFiles);
        let (stop, runtime) = (self.stop.child_token(), Handle::current());
        let _stop_if_dropped = stop.clone().drop_guard();
        let ((sender, receiver), span) = (oneshot::channel(), tracing::Span::current());
        std::thread::Builder::new().spawn(move || {
            let _in_context = (runtime.enter(), span.enter());
            let refusal = supervise(ticket, stop);
            let outcome = work().map_err(Into::into);
            drop(thread_slot);
            _ = sender.send(refusal.take().map_or(outcome, Err));
        })?;
        receiver.await.map_err(|_| io::Error::other("a thread panicked"))?
    }

    /// A worker has no ticket, since there are only so many workers.
    pub async fn claim_transfer(&self, bytes: u64) -> Result<()> {
        let Some(ticket) = &self.ticket else { return Ok(()) };
        ticket.claim_transfer(bytes).await
    }

    pub async fn claim_parsing(&self, bytes: u64) -> Result<()> {
        let Some(ticket) = &self.ticket else { return Ok(()) };
        ticket.claim_parsing(bytes).await
    }
}

/// Returns where the first refusal will be. It counts whatever the engine makes of the failed claim.
fn supervise(ticket: Option<Arc<Ticket>>, stop: CancellationToken) -> Rc<RefCell<Option<Error>>> {
    let refusal = Rc::<RefCell<Option<Error>>>::default();
    let kept = refusal.clone();
    supervisor::install(move |bytes| {
        let claim = async {
            let Some(ticket) = &ticket else { return Ok(()) };
            ticket.claim_parsing(bytes).await
        };
        let claimed = Handle::current().block_on(stop.run_until_cancelled(claim));
        claimed.unwrap_or(Err(EngineError::Cancelled.into())).map_err(|error| {
            if matches!(kept.borrow_mut().get_or_insert(error), Error::Engine(_)) {
                tracing::info!("stopping work that is no longer wanted");
            }
            stop.cancel();
            EngineError::Cancelled
        })
    });
    refusal
}
