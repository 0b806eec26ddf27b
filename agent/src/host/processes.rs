//! Which pod a process belongs to. The agent shares the node's PID namespace, and reads only what /proc shows to
//! everyone.

use std::{collections::HashSet, fs, io, path::Path};

use nix::{
    errno::Errno,
    unistd::{Pid, getpgid},
};

pub const PROC: &str = "/proc";

type Find = fn(&str) -> Option<String>;

/// The UID of the process's pod, if it is one of `known`.
pub fn pod_of(pid: u32, known: &HashSet<String>) -> Option<String> {
    let by =
        |file, find| read(Path::new(PROC), pid, file, find).ok().flatten().filter(|uid| known.contains(uid));
    by("cgroup", uid_in_cgroup as Find).or_else(|| by("mountinfo", uid_in_mounts))
}

/// False for a process that has ended, or that is in another PID namespace, as every one is where nodes are containers.
pub fn exists(pid: u32) -> bool {
    Path::new(PROC).join(pid.to_string()).exists()
}

pub fn is_in_group(pid: u32, group: u32) -> bool {
    getpgid(Some(Pid::from_raw(pid.cast_signed()))).is_ok_and(|own| own.as_raw() == group.cast_signed())
}

/// Which of the `known` pods have a process. It fails if any process cannot be read, as that may be one of theirs.
pub fn pods_with_processes(proc: &Path, known: &HashSet<String>) -> io::Result<HashSet<String>> {
    let mut pids: Vec<u32> = Vec::new();
    for entry in fs::read_dir(proc)? {
        pids.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok()));
    }
    let by = |file, find: Find| -> io::Result<HashSet<_>> {
        let uids = pids.iter().filter_map(|pid| read(proc, *pid, file, find).transpose());
        uids.filter(|uid| uid.as_ref().map_or(true, |uid| known.contains(uid))).collect()
    };
    // Mount tables are slow to read, and needed only on nodes whose pods get no cgroups.
    let pods = by("cgroup", uid_in_cgroup)?;
    if pods.is_empty() { by("mountinfo", uid_in_mounts) } else { Ok(pods) }
}

fn read(proc: &Path, pid: u32, file: &str, find: Find) -> io::Result<Option<String>> {
    match fs::read(proc.join(format!("{pid}/{file}"))) {
        Ok(bytes) => Ok(find(&String::from_utf8_lossy(&bytes))),
        Err(error) => match error.raw_os_error().map(Errno::from_raw) {
            // The process has ended, or is a zombie.
            Some(Errno::ENOENT | Errno::ESRCH | Errno::EINVAL) => Ok(None),
            _ => Err(error),
        },
    }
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

/// Under cgroup v2 alone a process is in just one hierarchy, number 0.
pub fn has_cgroup_v2() -> bool {
    std::fs::read_to_string(format!("{PROC}/self/cgroup"))
        .is_ok_and(|text| text.lines().all(|line| line.starts_with("0::")))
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
    fn a_process_that_cannot_be_read_is_an_error_and_one_that_has_ended_is_not() {
        let (proc, known) = (tempfile::tempdir().unwrap(), HashSet::from([UID.to_owned()]));
        let path = |name| proc.path().join(name);
        ["1", "2"].into_iter().for_each(|pid| fs::create_dir(path(pid)).unwrap());
        fs::write(path("1/cgroup"), format!("0::/kubepods/pod{UID}/ab12\n")).unwrap();
        assert_eq!(pods_with_processes(proc.path(), &known).unwrap(), known);
        fs::create_dir(path("2/cgroup")).unwrap();
        assert!(pods_with_processes(proc.path(), &known).is_err());
        assert!(pods_with_processes(&path("absent"), &known).is_err());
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
