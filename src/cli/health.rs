//! `quantd health`, for images that have no curl.

use std::time::Duration;

use clap::Args;

#[derive(Args)]
pub struct Arguments {
    /// The address that the process listens on.
    #[arg(long, env = "QUANTD_LISTEN", default_value = "127.0.0.1:8080")]
    listen: String,
}

pub async fn run(Arguments { listen }: Arguments) -> anyhow::Result<()> {
    let address = match listen.rsplit_once(':') {
        Some(("0.0.0.0", port)) => format!("127.0.0.1:{port}"),
        Some(("[::]", port)) => format!("[::1]:{port}"),
        _ => listen,
    };
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    let request =
        client.timeout(Duration::from_secs(5)).build()?.get(format!("http://{address}/readyz"));
    let answer = request.send().await?;
    anyhow::ensure!(answer.status().is_success(), "{}", answer.text().await?);
    Ok(())
}
