//! API keys and webhook secrets.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

const WEBHOOK_PREFIX: &str = "whsec_";

fn random_bytes() -> std::io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(bytes)
}

pub fn new_api_key() -> std::io::Result<String> {
    Ok(format!("qd_{}", hex::encode(random_bytes()?)))
}

/// A key is 256 random bits, so a slow or salted hash would add nothing.
pub fn hash_api_key(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

pub fn new_webhook_secret() -> std::io::Result<String> {
    Ok(format!("{WEBHOOK_PREFIX}{}", STANDARD.encode(random_bytes()?)))
}

/// Returns the `webhook-signature` header of Standard Webhooks.
pub fn sign_webhook(secret: &str, id: &str, timestamp: i64, body: &str) -> anyhow::Result<String> {
    let key = STANDARD.decode(secret.trim_start_matches(WEBHOOK_PREFIX))?;
    let mac =
        Hmac::<Sha256>::new_from_slice(&key)?.chain_update(format!("{id}.{timestamp}.{body}"));
    Ok(format!("v1,{}", STANDARD.encode(mac.finalize().into_bytes())))
}
