//! How much of the host's memory a checkpoint may take. The copy counts toward the container's limit, like any other memory.

use core::{ffi::CStr, fmt::Write, iter};

use arrayvec::ArrayString;

use crate::system::File;

/// What is left free in the container, and on the node, where the kubelet evicts pods below some hundred MiB.
const CONTAINER_MARGIN: u64 = 256 << 20;
const NODE_MARGIN: u64 = 1 << 30;

/// For cgroup v2 and v1: the controllers as `/proc/self/cgroup` names them, the folder, the files of the limit and of the
/// use, and the statistic of the cache that the kernel would drop.
const HIERARCHIES: [[&str; 5]; 2] = [
    ["", "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"],
    [
        "memory",
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ],
];

fn read<T>(folder: [&str; 2], name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let (mut path, mut text) = (ArrayString::<512>::new(), [0; 4096]);
    write!(path, "{}{}/{name}\0", folder[0], folder[1]).ok()?;
    let file = File::open(CStr::from_bytes_with_nul(path.as_bytes()).ok()?, libc::O_RDONLY)?;
    parse(str::from_utf8(file.read(&mut text)?).ok()?)
}

fn number_after(text: &str, key: &str) -> Option<u64> {
    text.split_ascii_whitespace().skip_while(|word| *word != key).nth(1)?.parse().ok()
}

/// In bytes. A container may see its own cgroup at the top of the folder or at its full path, so all those between count.
pub fn room() -> u64 {
    let kib = read(["/proc", ""], "meminfo", |text| number_after(text, "MemAvailable:"));
    let on_node = (kib.unwrap_or(0) << 10).saturating_sub(NODE_MARGIN);
    let in_cgroups = HIERARCHIES.into_iter().filter_map(|[controllers, root, limit, used, cache]| {
        read(["/proc/self", ""], "cgroup", |text| {
            let own = text
                .lines()
                .find_map(|line| line.split_once(':')?.1.strip_prefix(controllers)?.strip_prefix(':'));
            let paths =
                iter::successors(Some(own.unwrap_or_default()), |path| Some(path.rsplit_once('/')?.0));
            let left = |path| {
                let number = |name| read([root, path], name, |text| text.trim().parse::<u64>().ok());
                let limit = number(limit)?;
                let cache = read([root, path], "memory.stat", |text| number_after(text, cache)).unwrap_or(0);
                Some(limit.saturating_sub(number(used)?.saturating_sub(cache) + CONTAINER_MARGIN))
            };
            paths.filter_map(left).min()
        })
    });
    in_cgroups.fold(on_node, u64::min)
}
