//! Settings of which each holds for one tenant, or for all.

pub struct PerTenant<T>(Vec<(Option<String>, T)>);

/// A path or a URL may have an `=` too, and a token may end in some.
fn split_off_tenant(entry: &str) -> (Option<String>, &str) {
    match entry.split_once('=') {
        Some((tenant, value))
            if !tenant.contains(['/', ':']) && !value.trim_matches('=').is_empty() =>
        {
            (Some(tenant.trim().to_lowercase()), value.trim())
        }
        _ => (None, entry),
    }
}

impl<T> PerTenant<T> {
    /// Each entry is a value, or `TENANT=` and a value.
    pub fn new(
        entries: &[String],
        parse: impl Fn(&str) -> anyhow::Result<T>,
    ) -> anyhow::Result<Self> {
        let entries = entries.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty());
        let parse = |(tenant, value)| Ok((tenant, parse(value)?));
        entries.map(split_off_tenant).map(parse).collect::<anyhow::Result<_>>().map(Self)
    }

    /// Returns the tenant's own values, and then those for all tenants.
    pub fn of<'a>(&'a self, tenant: &'a str) -> impl Iterator<Item = &'a T> {
        self.bound_to(Some(tenant)).chain(self.bound_to(None))
    }

    pub fn bound_to<'a>(&'a self, tenant: Option<&'a str>) -> impl Iterator<Item = &'a T> {
        self.0.iter().filter(move |(bound, _)| bound.as_deref() == tenant).map(|(_, value)| value)
    }

    /// Returns the tenants that have settings of their own.
    pub fn tenants(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|(tenant, _)| tenant.as_deref())
    }
}
