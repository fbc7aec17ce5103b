//! How much more memory this process can take.

use std::fs::read_to_string;

/// For cgroups v2 and v1: the limit, and the key in `memory.stat` of what cannot be reclaimed.
const CONTROL_GROUPS: [(&str, &str, &str); 2] = [
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
];

fn figure(path: &str, key: &str) -> Option<u64> {
    read_to_string(path).ok()?.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&first| first == key)?;
        words.next()?.parse().ok()
    })
}

/// The least that the machine and the container allow. Unlimited where neither says.
pub fn available() -> u64 {
    let machine = figure("/proc/meminfo", "MemAvailable:").map(|kibibytes| kibibytes << 10);
    let container = CONTROL_GROUPS.iter().filter_map(|(folder, limit, used)| {
        let limit: u64 = read_to_string(format!("{folder}/{limit}")).ok()?.trim().parse().ok()?;
        Some(limit.saturating_sub(figure(&format!("{folder}/memory.stat"), used)?))
    });
    container.chain(machine).min().unwrap_or(u64::MAX)
}
