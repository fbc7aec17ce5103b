//! Output, progress bars and Ctrl-C.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::Exit;
use crate::engine::base::{Forecast, Progress};
use crate::render::Style;

const REDRAW: Duration = Duration::from_millis(100);

/// A reader that stops early, such as `head`, is no failure.
pub fn print(text: &str) -> anyhow::Result<()> {
    let end = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    match write!(io::stdout(), "{text}{end}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print(&serde_json::to_string_pretty(value)?)
}

/// Writes a line to standard error. The line may quote names from a file, so control characters are
/// escaped.
pub fn note(text: &str) {
    _ = writeln!(io::stderr(), "{}", Style::Text.escape(text));
}

/// The bar is drawn only if standard error is a terminal, and is erased when it is dropped.
pub fn bar(activity: &'static str, bytes: u64) -> ProgressBar {
    styled(
        activity,
        bytes,
        "{msg:<11} {wide_bar} {percent:>3}%  {decimal_bytes_per_sec:>12}  {eta:>3} left",
    )
}

pub fn percent_bar(activity: &'static str) -> ProgressBar {
    styled(activity, 100, "{msg:<11} {wide_bar} {percent:>3}%  {elapsed:>3} so far")
}

/// The bar's prefix names the stage, and its message gives the progress.
pub fn job_bar() -> ProgressBar {
    styled("", 100, "{prefix} {wide_bar} {msg}")
}

fn styled(activity: &'static str, length: u64, template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(length)
        .with_style(style)
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear)
}

/// This turns a signal into an error, so that temporary files are removed on the way out.
pub struct Interrupt(CancellationToken);

impl Interrupt {
    pub fn catch() -> io::Result<Self> {
        let token = CancellationToken::new();
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let (mut signal, token) = (signal(kind)?, token.clone());
            tokio::spawn(async move { (signal.recv().await, token.cancel()) });
        }
        Ok(Self(token))
    }

    pub async fn during<T>(
        &self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        self.0.run_until_cancelled(work).await.unwrap_or(Err(Exit::Interrupted.into()))
    }

    /// Runs `work` on a thread that is not waited for after a signal, so it must only read.
    pub async fn spawn<T: Send + 'static, E: Into<anyhow::Error>>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> anyhow::Result<T> {
        self.during(async { tokio::task::spawn_blocking(|| work().map_err(Into::into)).await? })
            .await
    }

    /// Runs `work` on a thread under a progress bar.
    pub async fn blocking<T: Send + 'static>(
        &self,
        bar: ProgressBar,
        work: impl FnOnce(&Progress) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let length = bar.length().unwrap_or(0) as f64;
        self.watching(|forecast| bar.set_position((forecast.fraction * length) as u64), work).await
    }

    /// Runs `work` on a thread, and has `show` told how it stands. It is waited for even after a signal,
    /// since it may be writing files.
    pub async fn watching<T: Send + 'static>(
        &self,
        mut show: impl FnMut(Forecast),
        work: impl FnOnce(&Progress) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let progress = Arc::new(Progress::default());
        let watched = progress.clone();
        let mut task = tokio::task::spawn_blocking(move || work(&watched));
        loop {
            if let Ok(result) = tokio::time::timeout(REDRAW, &mut task).await {
                return self.during(async { result? }).await;
            }
            show(progress.forecast());
            if self.0.is_cancelled() {
                progress.cancel();
            }
        }
    }
}
