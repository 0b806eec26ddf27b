//! The memory cap's files, in the state folder. They outlive the agent, and are never changed under a container.
//!
//! ```text
//! cap/library-DIGEST       this agent's library
//! cap/pods/UID/usage       the pod's table
//! cap/pods/UID/N/          one container's: a hard link to the library of its day, its limits, and ld.so.preload
//! cap/probe/               the same, for the probe
//! ```

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use vramshare_cap::{
    Limits, file,
    usage::{self, Refusals},
};
use vramshare_shared::memory_cap::{FOLDER, PRELOAD_FILE};

use crate::proto::device_plugin::Mount;

const PRELOAD: &str = "ld.so.preload";
/// With room for a later release's.
const LARGEST_TABLE: u64 = 1 << 20;

#[derive(Clone)]
pub struct CapFiles {
    /// As the agent sees it, and as the node does.
    root: PathBuf,
    host_root: PathBuf,
    /// The library in the agent's image.
    source: PathBuf,
    pub digest: u64,
}

impl CapFiles {
    pub fn new(state_dir: &Path, host_state_dir: &Path, cap_dir: &Path) -> Self {
        let (source, mut hasher) = (cap_dir.join(file::LIBRARY), DefaultHasher::new());
        fs::read(&source).ok().hash(&mut hasher);
        Self {
            root: state_dir.join("cap"),
            host_root: host_state_dir.join("cap"),
            source,
            digest: hasher.finish(),
        }
    }

    /// Returns the folder, which has everything that the library needs.
    pub fn prepare_probe(&self, limits: &Limits) -> io::Result<PathBuf> {
        let folder = self.root.join("probe");
        fs::remove_dir_all(&folder).ok();
        fs::create_dir_all(&folder)?;
        self.fill(&folder, limits)?;
        write_table(&folder)?;
        Ok(folder)
    }

    /// Each call is for another container.
    pub fn prepare_container(&self, uid: &str, mut limits: Limits) -> io::Result<Vec<Mount>> {
        let pod = Path::new("pods").join(uid);
        fs::create_dir_all(self.root.join(&pod))?;
        // No other user of the node is to write to the tables.
        fs::set_permissions(&self.root, Permissions::from_mode(0o700))?;
        while self.root.join(&pod).join(limits.container.to_string()).exists() {
            limits.container += 1;
        }
        let container = pod.join(limits.container.to_string());
        let folder = self.root.join(&container);
        fs::create_dir(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        self.fill(&folder, &limits)?;
        write(&folder.join(PRELOAD), format!("{FOLDER}/{}\n", file::LIBRARY), 0o444)?;
        // The table is mounted over this.
        write(&folder.join(file::USAGE), "", 0o444)?;
        write_table(&self.root.join(&pod))?;

        let mount = |from: PathBuf, to: String, read_only| Mount {
            host_path: self.host_root.join(from).to_string_lossy().into(),
            container_path: to,
            read_only,
        };
        Ok(vec![
            mount(container.clone(), FOLDER.into(), true),
            mount(pod.join(file::USAGE), format!("{FOLDER}/{}", file::USAGE), false),
            mount(container.join(PRELOAD), PRELOAD_FILE.into(), true),
        ])
    }

    /// The UIDs of the pods that have files.
    pub fn pods(&self) -> Vec<String> {
        let entries = fs::read_dir(self.root.join("pods")).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// By UID, for the pods that are capped. It also cuts back a table that its pod has made grow.
    pub fn refusals(&self) -> BTreeMap<String, Refusals> {
        let read = |uid: String| {
            let (path, mut start) = (self.root.join("pods").join(&uid).join(file::USAGE), [0; 16]);
            let mut table = File::open(&path).ok()?;
            if table.metadata().ok()?.len() > LARGEST_TABLE {
                File::options().write(true).open(path).and_then(|table| table.set_len(LARGEST_TABLE)).ok();
            }
            table.read_exact(&mut start).ok();
            Some((uid, Refusals::read(start)))
        };
        self.pods().into_iter().filter_map(read).collect()
    }

    pub fn remove(&self, uid: &str) {
        fs::remove_dir_all(self.root.join("pods").join(uid)).ok();
    }

    fn fill(&self, folder: &Path, limits: &Limits) -> io::Result<()> {
        fs::hard_link(self.library()?, folder.join(file::LIBRARY))?;
        write(&folder.join(file::LIMITS), limits.to_string(), 0o444)
    }

    /// Containers keep their own links to earlier libraries.
    fn library(&self) -> io::Result<PathBuf> {
        let library = self.root.join(format!("library-{:016x}", self.digest));
        if !library.exists() {
            let entries = fs::read_dir(&self.root)?.flatten();
            let mut earlier =
                entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("library-"));
            earlier.try_for_each(|entry| fs::remove_file(entry.path()))?;
            let draft = library.with_extension("new");
            write(&draft, fs::read(&self.source)?, 0o555)?;
            fs::rename(draft, &library)?;
        }
        Ok(library)
    }
}

/// It is synced: after a crash of the node, the kubelet may start the container again with the same mounts.
fn write(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(content.as_ref())?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.sync_all()
}

/// Written in full, since touching a hole in a mapped file kills a process when the disk is full.
fn write_table(folder: &Path) -> io::Result<()> {
    let (table, draft) = (folder.join(file::USAGE), folder.join("usage.new"));
    if !table.exists() {
        write(&draft, vec![0; usage::BYTES], 0o666)?;
        fs::rename(draft, table)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_agent_changes_nothing_that_a_container_has_and_a_pods_containers_share_one_table() {
        let (state, image) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let start = |library: &str| {
            fs::write(image.path().join(file::LIBRARY), library).unwrap();
            let files = CapFiles::new(state.path(), state.path(), image.path());
            let mounts = files
                .prepare_container("uid", Limits { container: 0, overhead: 0, cards: Vec::new() })
                .unwrap();
            (files, mounts.into_iter().map(|mount| PathBuf::from(mount.host_path)).collect::<Vec<_>>())
        };
        let (_, first) = start("old");
        fs::write(&first[1], [3u64, 9].map(u64::to_ne_bytes).as_flattened()).unwrap();
        let (files, second) = start("new");

        let read = |name| [&first, &second].map(|mounts| fs::read_to_string(mounts[0].join(name)).unwrap());
        assert_eq!(read(file::LIBRARY), ["old", "new"]);
        assert_eq!(read(file::LIMITS).map(|text| Limits::parse(&text).unwrap().container), [0, 1]);
        assert_eq!(first[1], second[1]);
        assert_eq!(files.refusals(), [("uid".into(), Refusals { count: 3, last_bytes: 9 })].into());
        File::options().write(true).open(&first[1]).unwrap().set_len(1 << 30).unwrap();
        assert_eq!((files.refusals().len(), first[1].metadata().unwrap().len()), (1, LARGEST_TABLE));
        files.remove("uid");
        assert!(files.pods().is_empty());
    }
}
