//! The settings that say which sources and destinations may be used, and with which credentials.

use clap::Args;

/// Where a job's `source` may be. With none of these set, nothing is fetched.
#[derive(Args, Clone)]
pub struct SourceConfig {
    /// A directory or s3://bucket/prefix that jobs may read from. Repeat it for more. With TENANT= before
    /// it, it is for that tenant alone.
    #[arg(long, env = "QUANTD_SOURCE_ROOT", value_delimiter = ',')]
    pub source_root: Vec<String>,

    /// Ask the cloud for the credentials of s3:// sources: web identity, a task's role or the instance's.
    #[arg(long, env = "QUANTD_SOURCE_INSTANCE_ROLE")]
    pub source_instance_role: bool,

    /// The URL of the Hugging Face Hub, or of a mirror, for hf:// sources and destinations.
    #[arg(long, env = "QUANTD_HF_ENDPOINT")]
    pub hf_endpoint: Option<String>,

    /// The token for private and gated models. Every user of this server can read what it can, unless
    /// it has TENANT= before it.
    #[arg(long, env = "QUANTD_HF_TOKEN", hide_env_values = true, value_delimiter = ',')]
    pub hf_token: Vec<String>,

    /// A domain, with its subdomains, to which the Hub may send downloads and uploads. Repeat it for more.
    #[arg(long, env = "QUANTD_HF_REDIRECT_DOMAIN", value_delimiter = ',')]
    pub hf_redirect_domain: Vec<String>,
}

/// Where a job's `destination` may be. With none of these set, nothing is published.
#[derive(Args)]
pub struct DestinationConfig {
    /// A directory, s3://bucket/prefix or hf://org that results may be published under. Repeat it for
    /// more. With TENANT= before it, it is for that tenant alone, and so are the next three.
    #[arg(long, env = "QUANTD_DESTINATION_ROOT", value_delimiter = ',')]
    pub destination_root: Vec<String>,

    /// The ID:SECRET with which to publish to s3:// [default: the AWS_* variables].
    #[arg(long, env = "QUANTD_DESTINATION_S3_KEY", hide_env_values = true, value_delimiter = ',')]
    pub destination_s3_key: Vec<String>,

    /// The token with which to publish to hf://.
    #[arg(long, env = "QUANTD_HF_WRITE_TOKEN", hide_env_values = true, value_delimiter = ',')]
    pub hf_write_token: Vec<String>,

    /// The URL of the Ollama server that ollama:// stands for.
    #[arg(long, env = "QUANTD_OLLAMA_URL", hide_env_values = true, value_delimiter = ',')]
    pub ollama_url: Vec<String>,

    /// Ask the cloud for the credentials of s3:// destinations: web identity, a task's role or the instance's.
    #[arg(long, env = "QUANTD_DESTINATION_INSTANCE_ROLE")]
    pub destination_instance_role: bool,
}
