//! The files that hold containers to their shares, in the state folder. They outlive the agent, and only the grant is
//! changed under a container.
//!
//! ```text
//! cap/library-DIGEST       this agent's library
//! cap/cards/UUID           the rows of the processes that take turns on a card
//! cap/pods/UID/usage       a capped pod's table
//! cap/pods/UID/grant       what it may hold now, with `bell` to ask for more; each container has hard links to both
//! cap/pods/UID/sleep       how the processes of a pod that may be suspended are
//! cap/pods/UID/budgets     what a pod that takes turns has used of its cards' time
//! cap/pods/UID/N/          one container's: a hard link to the library of its day, its name, limits and terms, and ld.so.preload
//! cap/probe/               the same, for the probe
//! ```

mod inspect;
mod page;

use std::{
    fs::{self, File, Permissions},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use nix::{sys::stat::Mode, unistd::mkfifo};
use vramshare_cap::{Grant, Limits, Uuid, file, sleep, usage};
use vramshare_shared::memory_cap::{FOLDER, PRELOAD_FILE};
use vramshare_turns::{Terms, file as turns};

pub use self::page::Page;
use crate::proto::device_plugin::Mount;

const PRELOAD: &str = "ld.so.preload";
const NAME: &str = "container";
const CARDS: &str = "cards";
/// With room for a later release's.
const LARGEST_TABLE: u64 = 1 << 20;

/// What holds one container to its share. The cards are in the same order for all of a pod's.
#[derive(Default)]
pub struct Contents {
    pub name: String,
    pub limits: Option<Limits>,
    /// The pod's size and limit on each card, in bytes. Without them its share can never change.
    pub grant: Option<Vec<[u64; 2]>>,
    /// It counts only with a grant.
    pub may_sleep: bool,
    pub turns: Option<(Terms, Vec<Uuid>)>,
}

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

    /// Returns the folder, which has everything that the library needs, and links to `libcuda` and the libraries beside it.
    /// They are looked for by name, and the driver's own folder may have another C library.
    pub fn prepare_probe(&self, limits: &Limits, libcuda: &Path) -> io::Result<PathBuf> {
        let folder = self.root.join("probe");
        fs::remove_dir_all(&folder).ok();
        fs::create_dir_all(&folder)?;
        fs::hard_link(self.library()?, folder.join(file::LIBRARY))?;
        write(&folder.join(file::LIMITS), limits.to_string(), 0o444)?;
        write_table(&folder.join(file::USAGE), usage::BYTES)?;
        for entry in libcuda.parent().into_iter().flat_map(fs::read_dir).flatten().flatten() {
            if entry.path() == libcuda || entry.file_name().to_string_lossy().starts_with("libnvidia-") {
                symlink(entry.path(), folder.join(entry.file_name()))?;
            }
        }
        Ok(folder)
    }

    /// Each call is for another container.
    pub fn prepare_container(&self, uid: &str, contents: Contents) -> io::Result<Vec<Mount>> {
        let number = (0..).find(|number: &u64| !self.pod(uid).join(number.to_string()).exists()).unwrap_or(0);
        // A pod that runs without its files must not look as if it had them.
        self.write_container(uid, number, contents).inspect_err(|_| {
            let pod = self.pod(uid);
            fs::remove_dir_all(if number == 0 { pod } else { pod.join(number.to_string()) }).ok();
        })
    }

    /// A container's folder, as the node sees it.
    pub fn on_host(&self, uid: &str, number: u64) -> PathBuf {
        self.host_root.join("pods").join(uid).join(number.to_string())
    }

    fn pod(&self, uid: &str) -> PathBuf {
        self.root.join("pods").join(uid)
    }

    /// It replaces whatever is in the container's folder.
    pub fn write_container(&self, uid: &str, number: u64, contents: Contents) -> io::Result<Vec<Mount>> {
        let Contents { name, limits, grant, may_sleep, turns } = contents;
        let pod = Path::new("pods").join(uid);
        let container = pod.join(number.to_string());
        let folder = self.root.join(&container);
        fs::remove_dir_all(&folder).ok();
        fs::create_dir_all(&folder)?;
        // No other user of the node is to write to the tables.
        fs::set_permissions(&self.root, Permissions::from_mode(0o700))?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        fs::hard_link(self.library()?, folder.join(file::LIBRARY))?;
        write(&folder.join(NAME), name, 0o444)?;
        write(&folder.join(PRELOAD), format!("{FOLDER}/{}\n", file::LIBRARY), 0o444)?;

        // What the container can write to: where each is kept, its name in the container, and its size.
        let mut tables = Vec::new();
        if let Some(limits) = limits {
            write(&folder.join(file::LIMITS), Limits { container: number, ..limits }.to_string(), 0o444)?;
            tables.push((pod.join(file::USAGE), file::USAGE.to_owned(), usage::BYTES));
        }
        if let Some(cards) = grant {
            self.write_grant(uid, cards)?;
            for name in [file::GRANT, file::BELL] {
                fs::hard_link(self.pod(uid).join(name), folder.join(name))?;
            }
            tables.extend(may_sleep.then(|| (pod.join(file::SLEEP), file::SLEEP.to_owned(), sleep::BYTES)));
        }
        if let Some((terms, cards)) = turns {
            write(&folder.join(turns::TERMS), terms.with_cards(&cards).to_string(), 0o444)?;
            fs::create_dir_all(self.root.join(CARDS))?;
            tables.push((pod.join(turns::BUDGETS), turns::BUDGETS.to_owned(), turns::BUDGETS_BYTES));
            let rows = |(at, card): (usize, &Uuid)| {
                (Path::new(CARDS).join(card.to_string()), format!("{}{at}", turns::ROWS), 0)
            };
            tables.extend(cards.iter().enumerate().map(rows));
        }

        let mount = |from: &Path, to: String, read_only| Mount {
            host_path: self.host_root.join(from).to_string_lossy().into(),
            container_path: to,
            read_only,
        };
        let mut mounts = vec![mount(&container, FOLDER.into(), true)];
        for (path, name, bytes) in tables {
            // The table is mounted over this.
            write(&folder.join(&name), "", 0o444)?;
            write_table(&self.root.join(&path), bytes)?;
            mounts.push(mount(&path, format!("{FOLDER}/{name}"), false));
        }
        mounts.push(mount(&container.join(PRELOAD), PRELOAD_FILE.into(), true));
        Ok(mounts)
    }

    /// Only for the pod's first container. From then on the grant is the lender's.
    fn write_grant(&self, uid: &str, cards: Vec<[u64; 2]>) -> io::Result<()> {
        let [grant, bell] = [file::GRANT, file::BELL].map(|name| self.pod(uid).join(name));
        if !bell.exists() {
            mkfifo(&bell, Mode::empty())?;
        }
        fs::set_permissions(bell, Permissions::from_mode(0o666))?;
        if !grant.exists() {
            let draft = grant.with_extension("new");
            write(&draft, Grant::first(cards).map(u64::to_ne_bytes).as_flattened(), 0o644)?;
            fs::rename(draft, grant)?;
        }
        Ok(())
    }

    /// Cuts back the tables that pods have made grow, and replaces those that a runtime has made as folders.
    pub fn mend_tables(&self, pods: &[String]) {
        let sizes = [
            (file::USAGE, usage::BYTES),
            (file::SLEEP, sleep::BYTES),
            (turns::BUDGETS, turns::BUDGETS_BYTES),
        ];
        let own = pods.iter().flat_map(|uid| sizes.map(|(name, bytes)| (self.pod(uid).join(name), bytes)));
        let cards = fs::read_dir(self.root.join(CARDS)).into_iter().flatten().flatten();
        for (path, bytes) in own.chain(cards.map(|entry| (entry.path(), 0))) {
            match path.metadata() {
                Ok(table) if table.is_dir() => write_table(&path, bytes),
                Ok(table) if table.len() > LARGEST_TABLE => {
                    File::options().write(true).open(path).and_then(|table| table.set_len(LARGEST_TABLE))
                }
                _ => Ok(()),
            }
            .ok();
        }
    }

    pub fn remove(&self, uid: &str) {
        fs::remove_dir_all(self.pod(uid)).ok();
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
fn write_table(table: &Path, bytes: usize) -> io::Result<()> {
    let draft = table.with_extension("new");
    if !table.is_file() {
        // A runtime makes a folder where it finds nothing to mount.
        fs::remove_dir_all(table).ok();
        write(&draft, vec![0; bytes], 0o666)?;
        fs::rename(draft, table)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use vramshare_cap::usage::Refusals;

    use super::*;

    #[test]
    fn a_new_agent_changes_nothing_that_a_container_has_and_a_pods_containers_share_one_table() {
        let (state, image) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let start = |library: &str| {
            fs::write(image.path().join(file::LIBRARY), library).unwrap();
            let files = CapFiles::new(state.path(), state.path(), image.path());
            let mounts = files
                .prepare_container("uid", Contents { limits: Some(Limits::default()), ..Default::default() })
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
        assert_eq!(
            files.refusals(&files.pods()),
            [("uid".into(), Refusals { count: 3, last_bytes: 9, last_container: None })].into()
        );
        File::options().write(true).open(&first[1]).unwrap().set_len(1 << 30).unwrap();
        files.mend_tables(&files.pods());
        assert_eq!(first[1].metadata().unwrap().len(), LARGEST_TABLE);
        files.remove("uid");
        assert!(files.pods().is_empty());
    }

    #[test]
    fn pods_that_take_turns_share_only_their_cards_files_and_do_not_count_as_capped() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(file::LIBRARY), "").unwrap();
        let files = CapFiles::new(folder.path(), folder.path(), folder.path());
        let [a, b] = [("a", vec![Uuid(1), Uuid(2)]), ("b", vec![Uuid(2)])].map(|(uid, cards)| {
            files
                .prepare_container(
                    uid,
                    Contents {
                        turns: Some((Terms { pod: 1, guarantee: 0, limit: 1, is_critical: false }, cards)),
                        ..Default::default()
                    },
                )
                .unwrap()
        });
        let shared =
            a.iter().filter_map(|own| Some((own, b.iter().find(|other| other.host_path == own.host_path)?)));
        let shared: Vec<_> =
            shared.map(|(own, other)| [&own.container_path, &other.container_path]).collect();
        assert_eq!(shared, [["/.vramshare/turns.1", "/.vramshare/turns.0"]]);
        assert!(files.refusals(&files.pods()).is_empty());
    }
}
