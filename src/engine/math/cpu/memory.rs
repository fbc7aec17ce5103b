//! How much more memory this process can take.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// The least that the machine and the container allow. Unlimited where neither says.
pub fn available() -> u64 {
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(ram).ok();
    let Some(system) = system.filter(|system| system.total_memory() > 0) else { return u64::MAX };
    // A cgroup's `free_memory` counts the page cache as used, and reading a model fills that.
    let container =
        system.cgroup_limits().map(|group| group.total_memory.saturating_sub(group.rss));
    system.available_memory().min(container.unwrap_or(u64::MAX))
}
