//! The accept loop. `axum::serve` sets no timer, so it would wait for a request's headers forever.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;
use tokio_util::sync::CancellationToken;

use super::admission::CONNECTION_BYTES;

/// Accepting fails when descriptors run out, which only time can cure.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Returns once it has been told to `stop` and the requests under way have finished.
pub async fn accept(
    listener: TcpListener,
    router: Router,
    idle_timeout: Duration,
    max_connections: usize,
    stop: CancellationToken,
) {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(idle_timeout);
    builder.http1().max_buf_size(CONNECTION_BYTES as usize);
    let builder = builder.http1_only();
    let (connections, slots) = (GracefulShutdown::new(), Arc::new(Semaphore::new(max_connections)));
    let next = async || (slots.clone().acquire_owned().await, listener.accept().await);
    while let Some((slot, accepted)) = stop.run_until_cancelled(next()).await {
        match accepted.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
            Ok(stream) => {
                let mut stream = TimeoutStream::new(stream);
                stream.set_write_timeout(Some(idle_timeout));
                let service = TowerToHyperService::new(router.clone());
                let connection = builder.serve_connection(TokioIo::new(Box::pin(stream)), service);
                let connection = connections.watch(connection.into_owned());
                tokio::spawn(async move { (connection.await, drop(slot)) });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
    drop(listener);
    connections.shutdown().await;
}
