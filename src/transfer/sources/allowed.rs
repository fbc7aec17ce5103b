//! The sources that the operator lets each tenant read.

use std::collections::HashMap;

use super::Sources;
use crate::transfer::config::SourceConfig;
use crate::transfer::per_tenant::PerTenant;
use crate::transfer::storage_path::StoragePath;

pub struct AllowedSources {
    /// These tenants have roots or a token of their own.
    own: HashMap<String, Sources>,
    common: Sources,
}

impl AllowedSources {
    /// No source may touch the service's own `storage`.
    pub fn new(config: &SourceConfig, storage: &[StoragePath]) -> anyhow::Result<Self> {
        let settings = |entries| PerTenant::new(entries, |value| Ok(value.to_owned()));
        let (roots, tokens) = (settings(&config.source_root)?, settings(&config.hf_token)?);
        let open = |source_root, hf_token| {
            Sources::new(&SourceConfig { source_root, hf_token, ..config.clone() }, storage)
        };
        let of_tenant = |tenant: &str| {
            let [roots, tokens] = [&roots, &tokens].map(|all| all.of(tenant).cloned().collect());
            Ok((tenant.to_owned(), open(roots, tokens)?))
        };
        let own = roots.tenants().chain(tokens.tenants()).map(of_tenant);
        let own = own.collect::<anyhow::Result<_>>()?;
        let [roots, tokens] = [&roots, &tokens].map(|all| all.bound_to(None).cloned().collect());
        Ok(Self { own, common: open(roots, tokens)? })
    }

    pub fn of(&self, tenant: &str) -> &Sources {
        self.own.get(tenant).unwrap_or(&self.common)
    }
}
