//! Starts and stops the whole service.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::config::ServeConfig;
use super::service::Service;
use super::{api, listen, worker};

pub async fn serve(config: ServeConfig) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let devices = worker::open_devices(config.device, config.workers.map(usize::from))?;
    let shown = config.data_dir.display();
    let _lock =
        lock(&config.data_dir).with_context(|| format!("cannot use the data directory {shown}"))?;
    let listener = TcpListener::bind(&config.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", config.listen))?;
    let service =
        Service::open(&config).await.with_context(|| format!("cannot open the data in {shown}"))?;
    service.recover().await.context("cannot recover from the last shutdown")?;

    for device in devices {
        service.background.spawn(worker::Worker::register(service.clone(), device).run());
    }
    tracing::info!("listening on http://{}; the API is described at /docs", listener.local_addr()?);
    let stop = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        tracing::info!("stopping; running jobs start again with the server");
        service.stopping.cancel();
    };
    tokio::join!(stop, listen::accept(listener, api::router(service.clone()), &service.stopping));
    service.close().await;
    Ok(())
}

/// Recovery takes every running job and unrecorded file for a leftover, so it has to be alone.
fn lock(directory: &Path) -> anyhow::Result<File> {
    fs::create_dir_all(directory)?;
    let file = File::create(directory.join("quantd.lock"))?;
    file.try_lock().context("another quantd is using it")?;
    Ok(file)
}
