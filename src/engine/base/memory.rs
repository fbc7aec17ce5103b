//! How much memory this process can take: the least that the machine and the container allow.
//! It is unlimited where neither says.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

fn system() -> Option<System> {
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    System::new_with_specifics(ram).ok().filter(|system| system.total_memory() > 0)
}

pub fn total() -> u64 {
    let Some(system) = system() else { return u64::MAX };
    system.total_memory().min(system.cgroup_limits().map_or(u64::MAX, |group| group.total_memory))
}

pub fn available() -> u64 {
    let Some(system) = system() else { return u64::MAX };
    // A cgroup's `free_memory` counts the page cache as used, and reading a model fills that.
    let container =
        system.cgroup_limits().map(|group| group.total_memory.saturating_sub(group.rss));
    system.available_memory().min(container.unwrap_or(u64::MAX))
}
