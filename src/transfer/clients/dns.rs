//! Keeps whoever controls an allowed name from pointing it at a cloud's metadata service.

use std::net::IpAddr;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

pub struct NoMetadata;

fn is_metadata(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => v4.is_link_local() || v4.octets() == [100, 100, 100, 200],
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.segments()[..2] == [0xfd00, 0xec2],
    }
}

impl Resolve for NoMetadata {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str().to_owned(), 0)).await?;
            Ok(Box::new(found.filter(|address| !is_metadata(address.ip()))) as Addrs)
        })
    }
}
