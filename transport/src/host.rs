//! What this host has to offer.

use std::{path::Path, time::Duration};

pub use crate::cuda::{gpus, nccl::version as nccl_version};

/// Bytes of memory that this process could still take, within its control groups' limits too.
pub fn available_memory() -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let of_host = field(Path::new("/proc/meminfo"), "MemAvailable:").map(|kibibytes| kibibytes << 10);
    of_host.into_iter().chain(room_in_groups(Path::new("/sys/fs/cgroup"), &groups)).min()
}

/// How long ago this process was started, or forked, at least. The kernel keeps that time only to a clock tick.
pub fn process_age() -> Option<Duration> {
    age_of("self")
}

fn age_of(process: &str) -> Option<Duration> {
    // The start time is the 22nd field, and the second may contain anything.
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    let fields = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let ticks: u64 = fields.split_whitespace().nth(19)?.parse().ok()?;
    let started = Duration::from_millis((ticks + 1) * 1000 / rustix::param::clock_ticks_per_second());
    let now = Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).ok()?;
    Some(now.saturating_sub(started))
}

fn room_in_groups(root: &Path, groups: &str) -> Option<u64> {
    let room = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let (root, limit, used) = match controllers {
            "" => (root.into(), "memory.max", ["anon ", "shmem "]),
            "memory" => (root.join("memory"), "memory.limit_in_bytes", ["total_rss ", "total_shmem "]),
            _ => return None,
        };
        // The rest of what a group is charged for is cache, which gives way.
        let left = |group: &Path| {
            let used = used.iter().filter_map(|name| field(&root.join(group).join("memory.stat"), name));
            Some(field(&root.join(group).join(limit), "")?.saturating_sub(used.sum()))
        };
        Path::new(path).ancestors().filter_map(left).min()
    };
    groups.lines().filter_map(room).min()
}

fn field(file: &Path, name: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next())?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_process_is_taken_for_older_than_it_is() {
        for _ in 0..20 {
            let before = std::time::Instant::now();
            let mut child = std::process::Command::new("true").spawn().unwrap();
            assert!(age_of(&child.id().to_string()).unwrap() <= before.elapsed());
            child.wait().unwrap();
        }
    }

    #[test]
    fn the_tightest_group_counts_and_its_cache_does_not() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("pod/main")).unwrap();
        for (file, text) in [
            ("pod/main/memory.max", "max\n"),
            ("pod/memory.max", "1000\n"),
            ("pod/memory.stat", "anon 100\nanon_thp 7\nfile 800\nshmem 50\n"),
        ] {
            std::fs::write(root.path().join(file), text).unwrap();
        }
        assert_eq!(room_in_groups(root.path(), "3:cpu:/pod\n0::/pod/main\n"), Some(850));
        assert_eq!(room_in_groups(root.path(), "0::/\n"), None);
    }
}
