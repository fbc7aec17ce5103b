//! The accept loop. `axum::serve` sets no timer, so it would wait for a request's headers forever.

use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

const HEADER_TIMEOUT: Duration = Duration::from_secs(60);
/// How long requests under way may take to finish when the server stops.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// Accepting fails when descriptors run out, which only time can cure.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub async fn accept(listener: TcpListener, router: Router, stopping: &CancellationToken) {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    let builder = builder.http1_only();
    let connections = GracefulShutdown::new();
    while let Some(accepted) = stopping.run_until_cancelled(listener.accept()).await {
        match accepted.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
            Ok(stream) => {
                let service = TowerToHyperService::new(router.clone());
                let connection = builder.serve_connection(TokioIo::new(stream), service);
                tokio::spawn(connections.watch(connection.into_owned()));
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
    drop(listener);
    if tokio::time::timeout(STOP_GRACE, connections.shutdown()).await.is_err() {
        tracing::warn!("closing connections that are still busy");
    }
}
