//! Which pod a process belongs to. The agent shares the node's PID namespace, and reads only what /proc shows to
//! everyone.

use std::{collections::HashSet, fs};

/// The UID of the process's pod, if it is one of `known`.
pub fn pod_of(pid: u32, known: &HashSet<String>) -> Option<String> {
    let by = |file, find: fn(&str) -> Option<String>| read(pid, file, find).filter(|uid| known.contains(uid));
    by("cgroup", uid_in_cgroup).or_else(|| by("mountinfo", uid_in_mounts))
}

/// Which of the `known` pods have a process.
pub fn pods_with_processes(known: &HashSet<String>) -> HashSet<String> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids: Vec<u32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    let by = |file, find: fn(&str) -> Option<String>| -> HashSet<_> {
        pids.iter().filter_map(|pid| read(*pid, file, find)).filter(|uid| known.contains(uid)).collect()
    };
    // Mount tables are slow to read, and needed only on nodes whose pods get no cgroups.
    Some(by("cgroup", uid_in_cgroup))
        .filter(|pods| !pods.is_empty())
        .unwrap_or_else(|| by("mountinfo", uid_in_mounts))
}

fn read(pid: u32, file: &str, find: fn(&str) -> Option<String>) -> Option<String> {
    find(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?))
}

/// The kubelet names a pod's cgroup `pod<uid>`, whatever the runtime. Under systemd the dashes are underscores.
fn uid_in_cgroup(text: &str) -> Option<String> {
    text.rmatch_indices("pod").find_map(|(at, _)| uid_at_start(&text[at + 3..]))
}

/// The kubelet mounts these files into each container from the pod's own folder.
fn uid_in_mounts(text: &str) -> Option<String> {
    text.lines().find_map(|line| {
        let mut fields = line.split(' ').skip(3);
        let (source, target) = (fields.next()?, fields.next()?);
        ["/etc/hosts", "/dev/termination-log"]
            .contains(&target)
            .then(|| source.split('/').find_map(uid_at_start))?
    })
}

fn uid_at_start(text: &str) -> Option<String> {
    let uid = text.get(..36)?.replace('_', "-");
    let is_uid = uid
        .char_indices()
        .all(|(at, c)| if [8, 13, 18, 23].contains(&at) { c == '-' } else { c.is_ascii_hexdigit() });
    is_uid.then_some(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0b1c2d3e-4f50-4a6b-8c7d-9e0f1a2b3c4d";

    #[test]
    fn the_pod_is_found_under_every_cgroup_layout() {
        let systemd = UID.replace('-', "_");
        let slice = format!("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{systemd}.slice");
        for text in [
            format!("0::/{slice}/cri-containerd-ab12.scope\n"),
            format!("0::/{slice}/crio-ab12.scope/container\n"),
            format!("0::/../../kubepods-besteffort-pod{systemd}.slice/docker-ab12.scope\n"),
            format!("0::/kubepods/pod{UID}/ab12\n"),
            format!("5:memory:/kubepods/besteffort/pod{UID}/ab12\n1:name=systemd:/\n0::/\n"),
            format!(
                "4:devices:/system.slice/containerd.service/kubepods-pod{systemd}.slice:cri-containerd:ab12\n"
            ),
        ] {
            assert_eq!(uid_in_cgroup(&text).as_deref(), Some(UID), "{text}");
        }
        assert_eq!(uid_in_cgroup("0::/user.slice/podman-12.scope/podé\n"), None);
    }

    #[test]
    fn only_a_containers_own_mounts_name_its_pod() {
        let own =
            format!("41 30 254:1 /var/lib/kubelet/pods/{UID}/etc-hosts /etc/hosts rw - ext4 /dev/vda1 rw\n");
        let seen_by_a_csi_driver =
            format!("52 30 0:61 / /var/lib/kubelet/pods/{UID}/volumes/x rw - tmpfs tmpfs rw\n");
        assert_eq!(uid_in_mounts(&own).as_deref(), Some(UID));
        assert_eq!(uid_in_mounts(&seen_by_a_csi_driver), None);
    }
}
