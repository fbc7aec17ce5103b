//! `quantd keys`. It works on the database, and running servers see each change at once.

use anyhow::ensure;
use clap::{Args, Subcommand};

use crate::render::Style;
use crate::server::config::{DatabaseConfig, MAX_QUOTA};
use crate::server::service::timestamp;
use crate::server::store::{DEFAULT_TENANT, Database, Tenant};
use crate::server::{node, secrets};

const MAX_TENANT_BYTES: usize = 64;

#[derive(Args)]
#[command(mut_args = |argument| argument.global(true))]
pub struct Arguments {
    #[command(flatten)]
    database: DatabaseConfig,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Make a key, and print it this once. From then on, every request needs a key.
    Create {
        /// Keys of one tenant share their data. `default` owns what was stored without a key.
        #[arg(long, default_value = DEFAULT_TENANT, value_parser = tenant_name)]
        tenant: String,
        /// A label, such as who holds it.
        #[arg(long)]
        name: Option<String>,
    },
    /// List each key's id, tenant, time of creation, state and label.
    List,
    /// Make a key stop working. Its tenant's data stays.
    Revoke {
        /// The key's id, as `list` shows it.
        id: String,
    },
    /// Show a tenant's stored bytes and quotas, or set the quotas.
    Quota {
        #[arg(value_parser = tenant_name)]
        tenant: String,
        /// The bytes that it may store.
        #[arg(long, value_parser = clap::value_parser!(i64).range(0..=MAX_QUOTA))]
        max_stored_bytes: Option<i64>,
        /// The jobs and comparisons that it may have queued.
        #[arg(long, value_parser = clap::value_parser!(i64).range(0..=MAX_QUOTA))]
        max_queued_jobs: Option<i64>,
        /// Go back to the server's own settings for those not given.
        #[arg(long)]
        reset: bool,
    },
}

fn tenant_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_lowercase();
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "-_.@ ".contains(c));
    (is_plain && (1..=MAX_TENANT_BYTES).contains(&name.len())).then_some(name).ok_or_else(|| {
        format!("expected up to {MAX_TENANT_BYTES} bytes of letters, digits, spaces and -_.@")
    })
}

pub async fn run(Arguments { database: config, action }: Arguments) -> anyhow::Result<()> {
    if let Err(absence) = config.require_existing() {
        ensure!(matches!(action, Action::Create { .. }), absence);
        eprintln!("Starting a new database in {}.", config.data_dir.display());
    }
    let database = node::connect(&config).await?;
    database.prepare().await?;
    let output = act(&database, action).await?;
    database.close().await;
    super::terminal::print(&output)
}

async fn act(database: &Database, action: Action) -> anyhow::Result<String> {
    Ok(match action {
        Action::Create { tenant, name } => {
            let key = secrets::new_api_key()?;
            let id =
                database.insert_key(&tenant, name.as_deref(), &secrets::hash_api_key(&key)).await?;
            eprintln!(
                "Key {id} for the tenant `{tenant}`. Only its hash is stored, so keep it now:"
            );
            format!("{key}\n")
        }
        Action::List => {
            let lines = database.keys().await?.into_iter().map(|key| {
                let state = if key.revoked_at.is_some() { "revoked" } else { "active" };
                let name = Style::Text.escape(&key.name.unwrap_or_default());
                format!(
                    "{}\t{}\t{}\t{state}\t{name}\n",
                    key.id,
                    key.tenant,
                    timestamp(key.created_at)
                )
            });
            lines.collect()
        }
        Action::Revoke { id } => {
            database.revoke_key(&id.trim().to_lowercase()).await?;
            "revoked\n".to_owned()
        }
        Action::Quota { tenant, max_stored_bytes, max_queued_jobs, reset } => {
            let old = database.tenant(&tenant).await?;
            let tenant = Tenant {
                max_stored_bytes: max_stored_bytes.or(old.max_stored_bytes.filter(|_| !reset)),
                max_queued_jobs: max_queued_jobs.or(old.max_queued_jobs.filter(|_| !reset)),
                ..old
            };
            database.set_quotas(&tenant).await?;
            let [bytes, jobs] = [tenant.max_stored_bytes, tenant.max_queued_jobs].map(|quota| {
                quota.map_or("as the server sets".to_owned(), |quota| quota.to_string())
            });
            format!(
                "stored_bytes: {}\nmax_stored_bytes: {bytes}\nmax_queued_jobs: {jobs}\n",
                tenant.stored_bytes
            )
        }
    })
}
